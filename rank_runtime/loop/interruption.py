"""Signal handling inside a rank.

The handler never saves. It records the signal for the loop to act on, or raises in the main thread.
"""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable, Collection
from typing import Any

from rank_runtime import signals
from rank_runtime.tracking.heartbeat_writer import HeartbeatWriter


class Interrupted(BaseException):
    """Raised in the main thread when a signal ends the attempt.

    It is not an Exception, so that the user's `except Exception` lets it through.
    """


class Interruption:
    """The rank's handler for the signals that ask it to save and exit."""

    def __init__(self, heartbeat_writer: HeartbeatWriter) -> None:
        self.was_passed_to_user_code = False
        self._heartbeat_writer = heartbeat_writer
        self._displaced: dict[int, Any] = {}
        self._received: set[int] = set()
        self._raising_signals: Callable[[], Collection[int]] = tuple

    @property
    def signal(self) -> int | None:
        """The number of the last signal that the handler got, or None."""
        return self._heartbeat_writer.heartbeat.signal

    def may_be_handled_by_user_code(self) -> bool:
        """Return whether the user's code could have seen a stop signal, if one was sent.

        If so, its clean return after that signal means saved, not finished.
        """
        has_own_handler = any(signal.getsignal(number) != self._handle for number in signals.STOP_SIGNALS)
        # If our handler has seen no signal, the user's may have taken one and then put ours back.
        return self.was_passed_to_user_code or has_own_handler or self.signal is None

    def ignored_signals(self) -> list[int]:
        """Return the signals that have arrived, and that the user's code cannot have seen."""
        ours = [number for number in self._received if signal.getsignal(number) == self._handle]
        return [] if self.was_passed_to_user_code else ours

    def listen(self) -> None:
        """Install the handler, and protect the processes that this one forks. Call it once, at start-up."""
        for number in signals.STOP_SIGNALS:
            signal.signal(number, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {*signals.STOP_SIGNALS, signals.DUMP_STACKS})

    def raise_on(self, choose: Callable[[], Collection[int]]) -> None:
        """Have the handler raise `Interrupted` for the signals that `choose` returns when one arrives.

        It raises at once if any signal has arrived already.
        """
        self._raising_signals = choose
        if self.signal:
            raise Interrupted

    def raise_after(self, seconds: float) -> threading.Timer:
        """Raise `Interrupted` in the main thread after a while, unless the timer is cancelled."""

        def interrupt() -> None:
            self._raising_signals = lambda: signals.STOP_SIGNALS
            signal.pthread_kill(threading.main_thread().ident or 0, self.signal or signal.SIGUSR2)

        timer = threading.Timer(seconds, interrupt)
        timer.daemon = True
        timer.start()
        return timer

    def take_signals(self) -> bool:
        """Displace any handler that the program has set, until `give_signals_back`. Return whether there was one.

        Such a handler ends the training early, which would then look finished.
        """
        # This runs at every step, and the public `getsignal` takes fifty times as long for a handler in Python.
        others = {
            number: signal.getsignal(number)
            for number in signals.STOP_SIGNALS
            if _signal.getsignal(number) != self._handle
        }
        if (
            not others
            or self.was_passed_to_user_code
            or threading.current_thread() is not threading.main_thread()
        ):
            return False
        self._displaced.update(others.items())
        for number in others:
            signal.signal(number, self._handle)
        return True

    def give_signals_back(self) -> None:
        while self._displaced and threading.current_thread() is threading.main_thread():
            number, handler = self._displaced.popitem()
            if signal.getsignal(number) == self._handle:
                signal.signal(number, handler)

    def stop_raising(self) -> None:
        self._raising_signals = tuple

    def _handle(self, number: int, _frame: object) -> None:
        self._received.add(number)
        self._heartbeat_writer.heartbeat.signal = number
        self._heartbeat_writer.write()
        if number in self._raising_signals():
            self.stop_raising()
            # A bare `except` in the user's code may swallow the exception.
            self.was_passed_to_user_code = True
            raise Interrupted
