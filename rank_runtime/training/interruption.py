"""Signal handling inside a rank.

The handler never saves. It records the signal for the loop to act on, or raises in the main thread.
"""

import os
import signal
import threading
from collections.abc import Callable, Collection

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

    def listen(self) -> None:
        """Install the handler, and protect the processes that this one forks. Call it once, at start-up."""
        for number in signals.STOP_SIGNALS:
            signal.signal(number, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {*signals.STOP_SIGNALS, signals.DUMP_STACKS})
        os.register_at_fork(
            before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS),
            after_in_parent=_unblock_in(os.getpid()),
            after_in_child=ignore_signals_except_from_parent,
        )

    def raise_on(self, choose: Callable[[], Collection[int]]) -> None:
        """Have the handler raise `Interrupted` for the signals that `choose` returns when one arrives.

        It raises at once if any signal has arrived already.
        """
        self._raising_signals = choose
        if self.signal:
            raise Interrupted

    def stop_raising(self) -> None:
        self._raising_signals = tuple

    def _handle(self, number: int, _frame: object) -> None:
        self._heartbeat_writer.heartbeat.signal = number
        self._heartbeat_writer.write()
        if number in self._raising_signals():
            self.stop_raising()
            # A bare `except` in the user's code may swallow the exception.
            self.was_passed_to_user_code = True
            raise Interrupted


def _unblock_in(rank_pid: int) -> Callable[[], None]:
    def unblock() -> None:
        if os.getpid() == rank_pid:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)

    return unblock


def ignore_signals_except_from_parent() -> None:
    """Make this child process ignore stop signals, unless its parent sends them.

    Slurm signals DataLoader workers too, and their death would fail the rank before it has saved.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    parent = os.getppid()

    def wait_for_parent() -> None:
        while True:
            caught = signal.sigwaitinfo(signals.STOP_SIGNALS)
            if caught.si_pid == parent:
                os._exit(0 if caught.si_signo == signal.SIGTERM else 128 + caught.si_signo)

    threading.Thread(target=wait_for_parent, name="reprise-signal-filter", daemon=True).start()
