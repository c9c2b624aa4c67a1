"""Which jobs a run needs, and which of its queued ones it does not. These functions only read the ledger.

The `sbatch` launcher gives each element a member of a job array, and queues the reducer's job at once, with a
dependency on them. In all other cases, and with `elements_per_job`, the jobs are a pool,
in which each takes any element.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from rank_runtime.config.elements import Stage
from rank_runtime.config.schema import Job
from rank_runtime.errors import BadInput
from rank_runtime.record.entries import Allocation, Ended, Resume, Retired, Started, Submitted
from rank_runtime.record.ledger import Ledger, State

MAX_QUEUED = 64


def uses_job_arrays(ledger: Ledger, stage: Stage) -> bool:
    facts, is_packed = ledger.run.facts, ledger.run.config["job"]["scheduler"].get("elements_per_job", 1) > 1
    return facts.launcher == "sbatch" and stage is Stage.ARRAY and not (is_packed or facts.evaluates)


def jobs_wanted(ledger: Ledger, stage: Stage, job: Job, room: int) -> list[Allocation]:
    """Return the jobs to submit next. Ask again once they have their ids, on which further ones may depend.

    `room` is the size that a pool, or one job array, may have.
    """
    states, working = ledger.tally(stage), ledger.working_allocations(stage)
    num_unfinished = states[State.PENDING] + states[State.RUNNING]
    if uses_job_arrays(ledger, stage):
        may_lack_jobs = num_unfinished > len(working) - len(ledger.skipped)
        if may_lack_jobs and (waiting := list(islice(_elements_without_a_job(ledger), room))):
            return _array(ledger, job, waiting)
        return [] if states[State.FAILED] or states[State.CANCELLED] else _dependent_reducer(ledger)
    if stage is Stage.REDUCER and not ledger.array_has_succeeded:  # Elements have been added.
        return []
    num_needed = math.ceil(num_unfinished / job.shape(stage).num_seats)
    num_queued = sum(not ledger.get(Started, each.number, 0) for each in working)
    num_new = (
        min(min(room, num_needed) - len(working), MAX_QUEUED - num_queued) if states[State.PENDING] else 0
    )
    lanes = itertools.filterfalse({each.lane for each in working}.__contains__, itertools.count())
    return [
        Allocation(
            number=ledger.next_allocation + index, generation=ledger.generation, stage=stage, lane=next(lanes)
        )
        for index in range(num_new)
    ]


def jobs_unwanted(ledger: Ledger, stage: Stage, queued: Collection[int]) -> list[Allocation]:
    """Return those of the `queued` that have no work left, or whose request a resume has changed."""
    waiting, states = (
        [each for each in ledger.working_allocations() if each.number in queued],
        ledger.tally(stage),
    )
    is_refused = ledger.halt is not None and ledger.halt.exit_code == BadInput.exit_code
    reshaping = (each for each in ledger.all(Resume) if "scheduler" in each.overrides.get("job", {}))
    reshaped_in = max((each.generation for each in reshaping), default=0)

    def is_unwanted(each: Allocation) -> bool:
        if each.stage is stage:
            is_skipped = not ledger.skipped.isdisjoint(each.elements or ())
            return is_refused or is_skipped or not states[State.PENDING] or each.generation < reshaped_in
        # A dependent reducer's job cannot run after a failure, and would run too early if an array has followed it.
        cannot_run = bool(ledger.halt or states[State.FAILED] or states[State.CANCELLED])
        is_dependent = uses_job_arrays(ledger, stage) and each.stage is Stage.REDUCER
        return is_dependent and (cannot_run or each.number < ledger.next_allocation - 1)

    return list(filter(is_unwanted, waiting))


def _elements_without_a_job(ledger: Ledger) -> Iterator[int]:
    queued = {element for each in ledger.working_allocations() for element in each.elements or ()}
    return (
        each for each in ledger.run.elements if each not in queued and ledger.state(each) is State.PENDING
    )


def _live_arrays(ledger: Ledger) -> dict[int, str] | None:
    """The job id of each unended array, by submission. None while an id is not known yet."""
    numbers = sorted({each.submission for each in ledger.unended_allocations(Stage.ARRAY)})
    known = {number: each.job_id for number in numbers if (each := ledger.get(Submitted, number))}
    return known if len(known) == len(numbers) else None


def _array(ledger: Ledger, job: Job, elements: list[int]) -> list[Allocation]:
    if (live := _live_arrays(ledger)) is None:
        return []
    after = array_dependency(job, list(live.values()))
    return [
        Allocation(
            number=ledger.next_allocation, generation=ledger.generation, elements=elements, dependency=after
        )
    ]


def _dependent_reducer(ledger: Ledger) -> list[Allocation]:
    if not ledger.tally(Stage.REDUCER)[State.PENDING] or not (live := _live_arrays(ledger)):
        return []
    if ledger.allocation(ledger.next_allocation - 1).stage is Stage.REDUCER:
        return []
    ends = (ledger.get(Ended, each.number) for each in ledger.all(Allocation) if each.submission in live)
    failed = [end.allocation for end in ends if end and end.state != "COMPLETED"]
    # A member that has left its node exits with an error too, though Slurm may not show that yet.
    for member in ledger.unended_allocations(Stage.ARRAY):
        has_left = ledger.get(Retired, member.number)
        failed += (
            member.number
            for each in member.elements or ()
            if has_left and ledger.state(each) is not State.SUCCEEDED
        )
    with_failures = {ledger.allocation(number).submission for number in failed}
    after = reducer_dependency(
        [job_id for number, job_id in live.items() if number not in with_failures],
        [job_id for number, job_id in live.items() if number in with_failures],
    )
    return [
        Allocation(
            number=ledger.next_allocation, generation=ledger.generation, stage=Stage.REDUCER, dependency=after
        )
    ]


def array_dependency(job: Job, earlier: Sequence[str]) -> str | None:
    """The `--dependency` of a further array.

    Each array has its own throttle, so with `max_parallel` they must take turns.
    """
    return f"afterany:{earlier[-1]}" if earlier and job.scheduler.max_parallel else None


def reducer_dependency(intact: Sequence[str], with_failures: Sequence[str] = ()) -> str:
    """The `--dependency` of the reducer's job.

    `with_failures` are arrays of which a member has failed and runs again in another job. `afterok` would never
    hold for those.
    """
    kinds = {"afterok": intact, "afterany": with_failures}
    return ",".join(":".join([kind, *job_ids]) for kind, job_ids in kinds.items() if job_ids)
