"""The mean time of a step, which `job.regression.limits` knows as `step_time`."""

_WARM_UP_STEPS = 3
"""The first steps compile, tune kernels and start the loader's workers."""


class StepTimer:
    """It takes the mean, since a median would miss a loader that keeps only every eighth step waiting."""

    def __init__(self) -> None:
        self._first_step: int | None = None
        self._start: tuple[int, float] | None = None
        self._end = (0, 0.0)

    def add(self, step: int, time_s: float) -> None:
        """Call at the same point of each step, with a clock that stands still during checkpoints."""
        self._end = step, time_s
        if self._start and step >= self._start[0]:
            return
        if self._first_step is None or step < self._first_step or self._start:  # A count may begin anew.
            self._first_step, self._start = step, None
        elif step >= self._first_step + _WARM_UP_STEPS:
            self._start = self._end

    @property
    def mean_s(self) -> float | None:
        """None until a step after the warm-up has ended."""
        if not self._start or self._end[0] <= self._start[0]:
            return None
        return (self._end[1] - self._start[1]) / (self._end[0] - self._start[0])
