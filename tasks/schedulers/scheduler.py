"""`Scheduler`: the one door to whatever runs a run's jobs."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from prefect_reprise.tasks.config.slurm_site import SlurmSite
from prefect_reprise.tasks.schedulers.bad_nodes import AvoidedNode
from rank_runtime.config.schema import Job
from rank_runtime.record.entries import Allocation
from rank_runtime.record.folder import RunFolder
from rank_runtime.slurm.commands import JobStatus


class Scheduler(ABC):
    """Submits, describes and cancels the jobs of one run. It decides only where supervisors start, and how many fit."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.site = SlurmSite()

    @abstractmethod
    def capacity(self, job: Job) -> int:
        """How many jobs may work at once."""

    @abstractmethod
    def submit(self, allocation: Allocation, job: Job, avoided: Sequence[AvoidedNode] = ()) -> str:
        """Start the allocation's job, which must outlive this process, and return its id."""

    @abstractmethod
    def describe(self, allocations: Collection[Allocation]) -> dict[int, JobStatus]:
        """Return the status of each allocation that is still known, by its number.

        A SlurmError means that Slurm does not answer, which says nothing about any job.
        """

    @abstractmethod
    def cancel(self, jobs: dict[int, JobStatus]) -> None:
        """Ask the jobs to end. Their ranks get SIGTERM, and save."""
