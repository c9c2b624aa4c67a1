"""The Dask worker that a supervisor starts beside itself. It serves whichever flow is alive, one after another."""

import asyncio
import os
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rank_runtime.backoff import Backoff
from rank_runtime.record.files import read_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.logs import tail
from rank_runtime.slurm.network import LOOPBACK, address_facing

DASK_SETTINGS = {
    # These would be served over plain HTTP, TLS or not.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.diagnostics.nvml": False,
}
_CONNECT_TIMEOUT_S = 30
_MAX_PAUSE_S = 60
_NICENESS = 10


def worker_name(allocation: int) -> str:
    """The name under which the allocation's worker joins the scheduler."""
    return f"allocation-{allocation}"


def _wait_for_a_lasting_attempt(run: RunFolder, allocation: int) -> None:
    """Returns once an attempt's ranks have been up for a whole poll.

    Importing Dask takes a second from the ranks' cores. It would slow their import of torch, and in a job of very
    short attempts nobody would ever ask the worker anything.
    """
    last_seen, backoff = None, Backoff(1, _MAX_PAUSE_S)
    while True:
        with suppress(ValueError):  # There is no claim yet, or only half a line.
            element, number = map(int, tail(run.claims_file(allocation), 1).split())
            attempt = run.attempt(element, number)
            if attempt == last_seen:
                return
            last_seen = attempt if attempt.heartbeat(0).exists() else None
        backoff.sleep()


def _wait_for_scheduler(run: RunFolder, last_address: str) -> Any:
    """Returns the address and the keys of a scheduler other than the last. A job can outlive many flows."""
    backoff = Backoff(0.2, _MAX_PAUSE_S, share=0.1)
    while True:
        with suppress(FileNotFoundError):
            connection = read_json(run.dask_connection_file)
            # A flow deletes its keys when it ends.
            if connection["scheduler"] != last_address and all(
                map(os.path.exists, connection["tls"].values())
            ):
                return connection
        backoff.sleep()


async def _serve(connection: Any, allocation: int) -> None:
    import dask
    from distributed import Security, Worker

    with dask.config.set(DASK_SETTINGS), tempfile.TemporaryDirectory(prefix="reprise-dask-") as scratch:
        async with Worker(
            connection["scheduler"],
            name=worker_name(allocation),
            host=address_facing([urlsplit(connection["scheduler"]).hostname or LOOPBACK]),
            protocol="tls",
            security=Security(require_encryption=True, **connection["tls"]),
            nthreads=1,
            memory_limit=0,
            local_directory=scratch,
            death_timeout=_CONNECT_TIMEOUT_S,
            dashboard_address=f"{LOOPBACK}:0",
            silence_logs=50,
        ) as worker:
            worker.http_server.stop()
            await worker.finished()


def _exit_with_supervisor() -> None:
    os.read(0, 1)  # The supervisor holds the other end of this pipe.
    os._exit(0)


def main(run: RunFolder, allocation: int) -> None:
    """Serve until the supervisor ends."""
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    os.nice(_NICENESS)  # It shares its cores with the ranks.
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    _wait_for_a_lasting_attempt(run, allocation)
    address = ""
    while True:
        connection = _wait_for_scheduler(run, address)
        address = connection["scheduler"]
        try:
            asyncio.run(_serve(connection, allocation))
        except (OSError, RuntimeError) as error:
            print(f"The Dask worker cannot reach the flow, and training goes on: {error}", flush=True)


if __name__ == "__main__":
    main(RunFolder(Path(sys.argv[1])), int(sys.argv[2]))
