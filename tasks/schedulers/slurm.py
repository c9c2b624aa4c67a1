"""The scheduler that submits batch scripts, and the choice of a run's scheduler."""

import math
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

from prefect_reprise.tasks.schedulers import bad_nodes, batch_script
from prefect_reprise.tasks.schedulers.bad_nodes import AvoidedNode
from prefect_reprise.tasks.schedulers.local import BashScheduler, LocalScheduler
from prefect_reprise.tasks.schedulers.scheduler import Scheduler
from rank_runtime.config.schema import Job
from rank_runtime.outputs.variables import with_launch_variables
from rank_runtime.record.binding import current_job_config
from rank_runtime.record.entries import Allocation, Cancel
from rank_runtime.record.files import write_atomically
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.notes import add_note
from rank_runtime.slurm import commands
from rank_runtime.slurm.commands import JobStatus
from rank_runtime.slurm.reasons import refusal_passes


def scheduler_of(run: RunFolder) -> Scheduler:
    """A flow takes a `DaskScheduler` in place of this `SlurmScheduler` where the jobs are to run its tasks."""
    if run.facts.submits_slurm_jobs:
        return SlurmScheduler(run)
    return BashScheduler(run) if run.facts.launcher == "bash" else LocalScheduler(run)


def may_be_saving(ledger: Ledger, jobs: dict[int, JobStatus]) -> set[int]:
    """Return the jobs of a cancelled run whose ranks have yet to end their step, and are not taken to be stalled."""
    job, cancelled_at = current_job_config(ledger), max((each.time for each in ledger.all(Cancel)), default=0)
    patience_s = (job.recovery.hang_timeout_s or math.inf) + job.scheduler.slurm.signal_lead_s
    claims = ledger.open_claims() if time.time() < cancelled_at + patience_s else []
    return {
        claim.allocation
        for claim in claims
        if (own := jobs.get(claim.allocation))
        and own.state == "RUNNING"
        and own.restart_count == claim.restart
    }


class SlurmScheduler(Scheduler):
    """Submits each allocation's batch script with `sbatch`."""

    def __init__(self, run: RunFolder) -> None:
        super().__init__(run)
        self._asked: set[int] = set()

    def capacity(self, job: Job) -> int:
        return job.scheduler.max_jobs or len(self.run.elements)

    def submit(self, allocation: Allocation, job: Job, avoided: Sequence[AvoidedNode] = ()) -> str:
        path, script = self.run.batch_script(allocation.number), self._script(allocation, job, avoided)
        write_atomically(path, script)
        return commands.submit(path, batch_script.submit_environment(script, with_launch_variables(self.run)))

    def describe(self, allocations: Collection[Allocation]) -> dict[int, JobStatus]:
        jobs = self._all_jobs() if allocations else {}
        return {each.number: jobs[each.number] for each in allocations if each.number in jobs}

    def cancel(self, jobs: dict[int, JobStatus]) -> None:
        live = {number: job for number, job in jobs.items() if not job.is_final}
        saving = (
            may_be_saving(Ledger(self.run), live)
            if any(job.state == "RUNNING" for job in live.values())
            else set()
        )
        commands.cancel((live[number].job_id for number in saving - self._asked), only_asks=True)
        self._asked |= saving
        commands.cancel(job.job_id for number, job in live.items() if number not in saving)

    def cancel_all(self) -> None:
        """For a run whose folder is gone. A supervisor notices that by itself, but a queued job cannot."""
        with suppress(commands.SlurmError):
            commands.cancel(job.job_id for job in self._all_jobs().values() if not job.is_final)

    def _all_jobs(self) -> dict[int, JobStatus]:
        """They are found by name, since the id of a job is lost when `sbatch` times out after queueing it."""
        marker = f".{self.run.job_label}."
        return {
            int(submission) + int(job.job_id.partition("_")[2] or 0): job
            for job in commands.jobs_of(self.run.facts.user)
            if marker in job.name and (submission := job.name.rpartition(marker)[2]).isdecimal()
        }

    def _script(self, allocation: Allocation, job: Job, avoided: Sequence[AvoidedNode]) -> str:
        """It excludes as many of the bad nodes as leave enough others for the job, the most important first."""
        partition = self.site.usable_partition(job.shape(allocation.stage).slurm)
        render = partial(batch_script.render, self.run, job, allocation, partition)
        excluded: list[str] = []
        all_fit = avoided and _would_be_accepted(render([node.name for node in avoided]))
        for node in avoided:
            if all_fit or _would_be_accepted(render([*excluded, node.name])):
                excluded.append(node.name)
                if node.run_id != self.run.facts.run_id:
                    add_note(self.run, f"avoid-{node.name}", _describe_avoided(node), is_warning=False)
            else:
                text = f"Slurm refuses the job without the bad node {node.name}, so it may run there."
                add_note(self.run, f"need-{node.name}", text)
        return render(excluded)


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
