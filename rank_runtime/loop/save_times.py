"""When a loop saves by itself, and when it makes the buffers for that."""

import math
import time

from rank_runtime.config.schema import Recovery


class SaveTimes:
    """The thread of `StepAgreement` also reads it."""

    def __init__(self, recovery: Recovery) -> None:
        self._every_steps = recovery.checkpoint_every_steps
        self._every_s = recovery.checkpoint_every_s or math.inf
        self.longest_interval_s = math.inf
        """What the grace time asks for."""
        self.saved_at = math.inf
        """It is infinite while nothing is to be saved."""
        self.allocate_at_step = self._allocate_at_time = math.inf

    def begin(self, step: int, num_steps: int | None) -> None:
        """Plan to allocate the buffers a quarter of the way to the first periodic checkpoint.

        By then the optimizer has its state, and a run that is too short for such a checkpoint never pays for them.
        """
        self.saved_at = time.monotonic()
        self._allocate_at_time = self.saved_at + self._every_s / 4
        if self._every_steps:
            distance = self._every_steps - step % self._every_steps
            if num_steps is None or step + distance < num_steps:
                self.allocate_at_step = step + distance / 4

    def note_buffers(self) -> None:
        self.allocate_at_step = self._allocate_at_time = math.inf

    def is_periodic(self, step: int) -> bool:
        return bool(self._every_steps and step % self._every_steps == 0)

    def is_time_to_save(self) -> bool:
        return time.monotonic() - self.saved_at >= min(self._every_s, self.longest_interval_s)

    def is_time_for_buffers(self) -> bool:
        return time.monotonic() >= self._allocate_at_time
