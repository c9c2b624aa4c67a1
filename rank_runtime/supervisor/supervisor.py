"""The supervisor's main loop: claim an element, run its ranks, record the outcome, and claim the next.

One run, in order:

1. The batch script, through `tasks.batch_job`, calls `main.supervise`, which picks a `Backend` and calls `serve`.
2. `backlog` yields a pending element, and `_run_attempt` adds a `Claim` for it to the ledger.
3. `start_command` prepares the working folder and builds the "start" command. `slots.channels` lead to one
   `slots.slot` process per rank.
4. `monitor` has rank 0's slot reserve a port, and all slots start their ranks (`slots.rank_process`). It
   follows their events until every rank has exited. If one failed, `diagnosis` says which.
5. `outcomes.close_claim` asks `policy.decide` what comes next, and adds that `Outcome` to the ledger.

One preemption, in order:

1. Slurm signals the job. Whichever process gets the signal, it is recorded in the supervisor's `monitor.StopRequest`:
   a slot reports its own signals and its rank's as "signal" events.
2. `monitor` sends a "signal" command to every slot, and `slots.rank_process` signals the rank.
3. The ranks agree on a step, save a checkpoint and exit (`interruption`, `step_agreement` and `loop`, in
   `rank_runtime.loop`). `monitor` kills those that are still there at the request's deadline. That is an
   `Ending.INTERRUPTED`.
4. `_find_cause` asks Slurm for the job's status, which `policy.cause_of` reads as `Cause.PREEMPTION`.
5. `close_claim` records `Action.REQUEUE`. A preemption does not count against `max_restarts`.
6. `_give_up_allocation` closes the slots, `backends.SlurmJob` requeues the job unless Slurm is already doing
   so, and the supervisor exits.
7. Slurm runs the batch script again. The new supervisor closes any claim that the old one left open.
8. The first free supervisor, this one or another job's, claims the element. Its ranks load the checkpoint.
"""

import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from omegaconf.errors import OmegaConfBaseException

from rank_runtime.config.elements import REDUCER, Stage, element_label
from rank_runtime.errors import RepriseError
from rank_runtime.fence.walk import status_of
from rank_runtime.record.binding import current_job_config
from rank_runtime.record.entries import (
    Action,
    Allocation,
    Cause,
    Claim,
    Ended,
    Ending,
    Failure,
    Outcome,
    Retired,
    Started,
)
from rank_runtime.record.folder import RunFolderGone
from rank_runtime.record.ledger import Ledger, PartialLedger, State, add_note, is_superseded
from rank_runtime.s3.mirror import Mirror
from rank_runtime.s3.store import Store
from rank_runtime.supervisor.backends import Backend
from rank_runtime.supervisor.backlog import Backlog
from rank_runtime.supervisor.monitor import AttemptMonitor, StopRequest
from rank_runtime.supervisor.outcomes import account_for_writes, close_claim
from rank_runtime.supervisor.policy import cause_of
from rank_runtime.supervisor.slots import fork_server
from rank_runtime.supervisor.slots.channels import Slots
from rank_runtime.supervisor.start_command import start_command
from rank_runtime.supervisor.working_folder import WorkingFolders

_SLURM_TIMEOUT_S = 60


class Supervisor:
    """Runs the elements of one allocation, one attempt at a time."""

    def __init__(self, ledger: PartialLedger, allocation: Allocation, backend: Backend) -> None:
        self.has_left_work = False
        """True if it has retired while an element waits, which then needs another allocation."""
        self._ledger = ledger
        self._allocation = allocation
        self._backend = backend
        self._shape = current_job_config(ledger).shape(allocation.stage)
        self._stop_request = StopRequest(self._is_attempt_cancelled, self._shape.slurm.signal_lead_s)
        self._backlog = Backlog(ledger, allocation, elements := self._eligible_elements())
        self._folders = WorkingFolders(
            ledger.run, reuses=len(elements) > 1 and backend.has_all_ranks_here(self._shape)
        )
        self._slots: Slots | None = None
        self._mirror: Mirror | None = None
        self._was_superseded = False
        self._element: int | None = None
        self._longest_element_s: float | None = None

    def _eligible_elements(self) -> Sequence[int]:
        if self._allocation.stage is Stage.REDUCER:
            # A satisfied Slurm dependency does not prove that the array succeeded.
            return [REDUCER] if Ledger(self._ledger.run).array_has_succeeded else []
        return self._allocation.elements or self._ledger.run.elements

    def serve(self) -> None:
        """Run elements until none is left or the allocation has to stop. Call it once, in the main thread."""
        number = self._allocation.number
        self._stop_request.listen()
        if self._ledger.get(Ended, number) or self._ledger.get(Retired, number):
            return
        self._ledger.add(Started(allocation=number, restart=self._backend.restart, nodes=self._backend.nodes))
        self._close_claims_of_earlier_starts()
        try:
            while not self._run_backlog():  # It was stopped with work left.
                if self._is_cancelled() or self._was_declared_lost() or self._give_up_allocation():
                    return
        finally:
            self._close_slots()
            self._folders.close()
        self._ledger.add(Retired(allocation=number))

    def _is_cancelled(self) -> bool:
        return self._ledger.was_cancelled_since(self._allocation.generation)

    def _is_attempt_cancelled(self) -> bool:
        self._ledger.refresh()
        return self._element in self._ledger.skipped or self._is_cancelled()

    def _was_declared_lost(self) -> bool:
        """True if another process has recorded this allocation as ended, or has closed one of its claims."""
        return self._was_superseded or self._ledger.get(Ended, self._allocation.number) is not None

    def _is_out_of_space(self) -> bool:
        return bool(self._ledger.halt and self._ledger.halt.is_out_of_space)

    def _close_claims_of_earlier_starts(self) -> None:
        """Close the claims that this job left open when Slurm killed and requeued it."""
        for element in self._backlog.running() if self._backend.restart else ():
            self._ledger.load_element(element)
        for claim in self._ledger.open_claims():
            if claim.allocation == self._allocation.number and claim.restart < self._backend.restart:
                close_claim(self._ledger, claim, Ending.LOST, Cause.REQUEUE, None)

    def _run_backlog(self) -> bool:
        """Run pending elements. Returns True if no more can be started here, and False if it had to stop early."""
        for element in self._backlog.pending():
            if self._should_stop():
                return False
            if not self._has_time_for_another() or self._is_out_of_space():
                self.has_left_work = True
                break
            began = time.monotonic()
            while (action := self._run_attempt(element)) is Action.RESTART:
                if self._should_stop():
                    return False
            if action in (Action.REQUEUE, Action.STOP):
                return False
            if action is Action.MOVE:
                self.has_left_work = True
                break
            if action is Action.FINISH:
                self._longest_element_s = max(self._longest_element_s or 0, time.monotonic() - began)
        return True

    def _should_stop(self) -> bool:
        for event in self._slots.events(0) if self._slots else ():
            if event["event"] == "signal":
                self._stop_request.receive(event["number"])
        has_lost_slots = self._slots and self._slots.are_lost
        return bool(
            self._stop_request.signal or self._is_cancelled() or has_lost_slots or self._was_declared_lost()
        )

    def _has_time_for_another(self) -> bool:
        if self._longest_element_s is None:
            return True
        return self._backend.seconds_left() > self._shape.slurm.signal_lead_s + self._longest_element_s

    def _run_attempt(self, element: int) -> Action | None:
        """Claim the element's next attempt, run it, record its outcome and return what to do next.

        Returns None if another supervisor claimed the attempt first, or the user has cancelled the element.
        """
        ledger = self._ledger
        claim = Claim(
            element=element,
            attempt=ledger.num_attempts(element),
            allocation=self._allocation.number,
            restart=self._backend.restart,
            log_offset=log.st_size if (log := status_of(str(ledger.run.log_of(self._allocation)))) else 0,
        )
        if ledger.state(element) is not State.PENDING or not ledger.add(claim):
            return None
        _log(claim, "starting")
        self._element = element
        # This tells the Dask worker which attempt is running.
        with suppress(OSError), ledger.run.claims_file(claim.allocation).open("a") as claims:
            print(element, claim.attempt, file=claims)
        ending, failure = self._run_ranks(claim)
        if ledger.run.is_gone:
            raise RunFolderGone(ledger.run.root)
        if is_superseded(ledger.run, *claim.key):
            _log(claim, "taken for dead meanwhile, so its ranks stop")
            self._was_superseded = True
            return Action.STOP
        ending, cause = self._find_cause(claim, ending)
        ending, failure = account_for_writes(ledger, claim, ending, failure)
        outcome = close_claim(ledger, claim, ending, cause, failure)
        if self._shape.mpi:  # MPI can be initialised only once per job step, so each attempt needs new slots.
            self._close_slots()
        _log(claim, _summary(outcome))
        if element in ledger.skipped and not self._stop_request.is_terminated:
            # The signal was meant for this element alone. Slots remember one, so the next gets new ones.
            self._close_slots()
            self._stop_request.clear()
            if outcome.action is Action.STOP:
                return None
        if outcome.action is Action.FINISH:
            self._folders.release(element)
            self._mark_finished_on_s3(element)
        return outcome.action

    def _find_cause(self, claim: Claim, ending: Ending) -> tuple[Ending, Cause]:
        """Ask Slurm what it is doing to the job. Returns the ending, corrected if need be, and its cause."""
        is_script = claim.element != REDUCER and "script" in self._ledger.run.config
        cause = cause_of(
            self._backend.status() if is_script or ending is not Ending.SUCCEEDED else None, claim.restart
        )
        if ending is Ending.SUCCEEDED and cause is Cause.REQUEUE:
            ending = Ending.INTERRUPTED  # The script has requeued its own job, and then exited with 0.
        if is_script and cause is Cause.REQUEUE and self._stop_request.first_signal == signal.SIGUSR2:
            cause = Cause.TIME_LIMIT  # Unlike a requeue, this counts towards the tries without progress.
        return ending, cause

    def _mark_finished_on_s3(self, element: int) -> None:
        run = self._ledger.run
        try:
            if run.facts.record:
                self._mirror = self._mirror or Mirror(
                    run, Store(current_job_config(self._ledger).store.credentials)
                )
                self._mirror.mark_finished(element)
        except (RepriseError, OSError) as error:
            add_note(run, "store", f"An upload failed. `reprise sync` repairs it. {error}")

    def _run_ranks(self, claim: Claim) -> tuple[Ending, Failure | None]:
        """Start the attempt's ranks, and wait until they have ended."""
        try:
            command = start_command(
                self._ledger, claim, self._backend, self._folders, lane=self._allocation.lane
            )
        except (OSError, OmegaConfBaseException) as error:
            return Ending.REFUSED, Failure(f"could not start: {str(error).splitlines()[0]}")
        self._slots = self._slots or self._open_slots(command)
        return AttemptMonitor(
            self._slots,
            self._backend,
            self._ledger.run.attempt(*claim.key),
            self._stop_request,
            current_job_config(self._ledger, claim.element).recovery.hang_timeout_s,
            partial(is_superseded, self._ledger.run, *claim.key),
        ).run(command)

    def _open_slots(self, first_command: dict[str, Any]) -> Slots:
        shape = self._shape
        needed = {
            "boto3": self._ledger.run.facts.record,
            "wandb": current_job_config(self._ledger).wandb is not None,
        }
        is_warm = shape.warm and not shape.rank_prefix
        modules = [*(module for module, is_needed in needed.items() if is_needed), *shape.preload]
        variables = fork_server.warm_up_variables(first_command, modules) if is_warm else {}
        return Slots(self._backend.open_channels(shape, variables), shape.world_size)

    def _give_up_allocation(self) -> bool:
        """Requeue the job after a stop, and return True. With no queue it returns False, and work goes on here."""
        self._close_slots()
        is_terminated = self._stop_request.is_terminated
        if self._backend.requeue(timeout_s=0 if is_terminated else _SLURM_TIMEOUT_S) or is_terminated:
            return True
        self._stop_request.clear()
        return False

    def _close_slots(self) -> None:
        if self._slots:
            self._slots.close()
        self._slots = None


def _summary(outcome: Outcome) -> str:
    cause = "" if outcome.cause is Cause.NONE else f" ({outcome.cause})"
    failure = f": {outcome.failure.headline}" if outcome.failure else ""
    return f"{outcome.ending}{cause}, so {outcome.action}{failure}"


def _log(claim: Claim, text: str) -> None:
    line = f"{element_label(claim.element)}, attempt {claim.attempt}: {text}"
    with suppress(OSError):  # The log may be on a disk that is full.
        print(time.strftime("%F %T"), line, flush=True)
