"""The writer of a rank's heartbeat file, from which the supervisor learns of progress and stalls."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rank_runtime.record.heartbeat import Heartbeat

COUNTING_THREAD = "reprise-heartbeat"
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


class HeartbeatWriter:
    """Holds a rank's `Heartbeat` and overwrites its file in place. Without a path, it writes nothing."""

    def __init__(self, path: Path | None) -> None:
        self.heartbeat = Heartbeat(pid=os.getpid())
        self.step_timer = StepTimer()
        self._file = None if path is None else os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        self._count: Callable[[], int] | None = None
        self._is_closing = threading.Event()
        self.write()

    def beat(self, *, is_watched: bool = True) -> None:
        """Report progress. While `is_watched` is true, the supervisor takes a long silence for a stall."""
        self.heartbeat.num_beats += 1
        self.heartbeat.is_watched = is_watched
        self.write()

    def beat_at_step(self, step: int) -> None:
        """Report that `step` begins. It runs at every step, so it writes only the fields that change."""
        heartbeat = self.heartbeat
        heartbeat.step, heartbeat.step_began_at, heartbeat.is_watched = step, time.time(), True
        heartbeat.num_beats += 1
        self.step_timer.add(step, heartbeat.step_began_at - heartbeat.checkpoint_s)
        self._overwrite(heartbeat.encode_head())

    def write(self) -> None:
        self._overwrite(self.heartbeat.encode())

    def _overwrite(self, start: bytes) -> None:
        if self._file is not None:
            try:  # noqa: SIM105  # `suppress` would cost as much as the write.
                os.pwrite(self._file, start, 0)
            except OSError:
                pass

    def count_collectives(self, group: object) -> None:
        """Start a thread that keeps the number of collectives entered on `group` in the heartbeat.

        In a stall, the rank that has entered the fewest is the one that the others wait for.
        """
        # This is private in torch. If it is missing, the supervisor finds the stalled rank by its step alone.
        self._count = getattr(group, "_get_sequence_number_for_group", None)

        def count_periodically() -> None:
            while self._count and not self._is_closing.is_set():
                self.heartbeat.num_collectives = self.num_collectives()
                self.write()
                self._is_closing.wait(0.5)

        threading.Thread(target=count_periodically, name=COUNTING_THREAD, daemon=True).start()

    def stop_counting(self) -> None:
        self._is_closing.set()

    def num_collectives(self) -> int:
        with suppress(RuntimeError):
            return self._count() if self._count else 0
        return 0

    def record_lag(self, mine: int, furthest: int) -> None:
        """Count one comparison of this rank's number of collectives with the highest of any rank."""
        self.heartbeat.num_looks += 1
        self.heartbeat.num_looks_behind += mine < furthest
