"""The scheduler whose jobs are those of a dask-jobqueue `SLURMCluster` in the flow's process.

Each job runs a supervisor and, beside it, a Dask worker. The supervisor trains, and needs neither Dask nor the flow.
The worker runs the flow's Prefect tasks (`flows.nodes`).
"""

import asyncio
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import dask
from dask_jobqueue import SLURMCluster
from dask_jobqueue.slurm import SLURMJob
from distributed import Security
from distributed.deploy.spec import ProcessInterface

from prefect_reprise.tasks.schedulers.bad_nodes import AvoidedNode
from prefect_reprise.tasks.schedulers.dask_worker import DASK_SETTINGS, Invitation
from prefect_reprise.tasks.schedulers.slurm import SlurmScheduler
from rank_runtime.config.schema import Job
from rank_runtime.record.entries import Allocation
from rank_runtime.record.files import write_atomically, write_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.slurm.cluster import LOOPBACK, address_facing_nodes

_SUBMIT_TIMEOUT_S = 300  # `sbatch` itself is given up on much sooner.


class AllocationJob(SLURMJob):  # type: ignore[misc]
    """A job of the cluster. Unlike the stock class, it has our batch script and outlives the flow."""

    def __init__(
        self, *args: Any, submit: Callable[[], str] = str, submitted: Future[str] | None = None, **kwargs: Any
    ) -> None:
        """`submitted` gets the job's id, or Slurm's refusal. The cluster also builds a dummy, with no options."""
        super().__init__(*args, **kwargs)
        self._submit, self._submitted = submit, submitted or Future()

    async def start(self) -> None:
        try:
            self.job_id = await asyncio.to_thread(self._submit)
            self._submitted.set_result(self.job_id)
        except Exception as error:
            self._submitted.set_exception(error)
        await ProcessInterface.start(self)

    async def close(self) -> None:
        await ProcessInterface.close(self)  # The stock class would cancel the job.


class DaskScheduler(SlurmScheduler):
    """Scales the cluster by one job for each allocation."""

    def __init__(self, run: RunFolder, cluster: SLURMCluster, address: str, tls: dict[str, str]) -> None:
        super().__init__(run)
        self.cluster, self.address, self._tls = cluster, address, tls
        self.keys = Path(tls["tls_ca_file"]).parent
        """A private folder that lasts as long as the cluster."""

    def submit(self, allocation: Allocation, job: Job, avoided: Sequence[AvoidedNode] = ()) -> str:
        cluster, submitted = self.cluster, Future[str]()
        options = {"submit": partial(super().submit, allocation, job, avoided), "submitted": submitted}
        # `scale` builds an AllocationJob from `new_spec`, and starts it in the cluster's own thread.
        cluster.new_spec = cluster.new_spec | {"options": cluster.new_spec["options"] | options}
        cluster.scale(jobs=len(cluster.worker_spec) + 1)
        return submitted.result(_SUBMIT_TIMEOUT_S)

    def invite_workers(self, prefect_url: str | None, certificate: str | None) -> None:
        """The addresses are not in the batch script, so that a requeued job finds the flow that is alive then."""
        invitation = Invitation(self.cluster.scheduler_address, self._tls, prefect_url, certificate)
        write_json(self.run.dask_connection_file, vars(invitation), mode=0o600)

    def has_worker(self, name: str) -> bool:
        return name in self.cluster.scheduler.aliases


_open: dict[Path, DaskScheduler] = {}


@contextmanager
def open_cluster(run: RunFolder) -> Iterator[DaskScheduler]:
    """Start the run's `SLURMCluster`, unless this process has it open. It takes only TLS connections with its key."""
    if run.root in _open:
        yield _open[run.root]
        return
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(DASK_SETTINGS))
        keys = stack.enter_context(tempfile.TemporaryDirectory(prefix="keys-", dir=run.private))
        address, tls = address_facing_nodes(), _write_keys(Path(keys))
        cluster = stack.enter_context(
            SLURMCluster(
                job_cls=AllocationJob,
                # These describe the worker beside the supervisor. The batch script asks for the real shape.
                cores=1,
                memory="1GB",
                processes=1,
                security=Security(require_encryption=True, **tls),
                scheduler_options={
                    "host": address,
                    "dashboard": False,
                    "dashboard_address": f"{LOOPBACK}:0",
                },
            )
        )
        cluster.loop.add_callback(cluster.scheduler.http_server.stop)
        for name in (
            "idle-timeout",
            "no-workers-timeout",
        ):  # Neither is set, and no setting slows their checks.
            if check := cluster.scheduler.periodic_callbacks.get(name):
                cluster.loop.add_callback(check.stop)
        _open[run.root] = DaskScheduler(run, cluster, address, tls)
        stack.callback(_open.pop, run.root)
        yield _open[run.root]


def _write_keys(folder: Path) -> dict[str, Any]:
    """Make one key for all roles, and return the arguments with which `Security` finds it."""
    made = Security.temporary().get_tls_config_for_role("worker")
    for kind in ("cert", "key"):
        write_atomically(folder / kind, made[kind], mode=0o600)
    roles = ("client", "scheduler", "worker")
    files = {f"tls_{role}_{kind}": str(folder / kind) for role in roles for kind in ("cert", "key")}
    return {"tls_ca_file": str(folder / "cert"), **files}
