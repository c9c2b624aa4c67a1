"""What `rt.log` accepts."""

from typing import Any

import numpy as np
import torch

from rank_runtime.record.rows import storable_number
from rank_runtime.training import cuda


def frozen_metric(name: str, value: Any) -> Any:
    """`value` as it is now, or for a value on a GPU a function that waits for it."""
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        if value.is_cuda:
            read = cuda.read_later(value.detach().reshape(()))
            return lambda: storable_number(read())
        value = value.item()
    elif isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return storable_number(value)
    found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
    raise TypeError(f"rt.log({name}=...) takes a number, text or a one-element tensor, but got {found}")
