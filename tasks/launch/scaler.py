"""Keeping as many allocations alive as the waiting elements need, until none waits."""

import itertools
import re
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from prefect_reprise.tasks.config.inline_secrets import load_inline_secrets
from prefect_reprise.tasks.jobs import stop_jobs
from prefect_reprise.tasks.launch.launchers import Launcher
from prefect_reprise.tasks.launch.reaper import reap
from rank_runtime.config.schema import Job
from rank_runtime.errors import BadInput, RepriseError
from rank_runtime.record.binding import current_job_config
from rank_runtime.record.entries import (
    Allocation,
    Cancel,
    Ended,
    Halt,
    Outcome,
    Resume,
    Retired,
    Started,
    Submitted,
)
from rank_runtime.record.ledger import Ledger, State, add_note
from rank_runtime.slurm.commands import JobStatus, SlurmError, SlurmNoAnswer

MAX_QUEUED = 64
_TICK_S = 0.1
_MIN_POLL_S, _MAX_POLL_S = 0.5, 30
_JOB_EXIT_TIMEOUT_S = 60
QUEUE_IS_FULL = re.compile(r"MaxSubmit|GrpSubmit", re.IGNORECASE)


class JobScaler:
    """Decides when a launcher starts allocations, and when queued ones are cancelled.

    It does not hand out elements: each supervisor claims its own from the ledger. Several scalers may serve one
    run at once, since the ledger lets only one of them start each allocation.
    """

    def __init__(self, launcher: Launcher) -> None:
        self.ledger = Ledger(launcher.run)
        self.jobs: dict[int, JobStatus] = {}
        """What Slurm said at the last poll, by allocation."""
        self._launcher = launcher
        self._for_reducer = launcher.for_reducer
        self._last_poll = self._no_submits_before = 0.0
        self._last_change = time.monotonic()
        self._num_changes = 0

    def submit_and_poll(self) -> Iterator[None]:
        """The main loop.

        It yields a few times a second, until the elements are over and their jobs have left the queue.
        """
        last_busy = time.monotonic()
        while True:
            began = time.monotonic()
            if self.ledger.refresh() and self._num_changes != (num_changes := self._count_job_changes()):
                self._last_change, self._num_changes = began, num_changes
            if self._is_time_to_poll():
                self._poll()
            states = self._count_states()
            self._submit_needed(states)
            work_s = time.monotonic() - began
            yield
            may_start = not self.ledger.halt or self._own(self.ledger.working_allocations())
            if states[State.RUNNING] or (states[State.PENDING] and may_start):
                last_busy = time.monotonic()
            elif not self._unended() or time.monotonic() - last_busy > _JOB_EXIT_TIMEOUT_S:
                return
            time.sleep(min(max(_TICK_S, 2 * work_s), _MAX_POLL_S))

    def _count_job_changes(self) -> int:
        """A number that grows when a job may have changed. An element that merely follows another does not count."""
        ledger = self.ledger
        num_finished = (ledger.tally() + ledger.tally(for_reducer=True))[State.SUCCEEDED]
        return sum(map(ledger.count, (Submitted, Started, Retired, Resume, Cancel, Outcome))) - num_finished

    def _count_states(self) -> Counter[State]:
        return self.ledger.tally(for_reducer=self._for_reducer)

    def _unended(self) -> list[Allocation]:
        return self._own(self.ledger.unended_allocations())

    def _own(self, allocations: list[Allocation]) -> list[Allocation]:
        """Keep the reducer's allocations, or the array's, whichever this scaler serves."""
        return [each for each in allocations if each.for_reducer == self._for_reducer]

    def _is_time_to_poll(self) -> bool:
        # The longer nothing has happened, and the more jobs it must list, the less often the controller is asked.
        now = time.monotonic()
        pause_s = max((now - self._last_change) / 4, len(self.jobs) / 100, _MIN_POLL_S)
        return now - self._last_poll >= min(pause_s, _MAX_POLL_S)

    def _poll(self) -> None:
        """Ask Slurm about the jobs, record those that have ended, and cancel those that are not needed."""
        ledger = self.ledger
        try:
            jobs = self.jobs = reap(ledger)
            queued = {number for number, job in jobs.items() if job.state == "PENDING"}
            for each in self._surplus(
                [each for each in ledger.working_allocations() if each.number in queued]
            ):
                ledger.add(Retired(allocation=each.number))
            stop_jobs(ledger.run, {n: job for n, job in jobs.items() if self._is_unwanted(n, job.state)})
        except SlurmError as error:
            add_note(ledger.run, "slurm", f"Slurm did not answer, so the flow keeps asking: {error}")
        self._last_poll = time.monotonic()

    def _surplus(self, queued: list[Allocation]) -> list[Allocation]:
        """The queued allocations that are not needed: no work is left, or a resume has changed their request."""
        ledger = self.ledger
        is_refused = ledger.halt is not None and ledger.halt.exit_code == BadInput.exit_code
        reshaping = (each for each in ledger.all(Resume) if "scheduler" in each.overrides.get("job", {}))
        reshaped_in = max((each.generation for each in reshaping), default=0)
        are_all_surplus = is_refused or not self._count_states()[State.PENDING]
        return [each for each in self._own(queued) if are_all_surplus or each.generation < reshaped_in]

    def _is_unwanted(self, number: int, state: str) -> bool:
        is_surplus = state == "PENDING" and self.ledger.get(Retired, number) is not None
        return is_surplus or self.ledger.allocation(number).generation <= self._last_cancelled()

    def _last_cancelled(self) -> int:
        return max((cancel.generation for cancel in self.ledger.all(Cancel)), default=-1)

    def _may_submit(self) -> bool:
        return not self.ledger.halt and time.monotonic() >= self._no_submits_before

    def _submit_needed(self, states: Counter[State]) -> None:
        """Submit allocations until there is one for each unfinished element, or the launcher's capacity is reached."""
        ledger = self.ledger
        if not states[State.PENDING] or not self._may_submit():
            return
        job = current_job_config(ledger)
        wanted = min(self._launcher.capacity(job), states[State.PENDING] + states[State.RUNNING])
        working = self._own(ledger.working_allocations())
        room = MAX_QUEUED - sum(not ledger.get(Started, each.number, 0) for each in working)
        taken = {each.lane for each in working}
        lanes = (lane for lane in itertools.count() if lane not in taken)
        for lane in itertools.islice(lanes, max(0, min(wanted - len(working), room))):
            if not self._submit(job, for_reducer=self._for_reducer, lane=lane):
                return

    def _submit(self, job: Job, **details: Any) -> bool:
        """Record the intent, then submit. A job whose id is lost on the way can then be found again by its name."""
        ledger = self.ledger
        allocation = Allocation(number=ledger.next_allocation, generation=ledger.generation, **details)
        if ledger.was_cancelled_since(ledger.generation) or not ledger.add(allocation):
            return False
        load_inline_secrets(ledger.run)  # Each time, since a `resume` may have added one.
        try:
            ledger.add(Submitted(allocation=allocation.number, job_id=self._launcher.start(allocation, job)))
        except SlurmNoAnswer as error:
            add_note(ledger.run, "sbatch", f"sbatch gave no answer, so the flow looks for the job: {error}")
        except RepriseError as error:
            self._handle_rejection(allocation, error)
        return ledger.job_id(allocation.number) is not None

    def _handle_rejection(self, allocation: Allocation, error: RepriseError) -> None:
        """Wait if the queue is full. Any other rejection halts the run."""
        ledger = self.ledger
        for member in allocation.members():
            ledger.add(Ended(allocation=member.number, generation=ledger.generation, state="REJECTED"))
        if QUEUE_IS_FULL.search(str(error)):
            self._no_submits_before = time.monotonic() + _MAX_POLL_S
            add_note(ledger.run, "queue", f"Slurm takes no more of your jobs for now, so some wait: {error}")
        else:
            script = ledger.run.batch_script(allocation.number)
            reason = (
                f"Slurm rejected {script}:\n{error}" if ledger.run.facts.submits_slurm_jobs else str(error)
            )
            ledger.add(Halt(generation=ledger.generation, reason=reason, exit_code=BadInput.exit_code))
