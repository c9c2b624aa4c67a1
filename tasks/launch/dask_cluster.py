"""The `dask` launcher: the array's jobs are those of a dask-jobqueue `SLURMCluster` in the flow's process.

Each job runs a supervisor and, beside it, a Dask worker. The supervisor trains, and needs neither Dask nor the
flow. The worker answers the flow's questions about the running attempt, from the node on which it runs.
"""

import asyncio
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import dask
from dask_jobqueue import SLURMCluster
from dask_jobqueue.slurm import SLURMJob
from distributed import Client, Security
from distributed.deploy.spec import ProcessInterface

from prefect_reprise.tasks.launch.dask_worker import DASK_SETTINGS, worker_name
from prefect_reprise.tasks.launch.launchers import SlurmLauncher, address_facing_nodes
from prefect_reprise.tasks.launch.progress import Progress, read_progress
from rank_runtime.config.schema import Job
from rank_runtime.record.entries import Allocation, Claim
from rank_runtime.record.files import write_atomically, write_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import add_note
from rank_runtime.record.logs import LogFollower
from rank_runtime.slurm.network import LOOPBACK

_WORKER_START_TIMEOUT_S = 45
_ANSWER_TIMEOUT_S = 5
_SUBMIT_TIMEOUT_S = 300  # `sbatch` itself is given up on much sooner.


class AllocationJob(SLURMJob):  # type: ignore[misc]
    """A job of the cluster. Unlike the stock class, it asks for an element's whole shape and outlives the flow."""

    def __init__(
        self,
        *args: Any,
        script: str = "",
        submit: Callable[[str], str] | None = None,
        submitted: Future[str] | None = None,
        **kwargs: Any,
    ) -> None:
        """`submitted` gets the job's id, or Slurm's refusal. The cluster also builds a dummy, with no options."""
        super().__init__(*args, **kwargs)
        self._script, self._submit, self._submitted = script, submit, submitted or Future()

    def job_script(self) -> str:
        return self._script

    async def start(self) -> None:
        assert self._submit is not None
        try:
            self.job_id = await asyncio.to_thread(self._submit, self.job_script())
            self._submitted.set_result(self.job_id)
        except Exception as error:
            self._submitted.set_exception(error)
        await ProcessInterface.start(self)

    async def close(self) -> None:
        await ProcessInterface.close(self)  # The stock class would cancel the job.


class DaskLauncher(SlurmLauncher):
    """Scales the cluster by one job for each allocation, and reads progress through that job's worker."""

    def __init__(self, run: RunFolder, cluster: SLURMCluster, client: Client) -> None:
        super().__init__(run)
        self._cluster, self._client = cluster, client
        self._first_asked_at: dict[tuple[int, ...], float] = {}
        self._has_seen_a_worker = False

    def start(self, allocation: Allocation, job: Job) -> str:
        cluster, submitted = self._cluster, Future[str]()
        options = {
            "script": self.script(allocation, job),
            "submit": partial(self.submit, allocation),
            "submitted": submitted,
        }
        # `scale` builds an AllocationJob from `new_spec`, and starts it in the cluster's own thread.
        cluster.new_spec = cluster.new_spec | {"options": cluster.new_spec["options"] | options}
        cluster.scale(jobs=len(cluster.worker_spec) + 1)
        return submitted.result(_SUBMIT_TIMEOUT_S)

    def read_progress(self, claim: Claim, log: LogFollower) -> Progress:
        """Falls back on the shared file system while the job's worker is not connected."""
        name = worker_name(claim.allocation)
        if name not in self._cluster.scheduler.aliases:
            self._warn_if_unreachable(claim)
            return super().read_progress(claim, log)
        self._has_seen_a_worker = True
        folder = self.run.attempt(*claim.key)
        deadline = time.monotonic() + _ANSWER_TIMEOUT_S
        with suppress(Exception):  # The worker ends with its job, which may be at any moment.
            future = self._client.submit(
                read_progress, folder, log, on_its_node=True, workers=[name], pure=False
            )
            while name in self._cluster.scheduler.aliases and time.monotonic() < deadline:
                with suppress(TimeoutError):
                    progress: Progress = future.result(timeout=0.5)
                    return progress
        return super().read_progress(claim, log)

    def _warn_if_unreachable(self, claim: Claim) -> None:
        if self._has_seen_a_worker or not self.run.attempt(*claim.key).heartbeat(0).exists():
            return  # A worker connects only after an attempt's ranks are up.
        since = self._first_asked_at.setdefault(claim.key, time.monotonic())
        if time.monotonic() - since > _WORKER_START_TIMEOUT_S:
            self._has_seen_a_worker = True  # One warning is enough.
            text = (
                f"Compute nodes cannot reach the Dask scheduler at {self._cluster.scheduler_address}. "
                "Training goes on, and the flow reads their output from the run folder."
            )
            add_note(self.run, "route", text)


@contextmanager
def dask_launcher(run: RunFolder) -> Iterator[DaskLauncher]:
    """Start a `SLURMCluster` with no jobs yet. Its scheduler takes only TLS connections with this flow's key."""
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(DASK_SETTINGS))
        keys = stack.enter_context(tempfile.TemporaryDirectory(prefix="keys-", dir=run.private))
        tls = _write_keys(Path(keys))
        cluster = stack.enter_context(
            SLURMCluster(
                job_cls=AllocationJob,
                # These describe the worker beside the supervisor. The batch script asks for the real shape.
                cores=1,
                memory="1GB",
                processes=1,
                security=Security(require_encryption=True, **tls),
                scheduler_options={
                    "host": address_facing_nodes(),
                    "dashboard": False,
                    "dashboard_address": f"{LOOPBACK}:0",
                },
            )
        )
        cluster.loop.add_callback(cluster.scheduler.http_server.stop)
        client = stack.enter_context(Client(cluster, set_as_default=False))
        # The address is not in the batch script, so that a requeued job finds the flow that is alive then.
        write_json(run.dask_connection_file, {"scheduler": cluster.scheduler_address, "tls": tls}, mode=0o600)
        yield DaskLauncher(run, cluster, client)


def _write_keys(folder: Path) -> dict[str, Any]:
    """Make one key for all roles, and return the arguments with which `Security` finds it."""
    made = Security.temporary().get_tls_config_for_role("worker")
    for kind in ("cert", "key"):
        write_atomically(folder / kind, made[kind], mode=0o600)
    roles = ("client", "scheduler", "worker")
    files = {f"tls_{role}_{kind}": str(folder / kind) for role in roles for kind in ("cert", "key")}
    return {"tls_ca_file": str(folder / "cert"), **files}
