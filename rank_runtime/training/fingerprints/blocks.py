"""Reading a tensor of any size, dtype and strides in blocks of bounded size."""

from collections.abc import Iterator

import torch


def blocks(tensor: torch.Tensor, max_bytes: int) -> Iterator[torch.Tensor]:
    """The values in row-major order, as flat tensors. Where a block ends depends on the shape, not the strides.

    A block is a view if it can be, and otherwise a copy of that block alone.
    """
    if tensor.nbytes <= max_bytes:
        packed = tensor.resolve_conj().resolve_neg().contiguous()
        # Unlike `view`, this also resets the stride of a single value, which torch leaves arbitrary.
        yield packed.as_strided((packed.numel(),), (1,))
        return
    slice_bytes = tensor.nbytes // len(tensor)
    for part in tensor.unbind() if slice_bytes > max_bytes else tensor.split(max_bytes // slice_bytes):
        yield from blocks(part, max_bytes)


def norm_of(block: torch.Tensor) -> torch.Tensor:
    """In single precision, unless the values have more. It is a tensor on the block's device."""
    if block.dtype in (torch.float16, torch.bfloat16):
        return torch.linalg.vector_norm(block, dtype=torch.float32)  # type: ignore[no-any-return]
    is_wide = block.dtype in (torch.float64, torch.complex128)
    if not is_wide:
        block = block.to(torch.complex64 if block.is_complex() else torch.float32)
    return torch.linalg.vector_norm(block)  # type: ignore[no-any-return]
