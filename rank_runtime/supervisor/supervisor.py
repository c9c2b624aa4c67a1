"""The supervisor's main loop: claim an element, run its ranks, record the outcome, and claim the next.

One run, in order:

1. The batch script, through `tasks.batch_job`, calls `main.supervise`, which picks a `Backend` and calls `serve`.
2. In each `seat`, `backlog` yields a pending element, and `_run_attempt` adds a `Claim` for it to the ledger.
3. `start_command` prepares the working folder and builds the "start" command. `slots.channels` lead to one
   `slots.slot` process per rank.
4. `monitor` has rank 0's slot reserve a port, and all slots start their ranks (`slots.rank_process`). It
   follows their events until every rank has exited. If one failed, `diagnosis` says which.
5. `outcomes.close_claim` asks `policy.decide` what comes next, and adds that `Outcome` to the ledger.

One preemption, in order:

1. Slurm signals the job. Whichever process gets the signal, it is recorded in a seat's `monitor.StopRequest`:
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
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

from rank_runtime import signals
from rank_runtime.backoff import Backoff
from rank_runtime.config.elements import REDUCER, Stage
from rank_runtime.record.binding import current_job_config
from rank_runtime.record.entries import Allocation, Cause, Ended, Ending, Retired, Started
from rank_runtime.record.ledger import Ledger, PartialLedger
from rank_runtime.supervisor.backends import Backend
from rank_runtime.supervisor.outcomes import close_claim
from rank_runtime.supervisor.seat import Seat

_SLURM_TIMEOUT_S = 60


class Supervisor:
    """Serves one allocation: it runs its seats, and gives it up or retires it when they are done."""

    def __init__(self, ledger: PartialLedger, allocation: Allocation, backend: Backend) -> None:
        self._ledger, self._allocation, self._backend = ledger, allocation, backend
        self._is_terminated = False
        """True if the supervisor itself got SIGTERM or SIGINT, so it is about to be killed."""
        elements, num_seats = (
            self._eligible_elements(),
            current_job_config(ledger).shape(allocation.stage).num_seats,
        )
        views = (
            [PartialLedger(ledger.run, allocation.submission, allocation.number) for _ in range(num_seats)]
            if num_seats > 1
            else [ledger]
        )
        self._seats = [Seat(view, allocation, backend, elements, number) for number, view in enumerate(views)]

    @property
    def has_left_work(self) -> bool:
        """True if it has retired while an element waits, which then needs another allocation."""
        return any(seat.has_left_work for seat in self._seats)

    def _eligible_elements(self) -> Sequence[int]:
        if self._allocation.stage is Stage.REDUCER:
            # A satisfied Slurm dependency does not prove that the array succeeded.
            return [REDUCER] if Ledger(self._ledger.run).array_has_succeeded else []
        return self._allocation.elements or self._ledger.run.elements

    def serve(self) -> None:
        """Run elements until none is left or the allocation has to stop. Call it once, in the main thread."""
        number = self._allocation.number
        for each in signals.STOP_SIGNALS:
            signal.signal(each, self._on_signal)
        if self._ledger.get(Ended, number) or self._ledger.get(Retired, number):
            return
        self._ledger.add(Started(allocation=number, restart=self._backend.restart, nodes=self._backend.nodes))
        self._close_claims_of_earlier_starts()
        try:
            while not self._run_seats():  # It was stopped with work left.
                if any(seat.must_end for seat in self._seats) or self._give_up_allocation():
                    return
        finally:
            for seat in self._seats:
                seat.close()
        self._ledger.add(Retired(allocation=number))

    def _on_signal(self, number: int, _frame: object) -> None:
        self._is_terminated |= number in signals.TERMINATING
        for seat in self._seats:
            seat.stop_request.is_terminated = self._is_terminated
            seat.stop_request.receive(number)

    def _close_claims_of_earlier_starts(self) -> None:
        """Close the claims that this job left open when Slurm killed and requeued it."""
        for element in self._seats[0].backlog.running() if self._backend.restart else ():
            self._ledger.load_element(element)
        for claim in self._ledger.open_claims():
            if claim.allocation == self._allocation.number and claim.restart < self._backend.restart:
                close_claim(self._ledger, claim, Ending.LOST, Cause.REQUEUE, None)

    def _run_seats(self) -> bool:
        """Returns True if no more can be started here, and False if a seat had to stop, which stops them all."""
        if len(self._seats) == 1:
            return self._seats[0].run_backlog()
        is_stopped, idle, looks = False, list[Seat](), Backoff(0.5, 15)
        with ThreadPoolExecutor(len(self._seats)) as pool:
            busy = {pool.submit(seat.run_backlog): seat for seat in self._seats}
            while busy:
                done = wait(busy, looks.pause_s, FIRST_COMPLETED).done
                for future in done:
                    idle.append(seat := busy.pop(future))
                    if not is_stopped and (is_stopped := bool(future.exception()) or not future.result()):
                        for other in busy.values():
                            other.stop_request.receive(seat.stop_request.signal or signal.SIGTERM)
                    future.result()
                if self.has_left_work:  # So that the element need not wait for its neighbours to end.
                    self._ledger.add(Retired(allocation=self._allocation.number))
                elif not done and not is_stopped:  # Elements may have been added, or given up by another job.
                    busy |= {pool.submit(seat.run_backlog): seat for seat in idle}
                    idle.clear()
        return not is_stopped

    def _give_up_allocation(self) -> bool:
        """Requeue the job after a stop, and return True. With no queue it returns False, and work goes on here."""
        for seat in self._seats:
            seat.close_slots()
        if (
            self._backend.requeue(timeout_s=0 if self._is_terminated else _SLURM_TIMEOUT_S)
            or self._is_terminated
        ):
            return True
        for seat in self._seats:
            seat.stop_request.clear()
        return False
