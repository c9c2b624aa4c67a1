"""`python -m prefect_reprise.tasks.schedulers.dask_worker RUN_FOLDER ALLOCATION`: the Dask worker of a job.

It serves whichever flow is alive, one after another, and ends when its job closes its standard input.
"""

import asyncio
import atexit
import importlib
import logging
import math
import os
import signal
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from prefect_reprise.tasks.schedulers.batch_script import python_command
from rank_runtime.backoff import Backoff
from rank_runtime.config.elements import Stage
from rank_runtime.config.schema import job_of
from rank_runtime.record.entries import Allocation
from rank_runtime.record.files import read_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import PartialLedger
from rank_runtime.record.logs import tail
from rank_runtime.signals import STOP_SIGNALS
from rank_runtime.slurm.cluster import LOOPBACK, address_facing

DASK_SETTINGS = {
    # These would be served over plain HTTP, TLS or not.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.diagnostics.nvml": False,
    # By default an idle scheduler wakes 80 times a second, which takes 2% of a login node's core.
    "distributed.admin.tick.interval": "1m",
    "distributed.admin.tick.cycle": "2m",
    "distributed.admin.system-monitor.interval": "1m",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.client.heartbeat": "1m",
    "distributed.client.scheduler-info-interval": "1m",
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.work-stealing": False,
}


WORKER_PLACE = "REPRISE_WORKER_PLACE"
"""The variable that tells a task on a worker where it is."""
EXIT_TIMEOUT_S = 10
LASTING_S = 4
"""Importing Dask and Prefect takes seconds from the ranks' cores. A job of attempts shorter than this is spared it."""
_SLOW_START_S = 20
_CONNECT_TIMEOUT_S = 20
_MAX_PAUSE_S = 30
_LAST_SCHEDULER = "REPRISE_LAST_SCHEDULER"
_has_joined = threading.Event()


@dataclass(frozen=True)
class Invitation:
    """What a flow leaves in the run folder for the workers. Without a `prefect_url`, nodes have no way to Prefect."""

    scheduler: str
    tls: dict[str, str]
    prefect_url: str | None = None
    certificate: str | None = None


def worker_name(allocation: int, restart: int) -> str:
    """A requeued job's worker has a new name, or Dask would run the old one's task on it again."""
    return f"allocation-{allocation}.{restart}"


@contextmanager
def worker_beside(run: RunFolder, allocation: Allocation) -> Iterator[subprocess.Popen[bytes]]:
    """Run the job's worker during the block. It then gets some seconds to finish its task, and never outlives it."""
    worker = subprocess.Popen(python_command(__name__, run, allocation), stdin=subprocess.PIPE)
    try:
        yield worker
    finally:
        with suppress(subprocess.TimeoutExpired):
            worker.communicate(timeout=EXIT_TIMEOUT_S)
        worker.kill()


def _wait_for_a_lasting_attempt(run: RunFolder, allocation: int) -> None:
    claim, ready_at = "", math.inf
    while time.monotonic() < ready_at:
        time.sleep(0.5)
        if claim != (claim := tail(run.claims_file(allocation), 1)):
            ready_at = time.monotonic() + _SLOW_START_S
        with suppress(ValueError):  # There is no claim yet, or only half a line.
            element, attempt = map(int, claim.split())
            if run.attempt(element, attempt).heartbeat(0).exists():
                ready_at = min(ready_at, time.monotonic() + LASTING_S)


def _wait_for_invitation(run: RunFolder, timeout_s: float) -> Invitation:
    backoff, deadline = Backoff(0.2, _MAX_PAUSE_S, share=0.1), time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError):
            invitation = Invitation(**read_json(run.dask_connection_file))
            is_new = invitation.scheduler != os.environ.get(_LAST_SCHEDULER)
            if is_new and all(
                map(os.path.exists, invitation.tls.values())
            ):  # A flow deletes its keys as it ends.
                return invitation
        backoff.sleep()
    sys.exit("No flow has invited the Dask worker.")


def _check_prefect(url: str, certificate: str | None) -> None:
    """Any answer will do. A task would otherwise run here, and never show."""
    import httpx

    if certificate:  # It is Reprise's own listener, to which no proxy leads.
        for name in ("no_proxy", "NO_PROXY"):
            os.environ[name] = ",".join(filter(None, [os.environ.get(name), urlsplit(url).hostname]))
    try:
        trusted = ssl.create_default_context(cafile=certificate) if certificate else True
        httpx.get(f"{url}/health", verify=trusted, timeout=_CONNECT_TIMEOUT_S)
    except httpx.HTTPError as error:
        raise OSError(f"{url}: {error}") from None


async def _serve(invitation: Invitation, name: str, num_seats: int, job_is_over: threading.Event) -> None:
    import dask
    from distributed import Security, Worker

    # The flow sends a task as soon as it sees the worker, which should not then take seconds to begin.
    for module in ("prefect_dask", "prefect_reprise.flows.train"):
        importlib.import_module(module)
    with dask.config.set(DASK_SETTINGS), tempfile.TemporaryDirectory(prefix="reprise-dask-") as scratch:
        worker = await Worker(
            invitation.scheduler,
            name=name,
            host=address_facing([urlsplit(invitation.scheduler).hostname or LOOPBACK]),
            protocol="tls",
            security=Security(require_encryption=True, **invitation.tls),
            nthreads=2 * num_seats,  # One attempt's task may still be ending as the next begins.
            memory_limit=0,
            local_directory=scratch,
            death_timeout=_CONNECT_TIMEOUT_S,
            dashboard_address=f"{LOOPBACK}:0",
            silence_logs=logging.CRITICAL,
        )
        worker.http_server.stop()
        _has_joined.set()
        # A task stays on the worker until the flow has taken its state.
        while worker.status.name == "running" and (worker.state.tasks or not job_is_over.is_set()):
            await asyncio.sleep(0.2)


def _deliver_reports() -> None:
    """Wait until Prefect has sent its logs and events, which it does as a process exits."""
    atexit._run_exitfuncs()


def main(run: RunFolder, number: int) -> None:
    for each in STOP_SIGNALS:  # It has the attempt's end to report.
        signal.signal(each, signal.SIG_IGN)
    # Prefect would copy the ranks' output into the job's log.
    os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
    os.environ[WORKER_PLACE] = f"Slurm job {os.environ['SLURM_JOB_ID']}, on {os.environ['SLURMD_NODENAME']}"
    job_is_over = threading.Event()

    def end_with_job() -> None:
        os.read(0, 1)
        job_is_over.set()
        time.sleep(EXIT_TIMEOUT_S if _has_joined.is_set() else 0)
        os._exit(0)

    threading.Thread(target=end_with_job, daemon=True).start()
    is_finishing = PartialLedger(run, number, number).allocation(number).stage is Stage.FINISH
    if not is_finishing:
        _wait_for_a_lasting_attempt(run, number)
    invitation = _wait_for_invitation(run, _CONNECT_TIMEOUT_S if is_finishing else math.inf)
    try:
        if invitation.prefect_url:
            _check_prefect(invitation.prefect_url, invitation.certificate)
            name = worker_name(number, int(os.environ.get("SLURM_RESTART_COUNT", 0)))
            num_seats = job_of(run.config).scheduler.num_seats
            asyncio.new_event_loop().run_until_complete(_serve(invitation, name, num_seats, job_is_over))
    except (OSError, RuntimeError) as error:
        print(f"The Dask worker cannot reach the flow, and the job goes on without it: {error}", flush=True)
    if job_is_over.is_set():
        _deliver_reports()
    if job_is_over.is_set() or is_finishing:
        os._exit(0)
    # A new process serves the next flow, since a thread that runs a task of the last one cannot be stopped.
    os.execve(sys.executable, sys.orig_argv, os.environ | {_LAST_SCHEDULER: invitation.scheduler})


if __name__ == "__main__":
    main(RunFolder(Path(sys.argv[1])), int(sys.argv[2]))
