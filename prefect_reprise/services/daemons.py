"""Processes that outlive the command which started them.

Login nodes share a home folder, but neither processes nor loopback. So a daemon's files are in a folder of its host,
and one shared file says which host runs it. Through that file, other hosts ask its `keeper` for an answer or a stop.
"""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.find import reprise_home
from rank_runtime.backoff import Backoff
from rank_runtime.errors import RepriseError
from rank_runtime.record.files import is_listed, read_json, write_json
from rank_runtime.record.logs import tail
from rank_runtime.record.pid_files import is_alive, local_process, write_pid_file

MAX_KEEPER_PAUSE_S = 10
_START_TIMEOUT_S = 180
_ANSWER_TIMEOUT_S = 3 * MAX_KEEPER_PAUSE_S
_EXIT_TIMEOUT_S = 300  # It may have a large database to copy.


def services_folder(host: str | None = None) -> Path:
    """Where the daemons of a host, by default this one, keep their files."""
    folder = reprise_home() / "services" / (host or socket.gethostname())
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _wait_for(condition: Callable[[], object], timeout_s: float) -> bool:
    deadline, backoff = time.monotonic() + timeout_s, Backoff(0.1, 2, share=0.1)
    while not (has_come := bool(condition())) and time.monotonic() < deadline:
        backoff.sleep()
    return has_come


class Daemon:
    """A background process with a pid file and a log, of which this user has one on all hosts together."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.log = services_folder() / f"{name}.log"
        self.pid_file = services_folder() / f"{name}.json"
        self._owner_file = services_folder().parent / f"{name}-owner.json"

    def _file_on(self, host: str | None, suffix: str) -> Path:
        return services_folder(host) / f"{self.name}{suffix}"

    @property
    def is_running(self) -> bool:
        """Whether it runs on this host."""
        return local_process(self.pid_file) is not None

    def owner(self) -> dict[str, Any]:
        """The `host` that has started it last, and a `request` for an answer or a `stop`, if one was made."""
        return read_json(self._owner_file) if is_listed(self._owner_file) else {"host": socket.gethostname()}

    @property
    def other_host(self) -> str | None:
        """The other host on which it has been seen to run within the last minutes."""
        host: str = self.owner()["host"]
        is_there = host != socket.gethostname() and is_listed(self._file_on(host, ".json"))
        return host if is_there and is_alive(self._file_on(host, ".json")) else None

    def answers(self, host: str) -> bool:
        """Ask the keeper on `host` whether it is alive at this moment, since the site may just have killed it."""
        request, path = uuid.uuid4().hex, self._file_on(host, "-answer.json")
        write_json(self._owner_file, {"host": host, "request": request})
        return _wait_for(lambda: is_listed(path) and read_json(path) == request, _ANSWER_TIMEOUT_S)

    def answer(self, request: str) -> None:
        write_json(self._file_on(None, "-answer.json"), request)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep two commands from starting the daemon at once."""
        with self._owner_file.with_name(f"{self.name}.lock").open("w") as lock:
            with suppress(OSError):  # Some Lustre mounts have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def start(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        """Start it here. If it still runs on another host, the keeper there sees that and ends it."""
        write_json(self._owner_file, {"host": socket.gethostname()})
        with self.log.open("ab") as log:
            keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", "prefect_reprise.services.keeper", self.name, *argv],
                env={**env, "REPRISE_HOME": str(reprise_home())},
                cwd=services_folder(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        write_pid_file(self.pid_file, keeper.pid)

    @property
    def was_killed(self) -> bool:
        """True if it was last started here, and neither runs nor was stopped."""
        return self.pid_file.exists() and not self.is_running and self.owner()["host"] == socket.gethostname()

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Wait until `is_ready`, or raise with the end of the daemon's log."""
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not is_ready():
            if not self.is_running or time.monotonic() > deadline:
                raise RepriseError(
                    f"The Prefect {self.name} did not start. The end of {self.log}:\n{tail(self.log)}"
                )
            time.sleep(0.2)

    def stop(self) -> bool:
        """End the daemon, on whichever host it runs. Returns whether it was running."""
        was_running = self._stop_here()
        if host := self.other_host:
            has_answered = self.answers(host)
            write_json(self._owner_file, {"host": host, "stop": True})
            if has_answered:
                _wait_for(lambda: not is_listed(self._file_on(host, ".json")), _EXIT_TIMEOUT_S)
            self._file_on(host, ".json").unlink(missing_ok=True)
            was_running |= has_answered
        return was_running

    def _stop_here(self) -> bool:
        """End the daemon on this host, with its process group. Returns whether it was running."""
        if process := local_process(self.pid_file):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
                _wait_for(lambda: not self.is_running, _EXIT_TIMEOUT_S)
                os.killpg(process.pid, signal.SIGKILL)
        self.pid_file.unlink(missing_ok=True)
        return process is not None


def revive_killed_daemons() -> None:
    """Any command calls it first. It returns at once, and loads Prefect only in another process."""
    is_on_login_node = "SLURM_JOB_ID" not in os.environ and (reprise_home() / "services").is_dir()
    with suppress(OSError):
        if is_on_login_node and (
            killed := [each for each in map(Daemon, ("server", "worker")) if each.was_killed]
        ):
            with killed[0].log.open("ab") as log:
                argv = [sys.executable, "-P", "-m", "prefect_reprise.services.up_down"]
                subprocess.Popen(
                    argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
