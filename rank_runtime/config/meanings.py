"""What is known of a metric: which way is better, and whether it measures the machine. Nothing is guessed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Self

from rank_runtime.config.limits import MEASURED
from rank_runtime.config.schema import Job

MIN, MAX, TIMING = "min", "max", "timing"
LOSS = "loss"
"""Reprise's name for what a step minimizes. A second optimizer's is `loss2`."""
_MEASURED_BY = {
    "Lightning": ("time_elapsed", "DeviceStatsMonitor.*", "*/device/*_per_sec", "*/device/mfu"),
    "transformers": (
        *(f"{stage}[_/]*runtime" for stage in ("train", "eval", "test", "predict")),
        *(f"*{unit}_per_second" for unit in ("samples", "steps", "tokens")),
        *("*model_preparation_time", "*jit_compilation_time", "*_mem_[cg]pu_*"),
    ),
}
"""The names that each framework gives to its own measurements."""


@dataclass(frozen=True)
class Meanings:
    """A name may be a shell pattern."""

    directions: dict[str, str] = field(default_factory=dict)
    timings: tuple[str, ...] = ()

    @classmethod
    def of(cls, job: Job, report: Mapping[str, Any]) -> Self:
        """`report` is a rank's description of itself. `job.metrics` wins over a limit, and that over a monitor."""
        limits = job.regression.parsed_limits
        by_limits = {
            name: MIN if each.direction > 0 else MAX for name, each in limits.items() if each.direction
        }
        declared = {name: meaning for name, meaning in job.metrics.items() if meaning in (MIN, MAX)}
        timings = (
            *(name for name, meaning in job.metrics.items() if meaning == TIMING),
            *_MEASURED_BY.get(report.get("framework", ""), ()),
            *(name for name in MEASURED if name in limits),
        )
        return cls(report.get("monitors", {}) | by_limits | declared, timings)

    def __or__(self, later: Self) -> Self:
        return type(self)(
            self.directions | later.directions, tuple(dict.fromkeys(self.timings + later.timings))
        )

    def direction(self, name: str) -> str | None:
        """Return MIN or MAX, whichever is better, or None if that is not known."""
        matches = (each for pattern, each in reversed(self.directions.items()) if fnmatchcase(name, pattern))
        return self.directions.get(name) or next(matches, MIN if is_loss(name) else None)

    def is_timing(self, name: str) -> bool:
        return any(name == each or fnmatchcase(name, each) for each in self.timings)

    def ends_in_timing(self, path: str) -> bool:
        """For a value within a file or an object, such as `scores.json/wall_time`."""
        return any(path.endswith(f"/{each}") or fnmatchcase(f"/{path}", f"*/{each}") for each in self.timings)


def is_loss(name: str) -> bool:
    return bool(re.fullmatch(rf"{LOSS}\d?", name))
