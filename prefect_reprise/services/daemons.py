"""Processes that outlive the command which started them."""

import fcntl
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from prefect_reprise.tasks.runs import reprise_home
from rank_runtime.errors import RepriseError
from rank_runtime.record.logs import tail
from rank_runtime.record.pid_files import local_process, write_pid_file

_START_TIMEOUT_S = 180
_STOP_TIMEOUT_S = 15


def services_folder() -> Path:
    """Where the daemons keep their files.

    There is one folder for each host, since login nodes share a home folder but neither processes nor loopback.
    """
    folder = reprise_home() / "services" / socket.gethostname()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


class Daemon:
    """A background process of this user on this host, with a pid file and a log."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.log = services_folder() / f"{name}.log"
        self._pid_file = services_folder() / f"{name}.json"

    @property
    def is_running(self) -> bool:
        return local_process(self._pid_file) is not None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep two commands from starting the daemon at once."""
        with self._pid_file.with_suffix(".lock").open("w") as lock:
            with suppress(OSError):  # Some Lustre mounts have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def start(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                argv,
                env=env,
                cwd=services_folder(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        write_pid_file(self._pid_file, process.pid)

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
        """End the daemon and its process group. Returns whether it was running."""
        if not (process := local_process(self._pid_file)):
            return False
        os.killpg(process.pid, signal.SIGTERM)
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while self.is_running and time.monotonic() < deadline:
            time.sleep(0.1)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return True
