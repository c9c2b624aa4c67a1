"""What `rt.log` accepts."""

from typing import Any

import numpy as np
import torch


def frozen_metric(name: str, value: Any) -> Any:
    """`value` as it is now, without waiting for the device that holds it."""
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        return value.item() if value.is_cpu else value.detach().clone()
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
    raise TypeError(f"rt.log({name}=...) takes a number, text or a one-element tensor, but got {found}")
