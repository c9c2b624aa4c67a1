"""Helpers that read a tensor of any kind: sharded, sparse, quantized, strided or very large."""

import sys
from collections.abc import Hashable, Iterator
from functools import cache
from typing import Any

import torch


def is_sharded(leaf: Any) -> bool:
    """Return whether `leaf` is a DTensor."""
    # Importing DTensor takes a second, and none can exist before the user's code has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(leaf, module.DTensor)


def local_part(tensor: Any) -> torch.Tensor:
    """Return this rank's shard of a sharded tensor, or the whole of any other, detached."""
    if is_sharded(tensor):  # Even its `detach` may sum it over the ranks.
        with torch.no_grad():
            tensor = tensor.to_local()
    part: torch.Tensor = getattr(tensor, "ds_tensor", tensor).detach()  # That is where ZeRO-3 has it.
    return part


def copied_to(tensor: Any, device: torch.device) -> Any:
    """A DTensor's own `to` may sum it over the ranks."""
    copy = local_part(tensor).to(device, copy=True)
    return type(tensor)(copy, tensor._spec, requires_grad=False) if is_sharded(tensor) else copy


def own_bytes(tensor: torch.Tensor) -> int:
    """Return about how large this rank's part is. A lazy module's parameter has no size yet."""
    return 0 if torch.nn.parameter.is_lazy(tensor) else local_part(tensor).numel() * tensor.element_size()


def dense_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a tensor as a dense one that is not quantized."""
    part = tensor if type(tensor) is torch.Tensor and not tensor.requires_grad else local_part(tensor)
    if hasattr(
        part, "__tensor_flatten__"
    ):  # A subclass such as 8-bit optimizer state, which is made of others.
        inner = (dense_values(getattr(part, name)) for name in part.__tensor_flatten__()[0])
        return torch.cat([each.contiguous().reshape(-1).view(torch.uint8) for each in inner])
    if part.is_quantized:
        return part.dequantize()
    if part.element_size() == 1 and not _has_numbers(part.dtype):
        return part.view(torch.uint8)
    return part if part.layout is torch.strided else part.to_dense()


@cache
def _has_numbers(dtype: torch.dtype) -> bool:
    """Torch can neither copy nor convert a packed type, such as float4."""
    try:
        torch.zeros(1, dtype=torch.uint8, device="cpu").view(dtype).float()
    except RuntimeError:
        return False
    return True


def identity(tensor: torch.Tensor) -> Hashable:
    """Return a key that is equal for two tensors that are the same view of the same memory, while both exist."""
    if type(tensor) is not torch.Tensor:  # A subclass that wraps others has no address.
        return id(tensor)
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags


def blocks(tensor: torch.Tensor, max_bytes: int) -> Iterator[torch.Tensor]:
    """Yield the values in row-major order, as flat tensors of at most `max_bytes`.

    Where a block ends depends on the shape, not on the strides. A block is a view if it can be, and otherwise a
    copy of that block alone.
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
    """Return the L2 norm as a tensor on the block's device, computed in at least single precision."""
    if block.dtype in (torch.float16, torch.bfloat16):
        return torch.linalg.vector_norm(block, dtype=torch.float32)  # type: ignore[no-any-return]
    is_wide = block.dtype in (torch.float64, torch.complex128)
    if not is_wide:
        block = block.to(torch.complex64 if block.is_complex() else torch.float32)
    return torch.linalg.vector_norm(block)  # type: ignore[no-any-return]
