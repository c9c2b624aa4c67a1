"""Keeping as many allocations alive as the waiting elements need, until none waits."""

import itertools
import re
import time
from collections import Counter
from collections.abc import Iterator

from rank_runtime.errors import BadInput
from rank_runtime.record.binding import current_job
from rank_runtime.record.entries import Allocation, Ended, Halt, Resume, Retired, Started, Submitted
from rank_runtime.record.folder import REDUCER, RunFolder
from rank_runtime.record.ledger import Ledger, State, leave_note
from rank_runtime.slurm.commands import SlurmError, SlurmSilent
from tasks.launchers.jobs import stop_jobs
from tasks.launchers.launchers import Launcher
from tasks.launchers.reaper import reap

MAX_QUEUED = 64
_TICK_S = 0.2
_SHORTEST_POLL_S, _LONGEST_POLL_S = 0.5, 30
_LEAVING_PATIENCE_S = 60
_QUEUE_IS_FULL = re.compile(r"MaxSubmit|GrpSubmit", re.IGNORECASE)


class Dispatcher:
    """Several may serve one run at once: the ledger lets only one of them start each allocation."""

    def __init__(self, run: RunFolder, launcher: Launcher, *, for_reducer: bool) -> None:
        self.ledger = Ledger(run)
        self._launcher = launcher
        self._for_reducer = for_reducer
        self._elements = [REDUCER] if for_reducer else run.elements
        self._last_poll = self._last_news = self._no_submits_before = 0.0

    def ticks(self) -> Iterator[None]:
        """Yields a few times a second, until the elements are over and their jobs have left the queue."""
        last_busy = time.monotonic()
        while True:
            if self.ledger.refresh():
                self._last_news = time.monotonic()
            if self._is_time_to_poll():
                self._poll()
            states = Counter(self.ledger.state(element) for element in self._elements)
            self._top_up(states)
            yield
            may_start = not self.ledger.halt or self._mine(self.ledger.working_allocations())
            if states[State.RUNNING] or (states[State.PENDING] and may_start):
                last_busy = time.monotonic()
            elif (
                not self._mine(self.ledger.unended_allocations())
                or time.monotonic() - last_busy > _LEAVING_PATIENCE_S
            ):
                return
            time.sleep(_TICK_S)

    def _mine(self, allocations: list[Allocation]) -> list[Allocation]:
        return [each for each in allocations if each.for_reducer == self._for_reducer]

    def _is_time_to_poll(self) -> bool:
        # The longer nothing has happened, the less often the controller is asked.
        now = time.monotonic()
        return now - self._last_poll >= min(
            max((now - self._last_news) / 4, _SHORTEST_POLL_S), _LONGEST_POLL_S
        )

    def _poll(self) -> None:
        ledger = self.ledger
        try:
            jobs = reap(ledger)
            queued = {number for number, job in jobs.items() if job.state == "PENDING"}
            self._retire_needless(
                [each for each in self._mine(ledger.working_allocations()) if each.number in queued]
            )
            stop_jobs(ledger.run, {n: job for n, job in jobs.items() if self._is_unwanted(n, job.state)})
        except SlurmError as error:
            leave_note(ledger.run, "slurm", f"Slurm did not answer, so the flow keeps asking: {error}")
        self._last_poll = time.monotonic()

    def _retire_needless(self, queued: list[Allocation]) -> None:
        ledger = self.ledger
        has_waiting = any(ledger.state(element) is State.PENDING for element in self._elements)
        is_refused = ledger.halt is not None and ledger.halt.exit_code == BadInput.exit_code
        reshaping = (each for each in ledger.all(Resume) if "scheduler" in each.overrides.get("job", {}))
        reshaped_in = max((each.generation for each in reshaping), default=0)
        for each in queued:
            if not has_waiting or is_refused or each.generation < reshaped_in:
                ledger.add(Retired(allocation=each.number))

    def _is_unwanted(self, number: int, state: str) -> bool:
        allocation = self.ledger.get(Allocation, number)
        assert allocation is not None
        is_surplus = state == "PENDING" and self.ledger.get(Retired, number) is not None
        return is_surplus or self.ledger.was_cancelled_since(allocation.generation)

    def _top_up(self, states: Counter[State]) -> None:
        ledger = self.ledger
        if not states[State.PENDING] or ledger.halt or time.monotonic() < self._no_submits_before:
            return
        job = current_job(ledger)
        wanted = min(self._launcher.capacity(job), states[State.PENDING] + states[State.RUNNING])
        working = self._mine(ledger.working_allocations())
        started = {each.allocation for each in ledger.all(Started)}
        room = MAX_QUEUED - sum(each.number not in started for each in working)
        lanes = (lane for lane in itertools.count() if lane not in {each.lane for each in working})
        for lane in itertools.islice(lanes, max(0, min(wanted - len(working), room))):
            allocation = Allocation(
                number=len(ledger.all(Allocation)),
                generation=ledger.generation,
                for_reducer=self._for_reducer,
                lane=lane,
            )
            if ledger.was_cancelled_since(ledger.generation) or not ledger.add(allocation):
                return
            try:
                ledger.add(
                    Submitted(allocation=allocation.number, job_id=self._launcher.start(allocation, job))
                )
            except SlurmSilent as error:
                leave_note(
                    ledger.run, "sbatch", f"sbatch gave no answer, so the flow looks for the job: {error}"
                )
                return
            except SlurmError as error:
                self._after_rejection(allocation, error)
                return

    def _after_rejection(self, allocation: Allocation, error: SlurmError) -> None:
        ledger = self.ledger
        ledger.add(Ended(allocation=allocation.number, generation=ledger.generation, state="REJECTED"))
        if _QUEUE_IS_FULL.search(str(error)):
            self._no_submits_before = time.monotonic() + _LONGEST_POLL_S
            leave_note(
                ledger.run, "queue", f"Slurm takes no more of your jobs for now, so some wait: {error}"
            )
        else:
            reason = f"Slurm rejected {ledger.run.batch_script(allocation.number)}:\n{error}"
            ledger.add(Halt(generation=ledger.generation, reason=reason, exit_code=BadInput.exit_code))
