"""A slot: the place of one rank for as long as an allocation lasts.

It starts the rank of each attempt, writes its log, and tells the supervisor what becomes of it. Orders come
as JSON lines on standard input and events leave on standard output. `srun` carries both, so there is no port
to guard, and the end of the input means that the supervisor is gone.
"""

import ctypes
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from rank_runtime import signals
from rank_runtime.record.farewell import read_farewell
from rank_runtime.record.folder import AttemptFolder
from rank_runtime.record.pulse import Pulse, read_pulse
from rank_runtime.record.secrets import StreamRedactor, secret_values

_PR_SET_PDEATHSIG = 1
_PULSE_EVERY_S = 0.25
_HEARTBEAT_EVERY_S = 1.0


def _prepare_child() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The mask survives exec, so a signal during the rank's imports waits for its handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, {*signals.INTERRUPTING, signals.DUMP_STACKS})


class RankProcess:
    def __init__(self, order: dict[str, Any], rank: int, local_rank: int) -> None:
        self.rank = rank
        self.folder = AttemptFolder(Path(order["logs"]), Path(order["scratch"]))
        self.was_killed = False
        place = {"RANK": rank, "LOCAL_RANK": local_rank, "GROUP_RANK": rank // order["ranks_per_node"]}
        env = {**os.environ, **order["env"], **{name: str(value) for name, value in place.items()}}
        self._redactor = StreamRedactor(secret_values(env))
        self._log = self.folder.log(rank).open("ab", buffering=0)
        self.output, into_output = os.pipe()
        os.set_blocking(self.output, False)
        try:
            self.process = subprocess.Popen(
                order["argv"],
                cwd=order["cwd"],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=into_output,
                stderr=into_output,
                process_group=0,
                preexec_fn=_prepare_child,
            )
        finally:
            os.close(into_output)

    def copy_output(self) -> bool:
        """Move what the rank has printed into its log. False once nothing more can come."""
        try:
            piece = os.read(self.output, 1 << 20)
        except BlockingIOError:
            return True
        self._write(piece)
        return bool(piece)

    def _write(self, piece: bytes) -> None:
        with suppress(OSError):  # A full disk costs lines of the log, not the training.
            self._log.write(self._redactor.feed(piece))

    def pulse(self) -> Pulse:
        return read_pulse(self.folder.pulse(self.rank)) or Pulse()

    def pid(self) -> int:
        """The rank's own, which `rank_prefix` may have put below the process that was started."""
        pid = self.pulse().pid
        with suppress(OSError):
            if pid and os.getpgid(pid) == self.process.pid:
                return pid
        return self.process.pid

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid(), number)

    def dump_stacks(self) -> bool:
        """Returns whether the process had been stopped."""
        was_stopped = False
        with suppress(psutil.Error):
            was_stopped = psutil.Process(self.pid()).status() == psutil.STATUS_STOPPED
        self.send(signals.DUMP_STACKS)
        self.send(signal.SIGCONT)
        return was_stopped

    def kill(self) -> None:
        self.was_killed = self.process.poll() is None
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.copy_output()
        self._write(b"")
        self._log.close()
        os.close(self.output)
        with suppress(OSError):
            if not self.folder.stack(self.rank).stat().st_size:
                self.folder.stack(self.rank).unlink()


class Slot:
    def __init__(self, rank: int, local_rank: int) -> None:
        self._rank = rank
        self._local_rank = local_rank
        self._child: RankProcess | None = None
        self._selector = selectors.DefaultSelector()
        self._unread = b""
        self._last_told = Pulse()
        self._last_told_at = 0.0

    def serve(self) -> None:
        caught, into_caught = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(into_caught)
        for number in (*signals.INTERRUPTING, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        self._selector.register(caught, selectors.EVENT_READ, lambda: self._pass_on(os.read(caught, 64)))
        self._selector.register(0, selectors.EVENT_READ, self._read_orders)
        try:
            while True:
                for key, _ in self._selector.select(_PULSE_EVERY_S if self._child else None):
                    key.data()
                if self._child:
                    self._look_after(self._child)
        except (EOFError, BrokenPipeError):
            # The element may be claimed again at once, and two attempts must never overlap.
            if self._child:
                self._child.kill()

    def _tell(self, event: str, **facts: Any) -> None:
        # srun keeps a line whole only up to 1024 bytes. Long texts travel in files.
        line = json.dumps({"event": event, "rank": self._rank, **facts})
        os.write(1, f"\n{line}\n".encode())

    def _read_orders(self) -> None:
        if not (data := os.read(0, 1 << 16)):
            raise EOFError
        *lines, self._unread = (self._unread + data).split(b"\n")
        for order in map(json.loads, lines):
            match order["do"], self._child:
                case "start", None:
                    self._start(order)
                case "signal", RankProcess() as child:
                    child.send(order["number"])
                case "inspect", RankProcess() as child:
                    pulse = vars(child.pulse())
                    self._tell("inspected", pulse=pulse, was_stopped=child.dump_stacks(), host=_host())
                case "kill", RankProcess() as child:
                    child.kill()

    def _start(self, order: dict[str, Any]) -> None:
        self._last_told = Pulse()
        try:
            self._child = RankProcess(order, self._rank, self._local_rank)
        except OSError as error:
            self._tell("exit", code=127, host=_host(), time=time.time(), problem=str(error)[:500])
            return
        self._selector.register(self._child.output, selectors.EVENT_READ, self._copy_output)

    def _copy_output(self) -> None:
        if self._child and not self._child.copy_output():
            self._selector.unregister(self._child.output)

    def _pass_on(self, caught: bytes) -> None:
        for number in signals.INTERRUPTING.intersection(caught):
            self._tell("signal", number=number)

    def _look_after(self, child: RankProcess) -> None:
        code = child.process.poll()
        waited_s = time.monotonic() - self._last_told_at
        if code is None and waited_s < _PULSE_EVERY_S:
            return
        pulse = child.pulse()
        if pulse.signal and not self._last_told.signal:
            self._tell("signal", number=pulse.signal)
            self._last_told.signal = pulse.signal
        if code is not None:
            self._report_exit(child, code, pulse)
        elif pulse.num_beats != self._last_told.num_beats and waited_s >= _HEARTBEAT_EVERY_S:
            self._tell("beat", is_watched=pulse.is_watched)
            self._last_told, self._last_told_at = pulse, time.monotonic()

    def _report_exit(self, child: RankProcess, code: int, pulse: Pulse) -> None:
        was_killed, ended_at = child.was_killed, time.time()
        child.kill()  # Whatever the rank left behind.
        with suppress(KeyError):
            self._selector.unregister(child.output)
        child.close()
        self._child = None
        farewell = read_farewell(child.folder.farewell(self._rank))
        self._tell(
            "exit",
            code=code,
            host=_host(),
            time=ended_at,
            step=pulse.step,
            was_killed=was_killed,
            ending=farewell.ending if farewell else None,
        )


def _host() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        Slot(int(sys.argv[1]), int(sys.argv[1])).serve()
    else:
        Slot(int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_LOCALID"])).serve()
