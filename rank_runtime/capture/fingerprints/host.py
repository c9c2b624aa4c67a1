"""The digest and the norm of a tensor, in one pass over the host's memory."""

import ctypes
import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xxhash

from rank_runtime.capture.tensor_access import blocks, norm_of

# A block is hashed first, and is still in the processor's cache when its norm is taken.
_CACHE_BLOCK_BYTES = 256 << 10
_COPY_BLOCK_BYTES = 32 << 20
_MAX_VALUES_IN_DOUBLE_PRECISION = 1024


def digest_and_norm(tensor: torch.Tensor) -> tuple[str, float]:
    """Return the XXH3-128 of the dtype, shape and bytes, and the L2 norm. A GPU tensor is fetched block by block."""
    digest = xxhash.xxh3_128(_header(tensor.dtype, tensor.shape))
    if tensor.dtype is torch.float32 and tensor.nbytes <= _CACHE_BLOCK_BYTES and _is_packed(tensor):
        # Most tensors are small, and the loops below would cost more than hashing them.
        digest.update(data := _bytes_of(tensor))
        return digest.hexdigest(), math.sqrt(_sum_of_squares(np.frombuffer(data, np.float32)))
    squares = 0.0
    for block in (
        [tensor] if _is_packed(tensor) else (each.cpu() for each in blocks(tensor, _COPY_BLOCK_BYTES))
    ):
        if block.dtype is torch.float32:  # For this usual case, NumPy's calls cost a third of torch's.
            values, step = np.frombuffer(_bytes_of(block), np.float32), _CACHE_BLOCK_BYTES // 4
            for start in range(0, len(values), step):
                part = values[start : start + step]
                digest.update(part.data)
                squares += _sum_of_squares(part)
        else:
            for piece in blocks(block, 4 * _CACHE_BLOCK_BYTES):
                digest.update(_bytes_of(piece))
                norm = norm_of(piece).item()
                squares += norm * norm
    return digest.hexdigest(), math.sqrt(squares)


@lru_cache(maxsize=4096)
def _header(dtype: torch.dtype, shape: torch.Size) -> bytes:
    return f"{dtype}{tuple(shape)}".encode()


def memory_at(address: int, num_bytes: int) -> Any:
    """Return a buffer over raw memory, which the caller must keep alive."""
    return _array_type(num_bytes).from_address(address)


@lru_cache(maxsize=4096)
def _array_type(num_bytes: int) -> Any:
    return ctypes.c_char * num_bytes


def _is_packed(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu
    return is_plain and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _bytes_of(block: torch.Tensor) -> Any:
    if type(block) is not torch.Tensor:  # A subclass may have no memory of its own.
        return block.view(torch.uint8).numpy().data
    # `numpy()` is avoided, since the user's tensor could never be resized after it.
    return memory_at(block.data_ptr(), block.nbytes) if block.nbytes else b""


def _sum_of_squares(values: np.ndarray) -> float:
    if len(values) <= _MAX_VALUES_IN_DOUBLE_PRECISION:
        values = values.astype(np.float64)
    return float(np.vdot(values, values))
