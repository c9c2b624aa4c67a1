"""Keeping as many allocations alive as the waiting elements need, until none waits."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from prefect_reprise.tasks.config.inline_secrets import load_inline_secrets
from prefect_reprise.tasks.config.slurm_site import asked
from prefect_reprise.tasks.schedulers import bad_nodes
from prefect_reprise.tasks.schedulers.reaper import reap
from prefect_reprise.tasks.schedulers.scheduler import Scheduler
from prefect_reprise.tasks.schedulers.wanted import jobs_unwanted, jobs_wanted, uses_job_arrays
from rank_runtime.backoff import Backoff
from rank_runtime.config.elements import Stage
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
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.record.notes import add_note
from rank_runtime.slurm import commands
from rank_runtime.slurm.commands import JobStatus, SlurmError, SlurmNoAnswer
from rank_runtime.slurm.reasons import (
    DOUBTFUL_REASONS,
    OWN_SUBMIT_LIMIT,
    SUBMIT_LIMIT,
    fix_for_pending,
    fix_for_refusal,
    refusal_passes,
)

_MAX_POLL_S = 60
_DOUBT_S = 300
_MIN_RETRY_S, _MAX_RETRY_S = 5, 300
_JOB_EXIT_TIMEOUT_S = 60


class Dispatcher:
    """Has a scheduler submit the jobs that a stage wants, and cancel the others. It deals with what Slurm answers.

    It does not hand out elements: each supervisor claims its own from the ledger. Several of these may serve one
    run at once, since the ledger lets only one of them start each allocation.
    """

    def __init__(self, scheduler: Scheduler, stage: Stage) -> None:
        self.ledger = Ledger(scheduler.run)
        self.jobs: dict[int, JobStatus] = {}
        """What Slurm said at the last poll, by allocation."""
        self._scheduler, self._stage = scheduler, stage
        self._began = time.time()
        self._last_poll = self._no_submits_before = float("-inf")
        self._ledger_checks = Backoff(0.1, 5)
        self._polls = Backoff(0.5, _MAX_POLL_S, share=0.25)
        self._refusals: Backoff | None = None
        self._was_queue_empty = False
        self._reasons_since: dict[str, float] = {}
        self._num_changes = self._num_halvings = 0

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
            if self._stage is Stage.REDUCER and not (
                states[State.RUNNING] or self.ledger.array_has_succeeded
            ):
                return  # Elements have been added, and come first.
            may_start = not self.ledger.halt or self.ledger.working_allocations(self._stage)
            if states[State.RUNNING] or (states[State.PENDING] and may_start):
                last_busy = time.monotonic()
            elif not self._unended() or time.monotonic() - last_busy > _JOB_EXIT_TIMEOUT_S:
                return
            time.sleep(min(max(self._ledger_checks.pause_s, 2 * work_s), _MAX_POLL_S))

    def submit_one(self) -> None:
        """Start a pool with one job, if one is wanted."""
        job = current_job_config(self.ledger)
        for each in jobs_wanted(self.ledger, self._stage, job, room=1):
            self._submit(each, job)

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
        states = self.ledger.tally(self._stage)
        self._submit_wanted()
        return states

    @property
    def is_waiting_to_submit(self) -> bool:
        """True if Slurm has put the last job off, or has not said whether it took it."""
        is_unanswered = any(not self.ledger.job_id(each.number) for each in self.ledger.working_allocations())
        return not self.ledger.halt and (self._refusals is not None or is_unanswered)

    def _count_job_changes(self) -> int:
        """A number that grows when a job may have changed. An element that merely follows another does not count."""
        ledger = self.ledger
        num_finished = (ledger.tally() + ledger.tally(Stage.REDUCER))[State.SUCCEEDED]
        return (
            sum(map(ledger.count, (Submitted, Started, Retired, Resume, Cancel, Skip, Outcome)))
            - num_finished
        )

    def _unended(self) -> list[Allocation]:
        """The stage's jobs, and a dependent reducer's job that is on its way out."""
        ledger = self.ledger
        dependents = ledger.unended_allocations(Stage.REDUCER) if uses_job_arrays(ledger, self._stage) else []
        leaving = (
            each for each in dependents if ledger.get(Retired, each.number) or not ledger.array_has_succeeded
        )
        return [*ledger.unended_allocations(self._stage), *leaving]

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
            self._retire_unwanted(queued)
            # One job stands for all with the same reason, since an array may have thousands.
            waiting = {jobs[number].reason: number for number in queued if not ledger.get(Retired, number)}
            self._reasons_since = {reason: self._reasons_since.get(reason, time.time()) for reason in waiting}
            if any(self._halt_if_pending_for_ever(number, jobs[number]) for number in waiting.values()):
                self._retire_unwanted(queued)
            self._scheduler.cancel({n: job for n, job in jobs.items() if self._is_unwanted(n, job.state)})
        except SlurmError as error:
            add_note(ledger.run, "slurm", f"Slurm did not answer, so the flow keeps asking: {error}")
        self._last_poll = time.monotonic()

    def _retire_unwanted(self, queued: set[int]) -> None:
        for each in jobs_unwanted(self.ledger, self._stage, queued):
            self.ledger.add(Retired(allocation=each.number))

    def _is_unwanted(self, number: int, state: str) -> bool:
        is_surplus = state == "PENDING" and self.ledger.get(Retired, number) is not None
        return is_surplus or self.ledger.allocation(number).generation <= self._last_cancelled()

    def _last_cancelled(self) -> int:
        return max((cancel.generation for cancel in self.ledger.all(Cancel)), default=-1)

    def _room(self, job: Job) -> int:
        if uses_job_arrays(self.ledger, self._stage):
            return max(1, self._scheduler.site.array_size(job.scheduler.slurm) >> self._num_halvings)
        return self._scheduler.capacity(job)

    def _submit_wanted(self) -> None:
        ledger = self.ledger
        while not ledger.halt and time.monotonic() >= self._no_submits_before:
            if not (ledger.tally() + ledger.tally(Stage.REDUCER))[State.PENDING]:
                return
            job, num_halvings = current_job_config(ledger), self._num_halvings
            wanted = jobs_wanted(ledger, self._stage, job, self._room(job))
            has_submitted = wanted and all(self._submit(each, job) for each in wanted)
            if not has_submitted and self._num_halvings <= num_halvings:
                return

    def _submit(self, allocation: Allocation, job: Job) -> bool:
        """Record the intent, then submit. A job whose id is lost on the way can then be found again by its name."""
        ledger = self.ledger
        if ledger.was_cancelled_since(ledger.generation) or not ledger.add(allocation):
            return False
        load_inline_secrets(ledger.run)  # Each time, since a `resume` may have added one.
        try:
            job_id = self._scheduler.submit(allocation, job, bad_nodes.to_avoid(ledger))
            ledger.add(Submitted(allocation=allocation.number, job_id=job_id))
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
        # Without `scontrol`, such a refusal is the only way to learn of the site's MaxArraySize.
        is_alone = not ledger.working_allocations(self._stage)
        is_too_long = "Invalid job array" in message or (is_alone and SUBMIT_LIMIT.search(message))
        if is_too_long and (size := len(allocation.elements or ())) > 1:
            while (
                self._room(job) >= size
            ):  # The site's limit, or what other runs leave of it, is less than this.
                self._num_halvings += 1
            return
        self._num_halvings = max(0, self._num_halvings - 1)  # There may be more room after the wait.
        slurm = job.shape(allocation.stage).slurm
        if refusal_passes(message) and not self._can_never_submit(message, slurm):
            self._refusals = self._refusals or Backoff(_MIN_RETRY_S, _MAX_RETRY_S, share=0.5)
            self._no_submits_before = time.monotonic() + self._refusals.pause_s
            add_note(
                ledger.run, "queue", f"Slurm takes no more of your jobs for now, so some wait: {message}"
            )
        else:
            script = ledger.run.batch_script(allocation.number)
            fix = f"{fix_for_refusal(message)} {self._scheduler.site.describe_limits(slurm)}"
            self._halt(f"Slurm rejected {script}:\n{error}\n{fix}")

    def _can_never_submit(self, message: str, slurm: Slurm) -> bool:
        """Slurm refuses an account that may not submit at all in the same words as one whose queue is full."""
        if not OWN_SUBMIT_LIMIT.search(message):
            return False
        if (association := self._scheduler.site.association(slurm)) and not association.can_submit:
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
        slurm = current_job_config(self.ledger).shape(allocation.stage).slurm
        if fix := fix_for_pending(status.reason, asked(slurm, "partition")):
            limits = self._scheduler.site.describe_limits(slurm)
            self._halt(f"Slurm job {status.job_id} would wait for ever ({status.reason}). {fix} {limits}")
        return fix is not None

    def _halt(self, reason: str) -> None:
        self.ledger.add(
            Halt(generation=self.ledger.generation, reason=reason.strip(), exit_code=BadInput.exit_code)
        )
