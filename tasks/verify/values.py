"""Comparing two values or arrays, bit for bit or within a tolerance."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Mismatch:
    """How two values differ: in words and, for numbers, as the largest absolute difference."""

    detail: str
    size: float | None = None


def only_in(*, is_first: bool) -> Mismatch:
    return Mismatch(f"only the {'first' if is_first else 'second'} run has it")


@dataclass(frozen=True)
class ValueComparer:
    """Compares values exactly, or within a relative tolerance if it has one."""

    tolerance: float | None = None
    """It is relative to the larger of two numbers, or to the largest value of the first array."""

    def mismatch(self, before: Any, after: Any) -> Mismatch | None:
        """Return how the values differ, or None if they count as equal."""
        if isinstance(before, np.ndarray) and isinstance(after, np.ndarray):
            return self._array_mismatch(before, after)
        if isinstance(before, bytes) or isinstance(after, bytes):
            return None if before == after else Mismatch("its content differs")
        if repr(before) == repr(after):  # Unlike ==, this tells 0.0 from -0.0, and equates two NaNs.
            return None
        if not all(type(value) in (int, float) and math.isfinite(value) for value in (before, after)):
            return Mismatch(f"{before!r:.80} became {after!r:.80}")
        size = abs(after - before)
        if self._allows(size, max(abs(before), abs(after))):
            return None
        return Mismatch(f"{before!r} became {after!r}, a difference of {size:.3g}", size)

    def _array_mismatch(self, before: np.ndarray, after: np.ndarray) -> Mismatch | None:
        if (before.dtype, before.shape) != (after.dtype, after.shape):
            return Mismatch(f"{before.dtype}{list(before.shape)} became {after.dtype}{list(after.shape)}")
        if before.tobytes() == after.tobytes():
            return None
        if before.dtype.kind not in "biufc":
            return Mismatch("its content differs")
        wide = np.complex128 if before.dtype.kind == "c" else np.float64
        with np.errstate(invalid="ignore"):
            distances = np.where(
                (before == after) | (np.isnan(before) & np.isnan(after)),
                0,
                np.abs(after.astype(wide) - before.astype(wide)),
            )
        size = float(distances.max())
        if self._allows(size, float(np.abs(before[np.isfinite(before)].astype(wide)).max(initial=0))):
            return None
        detail = f"{np.count_nonzero(distances)} of {before.size} values differ, by up to {size:.3g}"
        return Mismatch(detail, size if math.isfinite(size) else None)

    def _allows(self, size: float, scale: float) -> bool:
        return self.tolerance is not None and size <= self.tolerance * scale
