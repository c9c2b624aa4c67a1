"""What `rt.log` accepts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def later(tensor: torch.Tensor, read: Callable[[torch.Tensor], Any]) -> Callable[[], Any]:
    """Queues a copy to the host behind the step's kernels. Only the caller of the result waits for it."""
    copy, has_arrived = tensor.detach().to("cpu", non_blocking=True), torch.cuda.Event()
    has_arrived.record()

    def when_it_is_there() -> Any:
        has_arrived.synchronize()
        return read(copy)

    return when_it_is_there


def frozen_metric(name: str, value: Any) -> Any:
    """`value` as it is now, without waiting for the device that holds it."""
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        return later(value, torch.Tensor.item) if value.is_cuda else value.item()
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
    raise TypeError(f"rt.log({name}=...) takes a number, text or a one-element tensor, but got {found}")
