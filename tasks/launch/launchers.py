"""A launcher decides only where supervisors start."""

import os
import subprocess
from typing import Protocol

from prefect_reprise.tasks.config.site import Site, check_interactive_job, num_local_gpus
from prefect_reprise.tasks.launch import batch_script
from rank_runtime.config.schema import Job
from rank_runtime.record.entries import Allocation
from rank_runtime.record.files import write_atomically
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.pid_files import write_pid_file
from rank_runtime.slurm import commands
from rank_runtime.slurm.environment import allocation_variables, without_job_variables


class Launcher(Protocol):
    def capacity(self, job: Job) -> int:
        """How many allocations may work at once."""

    def start(self, allocation: Allocation, job: Job) -> str:
        """Returns the job's id. The supervisor must outlive this process."""


class LocalLauncher:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._children: list[subprocess.Popen[bytes]] = []
        self._num_gpus: int | None = None

    def capacity(self, job: Job) -> int:
        shape = job.scheduler
        if job.device_type == "cpu":
            return shape.max_parallel or max(1, len(os.sched_getaffinity(0)) // shape.world_size)
        self._num_gpus = self._num_gpus or num_local_gpus()
        return min(max(1, self._num_gpus // shape.world_size), shape.max_parallel or shape.num_array_jobs)

    def _environment(self) -> dict[str, str]:
        return without_job_variables()

    def start(self, allocation: Allocation, job: Job) -> str:
        self._children = [child for child in self._children if child.poll() is None]
        with self._run.log_of(allocation).open("ab") as log:
            child = subprocess.Popen(
                batch_script.supervisor_command(self._run, self._run.facts.launcher, allocation),
                cwd=self._run.root,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._children.append(child)
        write_pid_file(self._run.supervisor_pid_file(allocation.number), child.pid)
        return str(child.pid)


class BashLauncher(LocalLauncher):
    """Supervisors start here, and their ranks in the user's own job: side by side, where it has the nodes."""

    def capacity(self, job: Job) -> int:
        fitting = max(1, int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) // job.scheduler.num_nodes)
        return min(fitting, job.scheduler.max_parallel or fitting)

    def _environment(self) -> dict[str, str]:
        return without_job_variables() | allocation_variables()

    def start(self, allocation: Allocation, job: Job) -> str:
        check_interactive_job(job.shape(for_reducer=allocation.for_reducer))
        return super().start(allocation, job)


class SlurmLauncher:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._site = Site()

    def capacity(self, job: Job) -> int:
        return job.scheduler.max_parallel or job.scheduler.num_array_jobs

    def script(self, allocation: Allocation, job: Job) -> str:
        partition = self._site.partition(job.shape(for_reducer=allocation.for_reducer).slurm)
        return batch_script.render(self._run, job, allocation, partition)

    def submit(self, allocation: Allocation, script: str) -> str:
        path = self._run.batch_script(allocation.number)
        write_atomically(path, script)
        return commands.submit(path, batch_script.submit_environment(script))

    def start(self, allocation: Allocation, job: Job) -> str:
        return self.submit(allocation, self.script(allocation, job))


def plain_launcher(run: RunFolder) -> Launcher:
    if run.facts.has_jobs:
        return SlurmLauncher(run)
    return BashLauncher(run) if run.facts.launcher == "bash" else LocalLauncher(run)
