"""The values that `rt.log` accepts, and the form in which a row stores them."""

from typing import Any

import numpy as np
import torch

from rank_runtime.record.rows import storable_number
from rank_runtime.secrets import redact

NOT_FINITE = frozenset({"nan", "inf", "-inf"})
"""The strings that stand for these numbers in a row, since JSON cannot hold them."""
_PLAIN = (float, int, str, type(None))


def checked_metric(name: str, value: Any) -> Any:
    """Return `value` as a row stores it, or raise TypeError. A GPU tensor stays one, since reading it would wait."""
    plain = value
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        if value.is_cuda and not value.is_complex():
            return value.detach().reshape(())
        plain = value.item()
    elif isinstance(value, np.generic | np.ndarray) and value.size == 1:
        plain = value.item()
    if isinstance(plain, _PLAIN):
        return redact(plain) if isinstance(plain, str) else storable_number(plain)
    found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
    raise TypeError(f"rt.log({name}=...) takes a number, text or a one-element tensor, but got {found}")
