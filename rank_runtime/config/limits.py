"""A limit of `job.regression.limits`: how far a value may move from the baseline's, in the bad direction."""

import re
from dataclasses import dataclass
from typing import Any, Self

STEP_TIME, PEAK_MEMORY = "step_time", "peak_memory"
MEASURED = (STEP_TIME, PEAK_MEMORY)
"""The values that Reprise measures itself, in seconds and in GB. Any other name is that of a logged metric."""
_SPELLING = re.compile(r"\s*([+-]?)\s*((?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?)\s*(%?)\s*")


@dataclass(frozen=True)
class Limit:
    """A parsed limit, such as `+2%` or `-0.01`."""

    direction: int
    """1 if a rise is bad, -1 if a fall is, and 0 if any move is."""
    amount: float
    is_relative: bool

    @classmethod
    def parse(cls, written: Any) -> Self:
        """YAML drops the plus of `+0.1`, so no sign means a rise. A plain 0 allows no move at all."""
        is_scalar = isinstance(written, str | int | float) and not isinstance(written, bool)
        if not (match := is_scalar and _SPELLING.fullmatch(str(written))):
            raise ValueError("Write how far it may rise or fall, as in +2%, -1% or -0.01")
        sign, amount, percent = match.groups()
        return cls(-1 if sign == "-" else int(bool(sign or float(amount))), float(amount), bool(percent))

    def __str__(self) -> str:
        return f"{['', '+', '-'][self.direction]}{self.amount:g}{'%' * self.is_relative}"

    def excess(self, baseline: float, value: float) -> float:
        """How far `value` lies beyond the limit. It is within it if this is 0 or less."""
        moved = (value - baseline) * self.direction if self.direction else abs(value - baseline)
        allowed = abs(baseline) * self.amount / 100 if self.is_relative else self.amount
        # 0.9 - 0.89 is a little more than 0.01 in binary, and must still pass a limit of -0.01.
        return moved - allowed * (1 + 1e-9)
