"""Keeping as many allocations alive as the waiting elements need, until none waits."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from prefect_reprise.tasks import bad_nodes
from prefect_reprise.tasks.config.inline_secrets import load_inline_secrets
from prefect_reprise.tasks.config.slurm_site import asked
from prefect_reprise.tasks.jobs import stop_jobs
from prefect_reprise.tasks.launch.launchers import Launcher
from prefect_reprise.tasks.launch.reaper import reap
from rank_runtime.backoff import Backoff
from rank_runtime.config.schema import Job, Slurm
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
    Skip,
    Started,
    Submitted,
)
from rank_runtime.record.ledger import Ledger, State, add_note
from rank_runtime.slurm import commands
from rank_runtime.slurm.commands import JobStatus, SlurmError, SlurmNoAnswer
from rank_runtime.slurm.reasons import (
    DOUBTFUL_REASONS,
    OWN_SUBMIT_LIMIT,
    fix_for_pending,
    fix_for_refusal,
    refusal_passes,
)

MAX_QUEUED = 64
_MAX_POLL_S = 60
_DOUBT_S = 300
_MIN_RETRY_S, _MAX_RETRY_S = 5, 300
_JOB_EXIT_TIMEOUT_S = 60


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
        self._began = time.time()
        self._last_poll = self._no_submits_before = float("-inf")
        self._ledger_checks = Backoff(0.1, 5)
        self._polls = Backoff(0.5, _MAX_POLL_S, share=0.25)
        self._refusals: Backoff | None = None
        self._was_queue_empty = False
        self._reasons_since: dict[str, float] = {}
        self._num_changes = 0

    def submit_and_poll(self) -> Iterator[None]:
        """The main loop.

        It yields after each turn, until the elements are over and their jobs have left the queue.
        """
        last_busy = time.monotonic()
        while True:
            began = time.monotonic()
            states = self._take_turn()
            work_s = time.monotonic() - began
            yield
            may_start = not self.ledger.halt or self._own(self.ledger.working_allocations())
            if states[State.RUNNING] or (states[State.PENDING] and may_start):
                last_busy = time.monotonic()
            elif not self._unended() or time.monotonic() - last_busy > _JOB_EXIT_TIMEOUT_S:
                return
            time.sleep(min(max(self._ledger_checks.pause_s, 2 * work_s), _MAX_POLL_S))

    def _take_turn(self) -> Counter[State]:
        """Read the ledger, ask Slurm if that is due, and submit what is needed. Returns the elements' states."""
        if self.ledger.refresh():
            self._ledger_checks.reset()
            if self._num_changes != (num_changes := self._count_job_changes()):
                self._num_changes = num_changes
                self._polls.reset()
                bad_nodes.remember(self.ledger, since=self._began)
        if self._is_time_to_poll():
            self._poll()
        states = self._count_states()
        self._submit_needed(states)
        return states

    @property
    def is_waiting_to_submit(self) -> bool:
        """True if Slurm has put the last job off, or has not said whether it took it."""
        is_unanswered = any(not self.ledger.job_id(each.number) for each in self.ledger.working_allocations())
        return not self.ledger.halt and (self._refusals is not None or is_unanswered)

    def _count_job_changes(self) -> int:
        """A number that grows when a job may have changed. An element that merely follows another does not count."""
        ledger = self.ledger
        num_finished = (ledger.tally() + ledger.tally(for_reducer=True))[State.SUCCEEDED]
        return (
            sum(map(ledger.count, (Submitted, Started, Retired, Resume, Cancel, Skip, Outcome)))
            - num_finished
        )

    def _count_states(self) -> Counter[State]:
        return self.ledger.tally(for_reducer=self._for_reducer)

    def _unended(self) -> list[Allocation]:
        return self._own(self.ledger.unended_allocations())

    def _own(self, allocations: list[Allocation]) -> list[Allocation]:
        """Keep the reducer's allocations, or the array's, whichever this scaler serves."""
        return [each for each in allocations if each.for_reducer == self._for_reducer]

    def _is_time_to_poll(self) -> bool:
        # The longer nothing has happened, and the more jobs it must list, the less often the controller is asked.
        pause_s = min(max(self._polls.pause_s, len(self.jobs) / 100), _MAX_POLL_S)
        return time.monotonic() - self._last_poll >= pause_s

    def _poll(self) -> None:
        """Ask Slurm about the jobs, record those that have ended, and cancel those that are not needed."""
        ledger = self.ledger
        try:
            jobs = self.jobs = reap(ledger)
            queued = {number for number, job in jobs.items() if job.state == "PENDING"}
            self._retire_surplus(queued)
            # One job stands for all with the same reason, since an array may have thousands.
            waiting = {jobs[number].reason: number for number in queued if not ledger.get(Retired, number)}
            self._reasons_since = {reason: self._reasons_since.get(reason, time.time()) for reason in waiting}
            if any(self._halt_if_pending_for_ever(number, jobs[number]) for number in waiting.values()):
                self._retire_surplus(queued)
            stop_jobs(ledger.run, {n: job for n, job in jobs.items() if self._is_unwanted(n, job.state)})
        except SlurmError as error:
            add_note(ledger.run, "slurm", f"Slurm did not answer, so the flow keeps asking: {error}")
        self._last_poll = time.monotonic()

    def _retire_surplus(self, queued: set[int]) -> None:
        for each in self._surplus(
            [each for each in self.ledger.working_allocations() if each.number in queued]
        ):
            self.ledger.add(Retired(allocation=each.number))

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
        self._launcher.avoided = bad_nodes.to_avoid(ledger)
        try:
            ledger.add(Submitted(allocation=allocation.number, job_id=self._launcher.start(allocation, job)))
            self._refusals, self._was_queue_empty = None, False
        except SlurmNoAnswer as error:
            add_note(ledger.run, "sbatch", f"sbatch gave no answer, so the flow looks for the job: {error}")
        except RepriseError as error:
            self._handle_rejection(allocation, job, error)
        return ledger.job_id(allocation.number) is not None

    def _end_rejected(self, allocation: Allocation) -> None:
        for member in allocation.members():
            self.ledger.add(
                Ended(allocation=member.number, generation=self.ledger.generation, state="REJECTED")
            )

    def _handle_rejection(self, allocation: Allocation, job: Job, error: RepriseError) -> None:
        """Wait, for longer each time, if the cause may pass. Otherwise halt the run, with the fix."""
        ledger, message = self.ledger, " ".join(str(error).split())
        self._end_rejected(allocation)
        if not ledger.run.facts.submits_slurm_jobs:
            self._halt(message)
            return
        slurm = job.shape(for_reducer=allocation.for_reducer).slurm
        if refusal_passes(message) and not self._can_never_submit(message, slurm):
            self._refusals = self._refusals or Backoff(_MIN_RETRY_S, _MAX_RETRY_S, share=0.5)
            self._no_submits_before = time.monotonic() + self._refusals.pause_s
            add_note(
                ledger.run, "queue", f"Slurm takes no more of your jobs for now, so some wait: {message}"
            )
        else:
            script = ledger.run.batch_script(allocation.number)
            fix = f"{fix_for_refusal(message)} {self._launcher.site.describe_limits(slurm)}"
            self._halt(f"Slurm rejected {script}:\n{error}\n{fix}")

    def _can_never_submit(self, message: str, slurm: Slurm) -> bool:
        """Slurm refuses an account that may not submit at all in the same words as one whose queue is full."""
        if not OWN_SUBMIT_LIMIT.search(message):
            return False
        if (association := self._launcher.site.association(slurm)) and not association.can_submit:
            return True
        # It must be seen twice, since the jobs that filled the queue may have ended just after the refusal.
        was_empty, self._was_queue_empty = self._was_queue_empty, False
        with suppress(SlurmError):
            self._was_queue_empty = all(
                each.is_final for each in commands.jobs_of(self.ledger.run.facts.user)
            )
        return was_empty and self._was_queue_empty

    def _halt_if_pending_for_ever(self, number: int, status: JobStatus) -> bool:
        allocation = self.ledger.allocation(number)
        if allocation.dependency and status.reason == "DependencyNeverSatisfied":
            return False  # It is the reducer's job, and an element has failed.
        if status.reason in DOUBTFUL_REASONS and time.time() - self._reasons_since[status.reason] < _DOUBT_S:
            return False
        slurm = current_job_config(self.ledger).shape(for_reducer=allocation.for_reducer).slurm
        if fix := fix_for_pending(status.reason, asked(slurm, "partition")):
            limits = self._launcher.site.describe_limits(slurm)
            self._halt(f"Slurm job {status.job_id} would wait for ever ({status.reason}). {fix} {limits}")
        return fix is not None

    def _halt(self, reason: str) -> None:
        self.ledger.add(
            Halt(generation=self.ledger.generation, reason=reason.strip(), exit_code=BadInput.exit_code)
        )
