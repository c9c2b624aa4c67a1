"""Pid files, by which any host can tell whether a process that Slurm does not track is alive."""

import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from rank_runtime.record.files import read_json, write_json

TOUCH_EVERY_S = 15
_STALE_AFTER_S = 300


def _start_id(pid: int) -> str:
    """Return the boot id and start tick, which tell a process from a later one with the same pid.

    The start time would not do, since the wall clock gets adjusted.
    """
    ticks_since_boot = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{ticks_since_boot}"


def write_pid_file(path: Path, pid: int) -> None:
    write_json(path, {"host": socket.gethostname(), "pid": pid, "birth": _start_id(pid)})


def keep_pid_file(path: Path) -> None:
    """Write this process's pid file, and keep touching it for readers on other hosts."""

    def touch_forever() -> None:
        while True:
            time.sleep(TOUCH_EVERY_S)
            with suppress(OSError):
                os.utime(path)

    write_pid_file(path, os.getpid())
    threading.Thread(target=touch_forever, name="pid-file", daemon=True).start()


def local_process(path: Path) -> psutil.Process | None:
    """Return the process recorded at `path`, if it is alive on this host."""
    with suppress(FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
        recorded = read_json(path)
        if recorded["host"] == socket.gethostname() and recorded["birth"] == _start_id(recorded["pid"]):
            process = psutil.Process(recorded["pid"])
            return None if process.status() == psutil.STATUS_ZOMBIE else process
    return None


def is_alive(path: Path) -> bool:
    """True if the process runs on this host or, if it is on another, has touched its pid file recently."""
    with suppress(FileNotFoundError):
        if read_json(path)["host"] != socket.gethostname():
            return time.time() - path.stat().st_mtime < _STALE_AFTER_S
    return local_process(path) is not None


def is_alive_now(path: Path) -> bool:
    """`is_alive`, for a caller that must be sure. Of a process on another host, it waits for the next touch."""
    with suppress(FileNotFoundError):
        if read_json(path)["host"] != socket.gethostname() and is_alive(path):
            last_touch, deadline = _touched_at(path), time.monotonic() + 1.5 * TOUCH_EVERY_S
            while _touched_at(path) == last_touch and time.monotonic() < deadline:
                time.sleep(1)
            return _touched_at(path) != last_touch
    return local_process(path) is not None


def _touched_at(path: Path) -> int:
    with path.open("rb") as file:  # Opening makes NFS fetch the time, which `stat` may take from its cache.
        return os.fstat(file.fileno()).st_mtime_ns
