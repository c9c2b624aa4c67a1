"""The evidence from which a rerun is judged, beside the logged values."""

import ctypes
import math
import random
from typing import Any

import numpy as np
import torch
import xxhash

from rank_runtime.tracking.metrics import later
from rank_runtime.training.checkpoints import sharded
from rank_runtime.training.checkpoints.tracked import Tracked
from rank_runtime.training.checkpoints.trees import leaves, tensor_digest

_PIECE = 1 << 22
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


def tensor_fingerprints(tracked: Tracked) -> dict[str, Any]:
    states = leaves(tracked.object_states())
    parts = {
        name: own_part(leaf).to_dense() for name, leaf in states.items() if isinstance(leaf, torch.Tensor)
    }
    return {
        name: later(part, _fingerprint) if part.is_cuda else _fingerprint(part)
        for name, part in parts.items()
    }


def _fingerprint(tensor: torch.Tensor) -> dict[str, Any]:
    """The norm gives a difference its size, and serves a tolerance. It is taken in pieces, to bound the memory."""
    pieces = [tensor] if tensor.numel() <= _PIECE else tensor.reshape(-1).split(_PIECE)
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    norm = math.hypot(*(torch.linalg.vector_norm(piece.to(wide)).item() for piece in pieces))
    return {"digest": tensor_digest(tensor), "norm": norm}


def wants_tensors(num_steps_done: int, every_steps: int) -> bool:
    """Denser at the start, where most runs that differ begin to."""
    is_power_of_two = num_steps_done & (num_steps_done - 1) == 0
    return num_steps_done % every_steps == 0 or (is_power_of_two and num_steps_done < every_steps)
