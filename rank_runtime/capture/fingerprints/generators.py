"""Digests of the global random number generators.

They are taken after every step. Asking Python or NumPy for a state would double Reprise's cost per step, so
their memory is read directly.
"""

import random
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from xxhash import xxh32_hexdigest

from rank_runtime.capture.fingerprints.host import memory_at

_MERSENNE_TWISTER_BYTES = 625 * 4  # It has 624 words and an index into them.
_PYTHON_GENERATOR = memory_at(id(random.random.__self__), random.Random.__basicsize__)  # type: ignore[attr-defined]


@lru_cache(maxsize=1)
def _python_digest(_bytes_of_the_generator: bytes) -> str:
    """Return the digest of `random`'s state. The argument is only the cache key: most steps leave it unchanged."""
    # Only the integers are hashed. The state also holds None, whose hash differs from process to process.
    return f"{hash(random.getstate()[1]) % 2**32:08x}"


@lru_cache(maxsize=1)
def _memory_of_twister(generator: np.random.MT19937) -> Any:
    return memory_at(generator.ctypes.state_address, _MERSENNE_TWISTER_BYTES)


def _numpy_digest() -> str:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    is_default = type(generator) is np.random.MT19937
    return xxh32_hexdigest(_memory_of_twister(generator) if is_default else repr(generator.state).encode())


def _torch_digest(state: torch.Tensor) -> str:
    return xxh32_hexdigest(memory_at(state.data_ptr(), state.nbytes))


def generator_digests(device: torch.device) -> dict[str, str]:
    digests = {
        "python": _python_digest(_PYTHON_GENERATOR.raw),
        "numpy": _numpy_digest(),
        "torch": _torch_digest(torch.default_generator.get_state()),
    }
    if device.type == "cuda":  # Its state is a seed and an offset, which torch keeps on the host.
        digests["cuda"] = _torch_digest(torch.cuda.get_rng_state(device))
    return digests
