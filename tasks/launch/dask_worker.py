"""The Dask worker beside a supervisor. It carries reports to Prefect, for whichever flow is alive."""

import asyncio
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rank_runtime.record.files import read_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.slurm.network import LOOPBACK, address_facing

DASK_SETTINGS = {
    # A requeued job's worker comes back after any length of time, any number of times.
    "distributed.deploy.lost-worker-timeout": "3650d",
    "distributed.scheduler.allowed-failures": 10**9,
    # These would be served over plain HTTP, TLS or not.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.diagnostics.nvml": False,
}
_CONNECT_TIMEOUT_S = 30
# Loading Dask and Prefect takes seconds from the ranks as they start, and a short job would be over before it paid.
HEAD_START_S = 15
_TRIED = "REPRISE_LAST_DASK_SCHEDULER"
_is_connected, _is_over = threading.Event(), threading.Event()


def worker_name(allocation: int) -> str:
    return f"allocation-{allocation}"


def _next_contact(run: RunFolder, tried: str) -> Any:
    """A job can start before its flow does, and can outlive it."""
    pause_s = 0.2
    while True:
        with suppress(FileNotFoundError):
            contact = read_json(run.dask_connection_file)
            # A flow that has ended has taken its keys along.
            if contact["scheduler"] != tried and all(map(os.path.exists, contact["tls"].values())):
                return contact
        time.sleep(pause_s := min(1.1 * pause_s, 10))


async def _serve(contact: Any, allocation: int) -> None:
    import dask
    from distributed import Security, Worker

    with dask.config.set(DASK_SETTINGS), tempfile.TemporaryDirectory(prefix="reprise-dask-") as scratch:
        worker = await Worker(
            contact["scheduler"],
            name=worker_name(allocation),
            host=address_facing([urlsplit(contact["scheduler"]).hostname or LOOPBACK]),
            protocol="tls",
            security=Security(require_encryption=True, **contact["tls"]),
            nthreads=1,
            memory_limit=0,
            local_directory=scratch,
            death_timeout=_CONNECT_TIMEOUT_S,
            dashboard_address=f"{LOOPBACK}:0",
            silence_logs=40,
        )
        worker.http_server.stop()
        _is_connected.set()
        while worker.status.name in ("init", "running", "paused"):
            await asyncio.sleep(0.1)
    _start_over(contact)  # An orderly close would wait for the long task.


def _start_over(contact: Any) -> None:
    if _is_over.is_set():
        os._exit(0)
    os.execve(sys.executable, sys.orig_argv, os.environ | {_TRIED: contact["scheduler"]})


def _leave_with_supervisor() -> None:
    """It says when its work is over. The job's GPUs then wait only for reports that are under way."""
    if not os.read(0, 16) or not _is_connected.is_set():
        os._exit(0)
    _is_over.set()


def main(run: RunFolder, allocation: int) -> None:
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    os.setpriority(os.PRIO_PROCESS, 0, max(5, os.getpriority(os.PRIO_PROCESS, 0)))
    threading.Thread(target=_leave_with_supervisor, daemon=True).start()
    time.sleep(0 if _TRIED in os.environ else HEAD_START_S)
    contact = _next_contact(run, os.environ.get(_TRIED, ""))
    try:
        asyncio.run(_serve(contact, allocation))
    except (OSError, RuntimeError) as error:
        print(f"The Dask worker cannot reach the flow, and training goes on: {error}", flush=True)
    _start_over(contact)


if __name__ == "__main__":
    main(RunFolder(Path(sys.argv[1])), int(sys.argv[2]))
