"""The `sbatch` launcher: native job arrays, and a reducer's job that depends on them, all queued at once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

from prefect_reprise.tasks.launch.scaler import JobScaler
from rank_runtime.config.schema import Job
from rank_runtime.errors import RepriseError
from rank_runtime.record.binding import current_job_config
from rank_runtime.record.entries import Allocation, Ended, Retired, Submitted
from rank_runtime.record.folder import REDUCER
from rank_runtime.record.ledger import State
from rank_runtime.slurm.reasons import SUBMIT_LIMIT


def in_arrays(elements: Sequence[int], size: int) -> Iterator[list[int]]:
    """Split the elements into job arrays of at most `size`."""
    return (list(elements[first : first + size]) for first in range(0, len(elements), size))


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


class ArrayScaler(JobScaler):
    """Submits job arrays with a member for each element, and the reducer's job with a dependency on them."""

    _num_halvings = 0

    @cached_property
    def _largest(self) -> int:
        return self._launcher.site.array_size(current_job_config(self.ledger).scheduler.slurm)

    def _live_arrays(self) -> dict[int, str] | None:
        """The job id of each unended array, by submission. None while an id is not known yet."""
        numbers = sorted({each.submission for each in self._own(self.ledger.unended_allocations())})
        known = {number: each.job_id for number in numbers if (each := self.ledger.get(Submitted, number))}
        return known if len(known) == len(numbers) else None

    def _submit_needed(self, states: Counter[State]) -> None:
        ledger = self.ledger
        working = self._own(ledger.working_allocations())
        if not self._may_submit():
            return
        if states[State.PENDING] + states[State.RUNNING] > len(working) - len(ledger.skipped):
            queued = {element for each in working for element in each.elements or ()}
            waiting = [
                each
                for each in ledger.run.elements
                if each not in queued and ledger.state(each) is State.PENDING
            ]
            while waiting:
                size, num_halvings = max(1, self._largest >> self._num_halvings), self._num_halvings
                if self._submit_array(waiting[:size]):
                    del waiting[:size]
                elif self._num_halvings <= num_halvings:
                    return
        if (
            ledger.run.facts.has_reducer
            and not (states[State.FAILED] or states[State.CANCELLED])
            and ledger.state(REDUCER) is State.PENDING
        ):
            self._submit_reducer()

    def _submit_array(self, elements: list[int]) -> bool:
        if (live := self._live_arrays()) is None:
            return False
        job = current_job_config(self.ledger)
        dependency = array_dependency(job, list(live.values()))
        return self._submit(job, for_reducer=False, elements=elements, dependency=dependency)

    def _submit_reducer(self) -> None:
        ledger = self.ledger
        if not (live := self._live_arrays()) or ledger.allocation(ledger.next_allocation - 1).for_reducer:
            return
        ends = (ledger.get(Ended, each.number) for each in ledger.all(Allocation) if each.submission in live)
        failed = [end.allocation for end in ends if end and end.state != "COMPLETED"]
        # A member that has left its node exits with an error too, though Slurm may not show that yet.
        members = self._own(ledger.unended_allocations())
        left = (each for each in members if ledger.get(Retired, each.number) and each.elements)
        failed += (
            each.number for each in left if ledger.state((each.elements or [0])[0]) is not State.SUCCEEDED
        )
        with_failures = {ledger.allocation(number).submission for number in failed}
        dependency = reducer_dependency(
            [job_id for number, job_id in live.items() if number not in with_failures],
            [job_id for number, job_id in live.items() if number in with_failures],
        )
        self._submit(current_job_config(ledger), for_reducer=True, dependency=dependency)

    def _surplus(self, queued: list[Allocation]) -> list[Allocation]:
        """Adds the jobs of cancelled elements, and the reducer's if it cannot run or would run too early."""
        states = self._count_states()
        cannot_run = bool(self.ledger.halt or states[State.FAILED] or states[State.CANCELLED])
        skipped = (each for each in queued if self.ledger.skipped.intersection(each.elements or ()))
        reducers = (each for each in queued if each.for_reducer)
        outdated = [each for each in reducers if cannot_run or each.number < self.ledger.next_allocation - 1]
        return [*super()._surplus(queued), *outdated, *skipped]

    def _unended(self) -> list[Allocation]:
        ledger = self.ledger
        return [
            each
            for each in ledger.unended_allocations()
            if not each.for_reducer or ledger.get(Retired, each.number) or not ledger.array_has_succeeded
        ]

    def _handle_rejection(self, allocation: Allocation, job: Job, error: RepriseError) -> None:
        size = len(allocation.elements or ())
        is_alone = all(
            each.submission == allocation.number for each in self._own(self.ledger.working_allocations())
        )
        # Without `scontrol`, this refusal is the only way to learn of the site's MaxArraySize.
        is_too_long = "Invalid job array" in str(error) or (is_alone and SUBMIT_LIMIT.search(str(error)))
        if size > 1 and is_too_long:
            self._end_rejected(allocation)
            # The site's limit, or what other runs leave of it, is less than this array.
            while self._largest >> self._num_halvings >= size:
                self._num_halvings += 1
        else:
            self._num_halvings = max(0, self._num_halvings - 1)  # There may be more room after the wait.
            super()._handle_rejection(allocation, job, error)
