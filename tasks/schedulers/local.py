"""The schedulers whose jobs are processes on this machine."""

import os
import signal
import subprocess
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property

import psutil

from prefect_reprise.tasks.config.site import check_interactive_job, num_local_gpus
from prefect_reprise.tasks.schedulers import batch_script
from prefect_reprise.tasks.schedulers.bad_nodes import AvoidedNode
from prefect_reprise.tasks.schedulers.scheduler import Scheduler
from rank_runtime.config.schema import Job
from rank_runtime.outputs.variables import with_launch_variables
from rank_runtime.record.entries import Allocation
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.pid_files import is_alive, local_process, write_pid_file
from rank_runtime.slurm.commands import JobStatus
from rank_runtime.slurm.environment import allocation_variables, without_job_variables


class LocalScheduler(Scheduler):
    """Starts each supervisor, and so its ranks, beside the command."""

    def __init__(self, run: RunFolder) -> None:
        super().__init__(run)
        self._children: list[subprocess.Popen[bytes]] = []

    @cached_property
    def _num_gpus(self) -> int:
        return num_local_gpus()

    def capacity(self, job: Job) -> int:
        shape = job.scheduler
        if job.device_type == "cpu":
            return shape.max_jobs or max(
                1, len(os.sched_getaffinity(0)) // (shape.world_size * shape.num_seats)
            )
        return min(max(1, self._num_gpus // shape.world_size), shape.max_jobs or len(self.run.elements))

    def _environment(self) -> dict[str, str]:
        return without_job_variables(with_launch_variables(self.run))

    def submit(self, allocation: Allocation, job: Job, avoided: Sequence[AvoidedNode] = ()) -> str:
        self._children = [child for child in self._children if child.poll() is None]
        with self.run.log_of(allocation).open("ab") as log:
            child = subprocess.Popen(
                batch_script.python_command("rank_runtime.supervisor.main", self.run, allocation),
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

    def describe(self, allocations: Collection[Allocation]) -> dict[int, JobStatus]:
        alive = (each for each in allocations if is_alive(self.run.supervisor_pid_file(each.number)))
        return {each.number: JobStatus("local", "RUNNING") for each in alive}

    def cancel(self, jobs: dict[int, JobStatus]) -> None:
        for number in jobs:
            if process := local_process(self.run.supervisor_pid_file(number)):
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGTERM)


class BashScheduler(LocalScheduler):
    """Its supervisors start their ranks in the user's own `salloc`, through `srun`."""

    def capacity(self, job: Job) -> int:
        fitting = max(1, int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) // job.scheduler.num_nodes)
        return min(fitting, job.scheduler.max_jobs or fitting)

    def _environment(self) -> dict[str, str]:
        return super()._environment() | allocation_variables()

    def submit(self, allocation: Allocation, job: Job, avoided: Sequence[AvoidedNode] = ()) -> str:
        check_interactive_job(job.shape(allocation.stage))
        return super().submit(allocation, job)
