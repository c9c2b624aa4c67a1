"""The Dask worker beside a supervisor. It carries reports to Prefect, and leaves as soon as it cannot."""

import asyncio
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path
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
_CONNECT_PATIENCE_S = 30


def worker_name(allocation: int) -> str:
    return f"allocation-{allocation}"


async def _serve(run: RunFolder, allocation: int) -> None:
    contact = read_json(run.dask_contact)
    if not all(map(os.path.exists, contact["tls"].values())):
        return  # The flow has taken its keys along.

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
            death_timeout=_CONNECT_PATIENCE_S,
            dashboard_address=f"{LOOPBACK}:0",
            silence_logs=40,
        )
        worker.http_server.stop()
        while worker.status.name in ("init", "running", "paused"):
            await asyncio.sleep(0.1)
    os._exit(0)  # An orderly close would wait for the long task.


def _leave_with_supervisor() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    os.nice(5)
    threading.Thread(target=_leave_with_supervisor, daemon=True).start()
    try:
        asyncio.run(_serve(RunFolder(Path(sys.argv[1])), int(sys.argv[2])))
    except (OSError, RuntimeError) as error:
        print(f"The Dask worker cannot reach the flow, and training goes on: {error}", flush=True)
    os._exit(0)
