"""A process of Prefect's that is frozen while nothing happens, and ended while nothing is expected."""

import asyncio
import ctypes
import signal
import subprocess
from collections.abc import Sequence
from enum import Enum

_PR_SET_PDEATHSIG = 1
_STOP_TIMEOUT_S = 10
_MAX_FAILURES = 3


class Rest(Enum):
    """How much a process rests. The server's keeper tells the worker's by these signals, which kill nobody."""

    AWAKE = signal.SIGCONT
    FROZEN = signal.SIGURG
    ENDED = signal.SIGWINCH


class Sleeper:
    """It starts the process again whenever that is needed, also after the site has killed it."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self._num_failures, self._was_ended = 0, False

    @property
    def is_alive(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self, argv: Sequence[str]) -> None:
        """Raises once it has ended by an error of its own several times, so that a waiting command shows the log."""
        has_failed = self.process is not None and self.process.returncode > 0 and not self._was_ended
        self._num_failures, self._was_ended = self._num_failures + 1 if has_failed else 0, False
        if self._num_failures >= _MAX_FAILURES:
            raise SystemExit(f"It has failed {_MAX_FAILURES} times in a row.")
        # A frozen process that outlived its keeper would hold its memory, and its database, for good.
        # It gets signals only from its keeper: at a second one, the worker would die and leave its flows running.
        prctl = ctypes.CDLL(None).prctl
        self.process = subprocess.Popen(
            argv, process_group=0, preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        )

    def thaw(self) -> None:
        self._send(signal.SIGCONT)

    def freeze(self) -> None:
        self._send(signal.SIGSTOP)

    def _send(self, number: int) -> None:
        if self.process:
            self.process.send_signal(number)

    async def end(self) -> None:
        self._was_ended = True
        self._send(signal.SIGTERM)
        self.thaw()
        for _ in range(10 * _STOP_TIMEOUT_S):
            if not self.is_alive:
                return
            await asyncio.sleep(0.1)
        self._send(signal.SIGKILL)
        if self.process:
            self.process.wait()
