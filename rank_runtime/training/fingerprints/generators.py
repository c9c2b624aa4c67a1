"""Digests of the global random number generators. They are taken after every step."""

import ctypes
import random

import numpy as np
import torch
import xxhash

_MERSENNE_TWISTER_BYTES = 625 * 4  # Its words, and its position among them.


def _numpy_state() -> bytes:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is np.random.MT19937:  # Asking for its state takes as long as all else in a step.
        return ctypes.string_at(generator.ctypes.state_address, _MERSENNE_TWISTER_BYTES)
    return repr(generator.state).encode()


def generator_digests(device: torch.device) -> dict[str, str]:
    digests = {
        # Only the integers: the hash of None changes from process to process.
        "python": f"{hash(random.getstate()[1]) % 2**32:08x}",
        "numpy": xxhash.xxh32_hexdigest(_numpy_state()),
        "torch": xxhash.xxh32_hexdigest(torch.get_rng_state().numpy().data),
    }
    if device.type == "cuda":  # Its state is a seed and an offset, which torch keeps on the host.
        digests["cuda"] = xxhash.xxh32_hexdigest(torch.cuda.get_rng_state(device).numpy().data)
    return digests
