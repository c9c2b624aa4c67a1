"""The evidence from which a rerun is judged, beside the logged values."""

import ctypes
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash

from rank_runtime.training.checkpoints import sharded
from rank_runtime.training.checkpoints.tracked import Tracked
from rank_runtime.training.checkpoints.trees import leaves, tensor_digest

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
    if device.type == "cuda":
        digests["cuda"] = xxhash.xxh32_hexdigest(torch.cuda.get_rng_state(device).numpy().data)
    return digests


def own_part(tensor: Any) -> torch.Tensor:
    part: torch.Tensor = tensor.to_local() if sharded.is_sharded(tensor) else tensor
    return part.detach()


def tensor_fingerprints(tracked: Tracked) -> dict[str, dict[str, Any]]:
    """The norm gives a difference its size, and serves a tolerance."""
    found = {}
    for name, leaf in leaves(tracked.object_states()).items():
        if isinstance(leaf, torch.Tensor):
            part = own_part(leaf).to_dense()
            real = (
                part
                if part.dtype in (torch.float32, torch.float64)
                else part.to(torch.complex64 if part.is_complex() else torch.float32)
            )
            norm = torch.linalg.vector_norm(real.abs() if real.is_complex() else real, dtype=torch.float64)
            found[name] = {
                "digest": tensor_digest(part) if part.is_cpu else _digest_later(part),
                "norm": norm,
            }
    return found


def _digest_later(tensor: torch.Tensor) -> Callable[[], str]:
    """The copy is queued behind the step's kernels, and only the thread that writes the rows waits for it."""
    copy, has_arrived = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    has_arrived.record()

    def digest() -> str:
        has_arrived.synchronize()
        return tensor_digest(copy)

    return digest


def wants_tensors(num_steps_done: int, every_steps: int) -> bool:
    """Denser at the start, where most runs that differ begin to."""
    is_power_of_two = num_steps_done & (num_steps_done - 1) == 0
    return num_steps_done % every_steps == 0 or (is_power_of_two and num_steps_done < every_steps)
