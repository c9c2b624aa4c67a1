"""Recording the end of allocations that could not record it themselves, as when their node has failed."""

import time

from prefect_reprise.tasks.schedulers.slurm import scheduler_of
from rank_runtime.config.elements import Stage
from rank_runtime.record.entries import (
    Allocation,
    Cause,
    Ended,
    Ending,
    Failure,
    Halt,
    Outcome,
    Retired,
    Skip,
    Started,
    Submitted,
)
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.record.logs import tail
from rank_runtime.record.notes import add_note
from rank_runtime.slurm.commands import JobStatus
from rank_runtime.supervisor.outcomes import close_claim
from rank_runtime.supervisor.policy import cause_of

_SUBMISSION_TIMEOUT_S = 90
_MAX_JOBS_WITHOUT_WORK = 3
_SCANCEL_WINDOW_S = 120


def reap(ledger: Ledger) -> dict[int, JobStatus]:
    """Close the attempts and allocations whose jobs are gone, and return the jobs that are left.

    Raises SlurmError if Slurm does not answer.
    """
    ledger.refresh()
    # Read before Slurm is asked, so that a job submitted in between is not taken for a lost one.
    allocations = ledger.unended_allocations()
    should_be_listed = {each.number for each in allocations if _should_be_listed(ledger, each)}
    jobs = scheduler_of(ledger.run).describe(allocations)
    ledger.refresh()
    listed = {ledger.allocation(number).submission for number in jobs}
    ended: dict[int, JobStatus] = {}
    for allocation in allocations:
        number = allocation.number
        job = jobs.get(number)
        if job and not ledger.job_id(number):
            ledger.add(Submitted(allocation=allocation.submission, job_id=job.job_id.partition("_")[0]))
        if job and not job.is_final:
            if job.state in ("PENDING", "RUNNING"):
                _close_claims(ledger, number, job, before_restart=job.restart_count)
        elif job or number in should_be_listed:
            # Slurm keeps no record of a member that is cancelled while it waits.
            was_cancelled = allocation.submission in listed and not ledger.get(Started, number, 0)
            unlisted = JobStatus(ledger.job_id(number) or "?", "CANCELLED" if was_cancelled else "GONE")
            ended[number] = job or unlisted
    num_scancels = _count_recent_scancels(ledger, jobs | ended) if ended else 0
    for number, job in ended.items():
        _end(ledger, ledger.allocation(number), job, is_only_scancel=num_scancels == 1)
    return {number: job for number, job in jobs.items() if not job.is_final}


def _count_recent_scancels(ledger: Ledger, jobs: dict[int, JobStatus]) -> int:
    """Count the run's jobs that somebody has cancelled in Slurm just now, or in the last minutes."""
    recent = (each for each in ledger.all(Ended) if time.time() - each.time < _SCANCEL_WINDOW_S)
    numbers = {each.allocation for each in recent if each.state == "CANCELLED"}
    numbers |= {number for number, job in jobs.items() if cause_of(job, job.restart_count) is Cause.SCANCEL}
    return sum(
        allocation.generation == ledger.generation
        and allocation.stage is Stage.ARRAY
        and not ledger.get(Retired, allocation.number)
        for allocation in map(ledger.allocation, numbers)
    )


def _goes_on_after_scancel(ledger: Ledger, allocation: Allocation, job: JobStatus) -> bool:
    """Take one `scancel` in a sweep to mean that job's element, say so, and return whether others are left."""
    states = ledger.tally()
    own = [each for each in allocation.elements or () if ledger.state(each) is State.PENDING]
    if (
        allocation.stage is not Stage.ARRAY
        or len(ledger.run.elements) == 1
        or states[State.PENDING] + states[State.RUNNING] <= len(own)
    ):
        return False
    for element in own:
        ledger.add(Skip(element=element, generation=ledger.generation))
    text = (
        f"{_name(ledger, job)} was CANCELLED from outside Reprise (scancel), and the other elements go on. "
        f"`reprise cancel {ledger.run.facts.run_id}` stops them all, and so does a second scancel within two minutes."
    )
    add_note(ledger.run, f"scancel-{allocation.number}", text)
    return True


def _should_be_listed(ledger: Ledger, allocation: Allocation) -> bool:
    is_old = time.time() - allocation.time > _SUBMISSION_TIMEOUT_S
    return is_old or ledger.job_id(allocation.number) is not None


def _name(ledger: Ledger, job: JobStatus) -> str:
    return f"Slurm job {job.job_id}" if ledger.run.facts.submits_slurm_jobs else "the supervisor"


def _close_claims(ledger: Ledger, allocation: int, job: JobStatus, before_restart: float) -> None:
    for claim in ledger.claims_of(allocation):
        if claim.restart < before_restart and not ledger.get(Outcome, *claim.key):
            failure = Failure(f"{_name(ledger, job)} went away ({job.state})")
            close_claim(ledger, claim, Ending.LOST, cause_of(job, claim.restart), failure)


def _end(ledger: Ledger, allocation: Allocation, job: JobStatus, *, is_only_scancel: bool) -> None:
    number = allocation.number
    _close_claims(ledger, number, job, before_restart=float("inf"))
    was_expected = bool(ledger.get(Retired, number)) or ledger.was_cancelled_since(allocation.generation)
    # Slurm cancels a reducer's job whose dependency has failed.
    is_outdated = not ledger.array_has_succeeded or number < ledger.next_allocation - 1
    was_expected |= allocation.stage is Stage.REDUCER and bool(allocation.dependency) and is_outdated
    was_expected |= allocation.stage is Stage.FINISH  # The flow then does its work.
    # `sbatch` gave no answer, and had queued nothing. The dispatcher tries again.
    was_expected |= ledger.job_id(number) is None and ledger.run.facts.submits_slurm_jobs
    if not was_expected and is_only_scancel and cause_of(job, job.restart_count) is Cause.SCANCEL:
        was_expected = _goes_on_after_scancel(ledger, allocation, job)
    was_fruitless = not was_expected and not ledger.claims_of(number)
    if (
        not was_expected
        and not ledger.halt
        and (reason := _reason_to_halt(ledger, number, job, was_fruitless))
    ):
        ledger.add(Halt(generation=ledger.generation, reason=reason))
    ledger.add(
        Ended(allocation=number, generation=ledger.generation, state=job.state, was_fruitless=was_fruitless)
    )


def _reason_to_halt(ledger: Ledger, number: int, job: JobStatus, was_fruitless: bool) -> str | None:
    """Why no more jobs should be submitted: the user ran `scancel`, or jobs end before they begin any work."""
    if cause_of(job, job.restart_count) is Cause.SCANCEL:
        return f"{_name(ledger, job)} was CANCELLED from outside Reprise (scancel)."
    never_started = not ledger.get(Started, number, job.restart_count)
    ends = (ended for ended in ledger.all(Ended) if ended.generation == ledger.generation)
    by_submission = {ledger.allocation(ended.allocation).submission: ended for ended in ends}
    earlier = [ended for each, ended in by_submission.items() if each != ledger.allocation(number).submission]
    keeps_failing = was_fruitless and all(
        ended.was_fruitless for ended in earlier[1 - _MAX_JOBS_WITHOUT_WORK :]
    )
    if (never_started and job.state == "FAILED") or (
        keeps_failing and len(earlier) + 1 >= _MAX_JOBS_WITHOUT_WORK
    ):
        log = ledger.run.log_of(ledger.allocation(number))
        evidence = (
            f"The end of {log}:\n{tail(log)}" if log.exists() else f"Can the nodes write to {log.parent}?"
        )
        return f"{_name(ledger, job)} ended {job.state} before it began any work. {evidence}"
    return None
