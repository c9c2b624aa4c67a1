"""The process of one rank, as its slot controls it."""

import ctypes
import math
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn

import psutil

from rank_runtime import signals
from rank_runtime.environment import KIT_START
from rank_runtime.fence.temporary import TEMPORARY_VARIABLE, TemporaryFolder
from rank_runtime.record.folder import AttemptFolder, RunFolder
from rank_runtime.record.heartbeat import Heartbeat
from rank_runtime.secrets import StreamRedactor, secret_values
from rank_runtime.supervisor.slots.fork_server import BecomeRank, fork_with, rank_variables

RANK_MODULE = "rank_runtime.training.main"
CANNOT_START = 127
_PR_SET_PDEATHSIG = 1
_MAX_UNLOGGED_BYTES = 16 << 20
_BLOCKED_DURING_START_UP = {*signals.STOP_SIGNALS, signals.DUMP_STACKS}


class RankProcess:
    """Starts a rank, by a warm fork or a cold exec, and then signals it and copies its output to its log."""

    def __init__(self, command: dict[str, Any], rank: int, local_rank: int, *, is_warm: bool) -> None:
        self.rank = rank
        self.folder = AttemptFolder(Path(command["logs"]), Path(command["scratch"]))
        self.was_killed = False
        self.signalled_at = math.inf
        self.stop_signals: set[int] = set()
        self._code: int | None = None
        self._heartbeat_file: IO[bytes] | None = None
        self._echoes: bool = command["echo"]
        self._script_signal: int | None = command["signal"]
        """The signal that the script asks for: None if it names none."""
        self._scheduler_signals_ranks: bool = command["scheduler_signals_ranks"]
        self._has_sent_script_signal = False
        env = {**command["env"], **rank_variables(rank, local_rank, command["ranks_per_node"])}
        if KIT_START.exists():  # Only here is the PATH known that a container has.
            env.setdefault("PATH", f"{os.path.dirname(sys.executable)}:{os.environ.get('PATH', os.defpath)}")
        self._temporary, self._arguments = None, command["arguments"]
        if command["is_fenced"]:
            self._temporary = TemporaryFolder(command["scratch"], {**os.environ, **env})
            env |= dict.fromkeys(["TMPDIR", TEMPORARY_VARIABLE], self._temporary.path)
        self._redactor = StreamRedactor(secret_values({**os.environ, **env}))
        self._log = self.folder.log(rank).open("ab", buffering=0)
        self._unlogged = bytearray()
        self.output, output_writer = os.pipe()
        os.set_blocking(self.output, False)
        # The mask survives fork and exec, so a signal during the rank's start-up waits for its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_DURING_START_UP)
        self._pid = fork_with(env)
        if self._pid == 0:
            self._become_rank(command, output_writer, is_warm=is_warm)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _BLOCKED_DURING_START_UP)
        with suppress(OSError):  # The child does the same, and either may be first.
            os.setpgid(self._pid, self._pid)
        os.close(output_writer)

    def _become_rank(self, command: dict[str, Any], output: int, *, is_warm: bool) -> NoReturn:
        try:
            os.setpgid(0, 0)
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            devnull = os.open(os.devnull, os.O_RDONLY)
            for source, standard in ((devnull, 0), (output, 1), (output, 2)):
                os.dup2(source, standard)
            for descriptor in (devnull, output, self.output):
                os.close(descriptor)
            self._log.close()
            os.chdir(command["cwd"])
            if is_warm:
                raise BecomeRank(command["arguments"])
            start = str(KIT_START) if KIT_START.exists() else "-m"
            argv = [*command["prefix"], sys.executable, "-P", "-u", start, RANK_MODULE, *command["arguments"]]
            os.execvp(argv[0], argv)
        except OSError as error:
            print(f"{error.filename or command['prefix'][:1]}: {error.strerror}", file=sys.stderr)
            os._exit(CANNOT_START)

    def exit_code(self) -> int | None:
        if self._code is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            self._code = os.waitstatus_to_exitcode(status) if pid else None
        return self._code

    def copy_output(self) -> bool:
        """Copy what the rank has printed into its log. Returns False at the end of its output."""
        try:
            chunk = os.read(self.output, 1 << 20)
        except BlockingIOError:
            return True
        self._write(chunk)
        return bool(chunk)

    def _write(self, chunk: bytes) -> None:
        text = self._redactor.feed(chunk)
        self._unlogged += text
        with suppress(OSError):  # On a full disk the lines wait for room, and the training goes on.
            while self._unlogged:
                del self._unlogged[: self._log.write(self._unlogged)]
        if len(self._unlogged) > _MAX_UNLOGGED_BYTES:
            self._unlogged[: -_MAX_UNLOGGED_BYTES // 2] = (
                b"\nreprise: the disk was full, and lines are missing here.\n"
            )
        if self._echoes:
            with suppress(OSError):
                os.write(2, text)

    def heartbeat(self) -> Heartbeat:
        """Read the file through one descriptor. On NFS, opening it each time would be a call to the server."""
        with suppress(OSError):
            self._heartbeat_file = self._heartbeat_file or self.folder.heartbeat(self.rank).open(
                "rb", buffering=0
            )
            self._heartbeat_file.seek(0)
            return Heartbeat.decode(self._heartbeat_file.read()) or Heartbeat()
        return Heartbeat()

    def _rank_pid(self) -> int:
        """Return the pid of the rank itself, which under `rank_prefix` may be a child of the started process."""
        pid = self.heartbeat().pid
        with suppress(OSError):
            if pid and os.getpgid(pid) == self._pid:
                return pid
        return self._pid

    def note_signal(self, number: int) -> None:
        """Record that a stop signal has arrived, in case the user's code has replaced the rank's handlers."""
        self.stop_signals.add(number)
        self.signalled_at = min(self.signalled_at, time.time())
        if self.rank == 0:
            with suppress(OSError):
                self.folder.signalled.touch()

    def interrupt(self, number: int, *, has_reached_the_slot: bool) -> None:
        """Forward a stop signal to the rank.

        A script with `script.signal` gets that signal instead, and only once, since each one may make it save
        and requeue.
        """
        self.note_signal(number)
        self.send(signal.SIGCONT)  # Slurm does so too, but on some sites its signals reach only the slot.
        if self._script_signal is None:
            self.send(number)
        elif not self._has_sent_script_signal:
            self._has_sent_script_signal = True
            if not (self._scheduler_signals_ranks and has_reached_the_slot and self._script_signal == number):
                self.send(self._script_signal)

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._rank_pid(), number)

    def dump_stacks(self) -> bool:
        """Make the rank write its stacks, resuming it if need be. Returns True if a signal had suspended it."""
        pid, was_stopped = self._rank_pid(), False
        with suppress(psutil.Error):
            was_stopped = psutil.Process(pid).status() == psutil.STATUS_STOPPED
        # In a suspended process any thread may take a plain signal, and would crash on the frames of the running
        # main thread. So that thread gets it, where the C library can (glibc 2.30).
        if signal_thread := getattr(ctypes.CDLL(None), "tgkill", None):
            signal_thread(pid, pid, signals.DUMP_STACKS)
        else:
            self.send(signals.DUMP_STACKS)
        self.send(signal.SIGCONT)
        return was_stopped

    def kill(self) -> None:
        self.was_killed = self.exit_code() is None
        with suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)

    def close(self) -> None:
        self.copy_output()
        self._write(b"")
        self._log.close()
        os.close(self.output)
        if self._temporary:
            self._temporary.release(RunFolder(Path(self._arguments[0])), int(self._arguments[1]))
        if self._heartbeat_file:
            self._heartbeat_file.close()
        with suppress(OSError):
            if not self.folder.stack(self.rank).stat().st_size:
                self.folder.stack(self.rank).unlink()
