"""A seat in an allocation, which trains one element after another. A job has one, or `elements_per_job`."""

import json
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from omegaconf.errors import OmegaConfBaseException

from rank_runtime.config.elements import REDUCER, element_label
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
)
from rank_runtime.record.evaluations import hand_back, release_weights
from rank_runtime.record.folder import RunFolderGone
from rank_runtime.record.ledger import PartialLedger, State, is_superseded
from rank_runtime.record.notes import add_note
from rank_runtime.s3.mirror import Mirror
from rank_runtime.s3.store import Store
from rank_runtime.supervisor.backends import Backend
from rank_runtime.supervisor.backlog import Backlog
from rank_runtime.supervisor.monitor import AttemptMonitor, StopRequest
from rank_runtime.supervisor.outcomes import account_for_writes, close_claim
from rank_runtime.supervisor.policy import cause_of
from rank_runtime.supervisor.slots import fork_server
from rank_runtime.supervisor.slots.channels import PythonCommand, Slots
from rank_runtime.supervisor.slots.share import SHARE_VARIABLE
from rank_runtime.supervisor.start_command import start_command
from rank_runtime.supervisor.working_folder import WorkingFolders


class Seat:
    """It shares nothing with its neighbours but the ledger's files, so that none can take another down."""

    def __init__(
        self,
        ledger: PartialLedger,
        allocation: Allocation,
        backend: Backend,
        elements: Sequence[int],
        number: int,
    ) -> None:
        self.has_left_work = False
        """True if it has given up while an element waits, which then needs another allocation."""
        self._ledger, self._allocation, self._backend, self._number = ledger, allocation, backend, number
        self._shape = current_job_config(ledger).shape(allocation.stage)
        self.stop_request = StopRequest(self._is_attempt_cancelled, self._shape.slurm.signal_lead_s)
        self.backlog = Backlog(ledger, allocation, elements)
        self._folders = WorkingFolders(
            ledger.run, reuses=len(elements) > 1 and backend.has_all_ranks_here(self._shape)
        )
        self._slots: Slots | None = None
        self._mirror: Mirror | None = None
        self._was_superseded = False
        self._element: int | None = None
        self._longest_element_s: float | None = None

    @property
    def must_end(self) -> bool:
        """True if the run was cancelled, or the allocation was taken for dead."""
        return self._is_cancelled() or self._was_declared_lost()

    def close(self) -> None:
        self.close_slots()
        self._folders.close()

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

    def run_backlog(self) -> bool:
        """Run pending elements. Returns True if no more can be started here, and False if it had to stop early."""
        for element in self.backlog.pending():
            if self._should_stop():
                return False
            if self._ledger.get(Retired, self._allocation.number):  # A neighbour has left work.
                break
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
                self.stop_request.receive(event["number"])
        has_lost_slots = self._slots and self._slots.are_lost
        if has_lost_slots and self._shape.num_seats > 1:
            self.close_slots()
        return bool(self.stop_request.signal or self.must_end or (has_lost_slots and self._slots))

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
            num_additions=len(ledger.run.additions),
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
        if ending is Ending.SUCCEEDED and ledger.run.facts.evaluates:
            hand_back(ledger.run, element)
        outcome = close_claim(ledger, claim, ending, cause, failure)
        if self._shape.mpi:  # MPI can be initialised only once per job step, so each attempt needs new slots.
            self.close_slots()
        _log(claim, _summary(outcome))
        if element in ledger.skipped and not self.stop_request.is_terminated:
            # The signal was meant for this element alone. Slots remember one, so the next gets new ones.
            self.close_slots()
            self.stop_request.clear()
            if outcome.action is Action.STOP:
                return None
        if outcome.action is Action.FINISH:
            self._folders.release(element)
            self._mark_finished_on_s3(element)
            if ledger.run.facts.evaluates:
                release_weights(ledger.run, element)
        # The job is well, so its slots alone were killed, as for their memory. A requeue would stop the neighbours.
        is_own_loss = ending is Ending.LOST and cause is Cause.NONE and self._shape.num_seats > 1
        return Action.RESTART if is_own_loss and outcome.action is Action.REQUEUE else outcome.action

    def _find_cause(self, claim: Claim, ending: Ending) -> tuple[Ending, Cause]:
        """Ask Slurm what it is doing to the job. Returns the ending, corrected if need be, and its cause."""
        is_script = claim.element != REDUCER and "script" in self._ledger.run.config
        cause = cause_of(
            self._backend.status() if is_script or ending is not Ending.SUCCEEDED else None, claim.restart
        )
        if ending is Ending.SUCCEEDED and cause is Cause.REQUEUE:
            ending = Ending.INTERRUPTED  # The script has requeued its own job, and then exited with 0.
        if is_script and cause is Cause.REQUEUE and self.stop_request.first_signal == signal.SIGUSR2:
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
            self.stop_request,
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
        if shape.num_seats > 1:
            variables[SHARE_VARIABLE] = json.dumps([self._number, shape.num_seats, shape.world_size])
        python = PythonCommand.of(self._ledger.run, self._allocation.stage, shape)
        return Slots(self._backend.open_channels(shape, python, variables), shape.world_size)

    def close_slots(self) -> None:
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
