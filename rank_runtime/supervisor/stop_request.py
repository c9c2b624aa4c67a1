"""Whether the allocation has been told to stop: by a signal to any of its processes, or by a cancel."""

import math
import signal
import time
from collections.abc import Callable

from rank_runtime import signals

_CANCEL_CHECK_EVERY_S = 0.5
_TIME_TO_REQUEUE_S = 5


class StopRequest:
    def __init__(self, is_cancelled: Callable[[], bool], lead_s: float) -> None:
        self.signal: int | None = None
        self.first_signal: int | None = None
        self.is_terminated = False
        """The supervisor itself was told to end."""
        self._is_cancelled = is_cancelled
        self._time_to_save_s = max(lead_s - _TIME_TO_REQUEUE_S, lead_s / 2)
        self._deadline = math.inf
        self._next_cancel_check = 0.0

    def listen(self) -> None:
        def handle(number: int, _frame: object) -> None:
            self.is_terminated |= number in signals.ENDING
            self.receive(number)

        for number in signals.INTERRUPTING:
            signal.signal(number, handle)

    def receive(self, number: int) -> None:
        self.first_signal = self.first_signal or number
        if self.signal not in signals.ENDING:
            self.signal = number
        self._deadline = min(self._deadline, time.monotonic() + self._time_to_save_s)

    def poll_for_cancel(self) -> None:
        if time.monotonic() >= self._next_cancel_check:
            self._next_cancel_check = time.monotonic() + _CANCEL_CHECK_EVERY_S
            if self._is_cancelled():
                self.receive(signal.SIGTERM)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def clear(self) -> None:
        self.signal, self.first_signal, self._deadline = None, None, math.inf
