"""Processes that outlive the command which started them.

Login nodes share a home folder, but neither processes nor loopback. So a daemon's files are in a folder of its host,
and one shared file says which host runs it. Through that file, other hosts ask its `sidecar` for an answer or a stop.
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

MAX_SIDECAR_PAUSE_S = 10
_START_TIMEOUT_S = 180
_STOP_TIMEOUT_S = 15
_ANSWER_TIMEOUT_S = 3 * MAX_SIDECAR_PAUSE_S
_SIDECAR_EXIT_TIMEOUT_S = 300  # It may have a large database to copy.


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
        """Ask the sidecar on `host` whether it is alive at this moment, since the site may just have killed it."""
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
        """Start it here. If it still runs on another host, the sidecar there sees that and ends it."""
        self.wait_for_sidecar()
        write_json(self._owner_file, {"host": socket.gethostname()})
        write_pid_file(self.pid_file, self._spawn(argv, env))
        self.ensure_sidecar()

    def ensure_sidecar(self) -> None:
        """Start the sidecar of a daemon that runs here, unless it has one. The site may have killed only that."""
        if self.is_running and not local_process(pid_file := self._file_on(None, "-sidecar.json")):
            argv = [sys.executable, "-P", "-m", "prefect_reprise.services.sidecar", self.name]
            write_pid_file(pid_file, self._spawn(argv, os.environ))

    def _spawn(self, argv: Sequence[str], env: Mapping[str, str]) -> int:
        with self.log.open("ab") as log:
            return subprocess.Popen(
                argv,
                env={**env, "REPRISE_HOME": str(reprise_home())},
                cwd=services_folder(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            ).pid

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
        was_running = self.stop_here()
        self.wait_for_sidecar()
        if host := self.other_host:
            has_answered = self.answers(host)
            write_json(self._owner_file, {"host": host, "stop": True})
            if has_answered:
                _wait_for(lambda: not is_listed(self._file_on(host, ".json")), _SIDECAR_EXIT_TIMEOUT_S)
            self._file_on(host, ".json").unlink(missing_ok=True)
            was_running |= has_answered
        return was_running

    def wait_for_sidecar(self) -> None:
        """Once the daemon has ended on this host, wait for its sidecar, which still has files to write."""
        _wait_for(lambda: not local_process(self._file_on(None, "-sidecar.json")), _SIDECAR_EXIT_TIMEOUT_S)

    def stop_here(self) -> bool:
        """End the daemon on this host, with its process group. Returns whether it was running."""
        if not (process := local_process(self.pid_file)):
            return False
        os.killpg(process.pid, signal.SIGTERM)
        _wait_for(lambda: not self.is_running, _STOP_TIMEOUT_S)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return True
