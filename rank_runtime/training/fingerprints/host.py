"""The digest and the norm of a tensor, in one pass over the host's memory."""

import math

import numpy as np
import torch
import xxhash

from rank_runtime.training.fingerprints.blocks import blocks, norm_of

# A block is hashed first, and is still in the processor's cache when its norm is taken.
_CACHE_BLOCK_BYTES = 256 << 10
_COPY_BLOCK_BYTES = 32 << 20
_MAX_VALUES_IN_DOUBLE_PRECISION = 1024


def digest_and_norm(tensor: torch.Tensor) -> tuple[str, float]:
    """XXH3-128 of the dtype, the shape and the bytes. A tensor on a GPU is fetched block by block."""
    digest = xxhash.xxh3_128(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    needs_no_copy = tensor.is_cpu and tensor.is_contiguous()
    squares = 0.0
    for block in [tensor] if needs_no_copy else (each.cpu() for each in blocks(tensor, _COPY_BLOCK_BYTES)):
        if block.dtype is torch.float32:  # The usual case, where NumPy's calls cost a third of torch's.
            values, step = block.numpy(force=True).ravel(), _CACHE_BLOCK_BYTES // 4
            for start in range(0, len(values), step):
                part = values[start : start + step]
                digest.update(part.data)
                squares += _sum_of_squares(part)
        else:
            for piece in blocks(block, 4 * _CACHE_BLOCK_BYTES):
                digest.update(piece.view(torch.uint8).numpy().data)
                norm = norm_of(piece).item()
                squares += norm * norm
    return digest.hexdigest(), math.sqrt(squares)


def _sum_of_squares(values: np.ndarray) -> float:
    if len(values) <= _MAX_VALUES_IN_DOUBLE_PRECISION:
        values = values.astype(np.float64)
    return float(np.vdot(values, values))
