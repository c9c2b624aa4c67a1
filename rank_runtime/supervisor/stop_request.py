"""Whether the allocation has been asked to stop, by a signal to any of its processes or by a cancel."""

import math
import signal
import time
from collections.abc import Callable

from rank_runtime import signals
from rank_runtime.backoff import Backoff

_TIME_TO_REQUEUE_S = 5


class StopRequest:
    """The supervisor's record of a stop signal, and the deadline by which the ranks must have saved."""

    def __init__(self, is_cancelled: Callable[[], bool], lead_s: float) -> None:
        self.signal: int | None = None
        """The signal to forward to the ranks, or None if no stop was requested."""
        self.first_signal: int | None = None
        self.is_terminated = False
        """True if the supervisor itself got SIGTERM or SIGINT, so it is about to be killed."""
        self._is_cancelled = is_cancelled
        self._time_to_save_s = max(lead_s - _TIME_TO_REQUEUE_S, lead_s / 2)
        self._deadline = math.inf
        self._cancel_checks = Backoff(
            0.5, 15
        )  # A cancel usually comes with a signal, so it need not be quick.

    def listen(self) -> None:
        """Install the supervisor's signal handlers."""

        def handle(number: int, _frame: object) -> None:
            self.is_terminated |= number in signals.TERMINATING
            self.receive(number)

        for number in signals.STOP_SIGNALS:
            signal.signal(number, handle)

    def receive(self, number: int) -> None:
        """Record a signal, whichever process got it. The first one sets the deadline."""
        self.first_signal = self.first_signal or number
        if self.signal not in signals.TERMINATING:
            self.signal = number
        self._deadline = min(self._deadline, time.monotonic() + self._time_to_save_s)

    def poll_for_cancel(self) -> None:
        """Treat a cancel in the ledger as SIGTERM. It limits its own rate, so it may be called often."""
        if self._cancel_checks.is_due() and self._is_cancelled():
            self.receive(signal.SIGTERM)

    @property
    def is_overdue(self) -> bool:
        """True once the ranks' time to save has run out."""
        return time.monotonic() > self._deadline

    def clear(self) -> None:
        """Forget the request, so that work can continue in the same allocation."""
        self.signal, self.first_signal, self._deadline = None, None, math.inf
