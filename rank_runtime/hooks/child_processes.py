"""Shielding a rank's forked children from the stop signals, while the programs that it starts get them as usual.

Slurm signals every process of a job. A DataLoader worker that died of that would fail the rank before it has saved.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import wrapt

from rank_runtime import signals

_WAKE_UP = signal.SIGRTMIN + 5
"""Makes a child's main thread call the handler that the child has set for a stop signal."""
_this_thread = threading.local()


def shield_forked_children() -> None:
    """Make each child that this process forks ignore the stop signals, unless they come from its parent."""
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
    wrapt.wrap_function_wrapper(subprocess.Popen, "__init__", _start_program)


def _is_starting_a_program() -> bool:
    return getattr(_this_thread, "is_starting_a_program", False)


def _start_program(start: Callable[..., None], _popen: object, arguments: Any, keywords: Any) -> None:
    """A signal mask survives `exec`, and no other program expects one."""
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
    _this_thread.is_starting_a_program = True
    try:
        start(*arguments, **keywords)
    finally:
        _this_thread.is_starting_a_program = False
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _before_fork() -> None:
    if not _is_starting_a_program():
        _this_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)


def _after_fork_in_parent() -> None:
    if not _is_starting_a_program():
        signal.pthread_sigmask(signal.SIG_SETMASK, _this_thread.mask)


def _after_fork_in_child() -> None:
    if not _is_starting_a_program():
        ignore_signals_except_from_parent()


def ignore_signals_except_from_parent() -> None:
    """Block the stop signals in this child process, and start a thread that acts on those from its parent."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    parent = os.getppid()
    inherited = {number: signal.getsignal(number) for number in signals.STOP_SIGNALS}
    main_thread, from_parent = threading.get_ident(), list[int]()

    def call_own_handler(_number: int, frame: FrameType | None) -> None:
        while from_parent:
            if callable(handler := signal.getsignal(number := from_parent.pop(0))):
                handler(number, frame)

    def wait_for_parent() -> None:
        while True:
            caught = signal.sigwaitinfo(signals.STOP_SIGNALS)
            if caught.si_pid != parent:
                continue
            if signal.getsignal(number := signal.Signals(caught.si_signo)) in (
                inherited[number],
                signal.SIG_DFL,
            ):
                os._exit(0 if number == signal.SIGTERM else 128 + number)
            from_parent.append(number)
            signal.pthread_kill(main_thread, _WAKE_UP)

    def before_exec(event: str, _arguments: object) -> None:
        if event == "os.exec":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)

    signal.signal(_WAKE_UP, call_own_handler)
    sys.addaudithook(before_exec)
    threading.Thread(target=wait_for_parent, name="reprise-signal-filter", daemon=True).start()
