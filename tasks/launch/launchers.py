"""Launchers, which decide only where supervisors start. The `dask` launcher is in `dask_cluster`."""

import os
import subprocess
from abc import ABC, abstractmethod
from functools import partial

from prefect_reprise.tasks import bad_nodes
from prefect_reprise.tasks.bad_nodes import AvoidedNode
from prefect_reprise.tasks.config.devices import num_local_gpus
from prefect_reprise.tasks.config.site import check_interactive_job
from prefect_reprise.tasks.config.slurm_site import SlurmSite
from prefect_reprise.tasks.launch import batch_script
from prefect_reprise.tasks.launch.progress import Progress, read_progress
from rank_runtime.config.schema import Job
from rank_runtime.record.entries import Allocation, Claim
from rank_runtime.record.files import write_atomically
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import add_note
from rank_runtime.record.logs import LogFollower
from rank_runtime.record.pid_files import write_pid_file
from rank_runtime.record.variables import with_launch_variables
from rank_runtime.slurm import cluster, commands
from rank_runtime.slurm.environment import allocation_variables, without_job_variables
from rank_runtime.slurm.network import address_facing
from rank_runtime.slurm.reasons import refusal_passes


class Launcher(ABC):
    """Starts allocations for a run's array, or for its reducer. A `JobScaler` decides how many, and when."""

    def __init__(self, run: RunFolder, *, for_reducer: bool = False) -> None:
        self.run, self.for_reducer = run, for_reducer
        self.site = SlurmSite()
        self.avoided: list[AvoidedNode] = []
        """The nodes that the next job should leave out, the most important first. The scaler keeps it up to date."""

    @abstractmethod
    def capacity(self, job: Job) -> int:
        """How many allocations may work at once."""

    @abstractmethod
    def start(self, allocation: Allocation, job: Job) -> str:
        """Start the allocation's supervisor, which must outlive this process, and return the job's id."""

    def read_progress(self, claim: Claim, log: LogFollower) -> Progress:
        """How far a running attempt has come. Any thread may call this."""
        return read_progress(self.run.attempt(*claim.key), log, on_its_node=False)


class LocalLauncher(Launcher):
    """Starts each supervisor as a process on this machine."""

    def __init__(self, run: RunFolder, *, for_reducer: bool = False) -> None:
        super().__init__(run, for_reducer=for_reducer)
        self._children: list[subprocess.Popen[bytes]] = []
        self._num_gpus: int | None = None

    def capacity(self, job: Job) -> int:
        shape = job.scheduler
        if job.device_type == "cpu":
            return shape.max_parallel or max(1, len(os.sched_getaffinity(0)) // shape.world_size)
        self._num_gpus = self._num_gpus or num_local_gpus()
        return min(max(1, self._num_gpus // shape.world_size), shape.max_parallel or shape.num_array_jobs)

    def _environment(self) -> dict[str, str]:
        return without_job_variables(with_launch_variables(self.run))

    def start(self, allocation: Allocation, job: Job) -> str:
        self._children = [child for child in self._children if child.poll() is None]
        with self.run.log_of(allocation).open("ab") as log:
            child = subprocess.Popen(
                batch_script.supervisor_command(self.run, self.run.facts.launcher, allocation),
                cwd=self.run.root,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._children.append(child)
        write_pid_file(self.run.supervisor_pid_file(allocation.number), child.pid)
        return str(child.pid)


class BashLauncher(LocalLauncher):
    """Starts supervisors on this machine. They start their ranks in the user's own `salloc`, through `srun`."""

    def capacity(self, job: Job) -> int:
        fitting = max(1, int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) // job.scheduler.num_nodes)
        return min(fitting, job.scheduler.max_parallel or fitting)

    def _environment(self) -> dict[str, str]:
        return super()._environment() | allocation_variables()

    def start(self, allocation: Allocation, job: Job) -> str:
        check_interactive_job(job.shape(for_reducer=allocation.for_reducer))
        return super().start(allocation, job)


class SlurmLauncher(Launcher):
    """Submits each allocation's batch script with `sbatch`."""

    def capacity(self, job: Job) -> int:
        return job.scheduler.max_parallel or job.scheduler.num_array_jobs

    def script(self, allocation: Allocation, job: Job) -> str:
        """The batch script, with as many of the bad nodes excluded as leave enough others for the job."""
        partition = self.site.usable_partition(job.shape(for_reducer=allocation.for_reducer).slurm)
        render = partial(batch_script.render, self.run, job, allocation, partition)
        excluded: list[str] = []
        everything = [node.name for node in self.avoided]
        all_fit = everything and _would_be_accepted(render(everything))
        for node in self.avoided:
            if all_fit or _would_be_accepted(render([*excluded, node.name])):
                excluded.append(node.name)
                if node.run_id != self.run.facts.run_id:
                    add_note(self.run, f"avoid-{node.name}", _describe_avoided(node), is_warning=False)
            else:
                add_note(
                    self.run,
                    f"need-{node.name}",
                    f"Slurm refuses the job without the bad node {node.name}, so it may run there.",
                )
        return render(excluded)

    def submit(self, allocation: Allocation, script: str) -> str:
        path = self.run.batch_script(allocation.number)
        write_atomically(path, script)
        return commands.submit(path, batch_script.submit_environment(script, with_launch_variables(self.run)))

    def start(self, allocation: Allocation, job: Job) -> str:
        return self.submit(allocation, self.script(allocation, job))


def _would_be_accepted(script: str) -> bool:
    try:
        commands.submit_test_only(script, batch_script.submit_environment(script))
    except commands.SlurmError as error:
        return isinstance(error, commands.SlurmNoAnswer) or refusal_passes(str(error))
    return True


def _describe_avoided(node: AvoidedNode) -> str:
    return (
        f"This run leaves out node {node.name}, which was bad in run {node.run_id}: {node.reason}. "
        f"To use it before {bad_nodes.HOURS_REMEMBERED} hours have passed, delete its file in {bad_nodes.folder()}."
    )


def address_facing_nodes() -> str:
    """This host's address, as the compute nodes can reach it."""
    return address_facing(cluster.peer_addresses())
