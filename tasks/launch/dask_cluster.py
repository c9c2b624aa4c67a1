"""The `dask` launcher: allocations as the jobs of a dask-jobqueue `SLURMCluster`."""

import asyncio
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
from dask_jobqueue import SLURMCluster
from dask_jobqueue.slurm import SLURMJob
from distributed import Security
from distributed.deploy.spec import ProcessInterface
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
from prefect_dask.client import PrefectDaskClient

from prefect_reprise.flows.elements import allocation_on_worker
from prefect_reprise.tasks.launch.dask_worker import DASK_SETTINGS, worker_name
from prefect_reprise.tasks.launch.launchers import SlurmLauncher
from prefect_reprise.tasks.launch.relay import address_facing_nodes, url_for_nodes
from rank_runtime.config.schema import Job
from rank_runtime.record.entries import Allocation
from rank_runtime.record.files import write_atomically, write_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.slurm.commands import SlurmError
from rank_runtime.slurm.network import LOOPBACK


class AllocationJob(SLURMJob):  # type: ignore[misc]
    """Asks for an element's whole shape, and leaves its job running when the cluster closes."""

    def __init__(
        self, *args: Any, script: str = "", submit: Callable[[str], str] = str, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._script, self._submit = script, submit
        self.error: SlurmError | None = None

    def job_script(self) -> str:
        return self._script

    async def start(self) -> None:
        try:
            self.job_id = await asyncio.to_thread(self._submit, self.job_script())
        except SlurmError as error:
            self.error = error
        await ProcessInterface.start(self)

    async def close(self) -> None:
        await ProcessInterface.close(self)


class DaskLauncher(SlurmLauncher):
    def __init__(
        self, run: RunFolder, cluster: SLURMCluster, client: PrefectDaskClient, api_url: str
    ) -> None:
        super().__init__(run)
        self._cluster, self._client, self.api_url = cluster, client, api_url

    @property
    def address(self) -> str:
        return str(self._cluster.scheduler_address)

    def start(self, allocation: Allocation, job: Job) -> str:
        cluster, name = self._cluster, worker_name(allocation.number)
        own = {
            "script": self.script(allocation, job),
            "submit": lambda script: self.submit(allocation, script),
        }
        cluster.worker_spec[name] = {"cls": AllocationJob, "options": cluster.new_spec["options"] | own}
        cluster.sync(_brought_to_its_spec, cluster)
        if error := cluster.workers[name].error:
            raise error
        return str(cluster.workers[name].job_id)

    def follow(self, allocation: int) -> Any:
        """The future of the one long task that runs on the allocation's worker."""
        with temporary_settings({PREFECT_API_URL: self.api_url}):
            return self._client.submit(
                allocation_on_worker.with_options(task_run_name=f"allocation {allocation}"),
                key=f"allocation-{allocation}",
                workers=[worker_name(allocation)],
                parameters={"run": self._run, "allocation": allocation},
                return_type="state",
            )

    def connected(self) -> dict[str, str]:
        """The address of each worker, by name."""
        return {worker.name: worker.address for worker in list(self._cluster.scheduler.workers.values())}

    def dismiss(self, address: str) -> None:
        self._cluster.loop.add_callback(self._cluster.scheduler.close_worker, address)


async def _brought_to_its_spec(cluster: SLURMCluster) -> None:
    await cluster


@contextmanager
def dask_launcher(run: RunFolder) -> Iterator[DaskLauncher]:
    host = address_facing_nodes()
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(DASK_SETTINGS))
        tls = _write_keys(
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="keys-", dir=run.private)))
        )
        cluster = stack.enter_context(
            SLURMCluster(
                job_cls=AllocationJob,
                # These describe the worker beside the supervisor. The batch script asks for the real shape.
                cores=1,
                memory="1GB",
                processes=1,
                security=Security(require_encryption=True, **tls),
                scheduler_options={"host": host, "dashboard": False, "dashboard_address": f"{LOOPBACK}:0"},
            )
        )
        cluster.loop.add_callback(cluster.scheduler.http_server.stop)
        client = stack.enter_context(PrefectDaskClient(cluster, set_as_default=False))
        api_url = stack.enter_context(url_for_nodes(get_current_settings().api, host))
        # Not in the batch script, so that a job which is requeued finds the flow that is alive then.
        write_json(run.dask_connection_file, {"scheduler": cluster.scheduler_address, "tls": tls}, mode=0o600)
        yield DaskLauncher(run, cluster, client, api_url)


def _write_keys(folder: Path) -> dict[str, Any]:
    """Returns Security's arguments. One key, made for this flow, serves every role."""
    made = Security.temporary().get_tls_config_for_role("worker")
    for kind in ("cert", "key"):
        write_atomically(folder / kind, made[kind], mode=0o600)
    roles = ("client", "scheduler", "worker")
    files = {f"tls_{role}_{kind}": str(folder / kind) for role in roles for kind in ("cert", "key")}
    return {"tls_ca_file": str(folder / "cert"), **files}
