"""Monitoring the ranks of one attempt until all have exited, and the request that they stop."""

import math
import signal
import time
from collections.abc import Callable
from typing import Any

from rank_runtime import signals
from rank_runtime.backoff import Backoff
from rank_runtime.record.entries import Ending, Failure
from rank_runtime.record.folder import AttemptFolder
from rank_runtime.record.heartbeat import TIME_TO_EXIT_S, Heartbeat
from rank_runtime.supervisor.backends import Backend
from rank_runtime.supervisor.diagnosis import (
    ExitEvent,
    Inspection,
    first_failure,
    is_secondary_failure,
    stall_failure,
)
from rank_runtime.supervisor.slots.channels import Slots

_TIME_TO_REQUEUE_S = 5


_POLL_EVERY_S = 0.2
_EXIT_WAIT_S = 5
_MAX_LEDGER_PAUSE_S = 15
_SUSPENDED_AFTER_S = 3
_STACK_WAIT_S = 2
_LAST_ROWS_WAIT_S = 2
_SLOT_TIMEOUT_S = 60


class StopRequest:
    """A seat's record of a stop signal, and the deadline by which the ranks must have saved."""

    def __init__(self, is_cancelled: Callable[[], bool], lead_s: float) -> None:
        self.signal: int | None = None
        """The signal to forward to the ranks, or None if no stop was requested."""
        self.first_signal: int | None = None
        self.is_terminated = False
        """True if the supervisor itself got SIGTERM or SIGINT, so it is about to be killed."""
        self._is_cancelled = is_cancelled
        self._time_to_save_s = max(lead_s - _TIME_TO_REQUEUE_S, lead_s / 2)
        self._deadline = math.inf
        # A cancel usually comes with a signal, so it need not be quick.
        self._cancel_checks = Backoff(0.5, 15)
        self.is_cancel = False

    def receive(self, number: int) -> None:
        """Record a signal, whichever process got it. The first one sets the deadline."""
        self.first_signal = self.first_signal or number
        if self.signal not in signals.TERMINATING:
            self.signal = number
        self._deadline = min(self._deadline, time.monotonic() + self._time_to_save_s)

    def poll_for_cancel(self) -> None:
        """Treat a cancel in the ledger as SIGTERM. It limits its own rate, so it may be called often."""
        if self._cancel_checks.is_due() and self._is_cancelled():
            self.is_cancel = True
            self.receive(signal.SIGTERM)

    @property
    def is_overdue(self) -> bool:
        """True once the ranks' time to save has run out."""
        return time.monotonic() > self._deadline

    def clear(self) -> None:
        """Forget the request, so that work can continue in the same allocation."""
        self.signal, self.first_signal, self._deadline = None, None, math.inf
        self.is_cancel = False


class AttemptMonitor:
    """Reads the slots' events during one attempt, forwards stop signals, and detects crashes and stalls."""

    def __init__(
        self,
        slots: Slots,
        backend: Backend,
        folder: AttemptFolder,
        stop_request: StopRequest,
        hang_timeout_s: float | None,
        is_superseded: Callable[[], bool],
    ) -> None:
        self._is_superseded = is_superseded
        self._slots = slots
        self._backend = backend
        self._folder = folder
        self._stop_request = stop_request
        self._hang_timeout_s = hang_timeout_s
        self._exits: dict[int, ExitEvent] = {}
        self._inspections: dict[int, Inspection] = {}
        self._monitored_ranks: set[int] = set()
        self._last_heartbeat_at = self._last_turn_at = time.monotonic()
        self._forwarded_signal: int | None = None
        self._rendezvous: dict[str, str] = {}

    def run(self, command: dict[str, Any]) -> tuple[Ending, Failure | None]:
        """Start the ranks, block until the attempt is over, kill those that remain, and return how it ended."""
        self._slots.send("reserve", **self._backend.rendezvous())
        self._wait_until(lambda: bool(self._rendezvous) or self._stop_request.is_overdue)
        if not self._rendezvous:
            return self._result(stall=None)
        self._slots.send("start", **command | {"env": command["env"] | self._rendezvous})
        self._forwarded_signal = None  # The slots had no ranks to pass it to.
        ledger_checks = Backoff(_POLL_EVERY_S, _MAX_LEDGER_PAUSE_S)
        self._wait_until(
            lambda: (
                self._has_failed()
                or self._is_stalled()
                or self._is_out_of_time()
                or (ledger_checks.is_due() and self._is_superseded())
            )
        )
        if self._is_superseded():
            self._slots.send("kill")
            return Ending.LOST, None
        stall = self._diagnose_stall() if self._is_stalled() and not self._has_failed() else None
        if not stall:
            self._wait_until(self._has_root_cause, _EXIT_WAIT_S)
        if self._stop_request.signal:  # The other ranks may still be writing their last rows.
            self._wait_for_exits(_LAST_ROWS_WAIT_S)
        self._slots.send("kill")
        # When Slurm is ending the job, it kills what is left, and waiting for a dead node only delays the requeue.
        self._wait_for_exits(_EXIT_WAIT_S if self._stop_request.is_terminated else _SLOT_TIMEOUT_S)
        return self._result(stall)

    def _result(self, stall: Failure | None) -> tuple[Ending, Failure | None]:
        unreported = sorted(set(range(self._slots.num_slots)) - self._exits.keys())
        if not unreported and all(exit.has_succeeded for exit in self._exits.values()):
            has_only_saved = any(exit.has_only_saved for exit in self._exits.values())
            return Ending.INTERRUPTED if has_only_saved else Ending.SUCCEEDED, None
        if unreported:
            self._slots.are_lost = True
        if self._stop_request.signal:
            return Ending.INTERRUPTED, None
        if unreported:
            ranks = ", ".join(map(str, unreported[:8]))
            return Ending.LOST, Failure(f"lost contact with rank {ranks}; the allocation's log may say why")
        if stall:
            return Ending.STALLED, stall
        return first_failure(self._exits.values(), self._folder)

    def _wait_for_exits(self, timeout_s: float) -> None:
        self._wait_until(lambda: False, timeout_s)

    def _wait_until(self, condition: Callable[[], bool], timeout_s: float = float("inf")) -> None:
        """Handle events until `condition` holds, the time is up, all ranks have exited or the slots are lost."""
        deadline = time.monotonic() + timeout_s
        while len(self._exits) < self._slots.num_slots and not self._slots.are_lost:
            if condition() or time.monotonic() >= deadline:
                return
            for event in self._slots.events(_POLL_EVERY_S):
                self._handle_event(event.pop("event"), event)
            # Under gang scheduling, Slurm suspends this process with the ranks. That time is no stall.
            last_turn_at, self._last_turn_at = self._last_turn_at, time.monotonic()
            if (gap_s := self._last_turn_at - last_turn_at) > _SUSPENDED_AFTER_S:
                self._last_heartbeat_at = min(self._last_heartbeat_at + gap_s, self._last_turn_at)
            self._stop_request.poll_for_cancel()
            if self._stop_request.signal != self._forwarded_signal:
                self._forwarded_signal = self._stop_request.signal
                self._slots.send("signal", number=self._forwarded_signal)

    def _handle_event(self, kind: str, event: dict[str, Any]) -> None:
        match kind:
            case "reserved":
                self._rendezvous = {"MASTER_ADDR": event["address"], "MASTER_PORT": str(event["port"])}
            case "signal":
                self._stop_request.receive(event["number"])
            case "beat":
                self._last_heartbeat_at = time.monotonic()
                (self._monitored_ranks.add if event["is_watched"] else self._monitored_ranks.discard)(
                    event["rank"]
                )
            case "inspected":
                heartbeat = Heartbeat(**event.pop("pulse"))
                self._inspections[event["rank"]] = Inspection(heartbeat=heartbeat, **event)
            case "exit":
                self._exits[event["rank"]] = ExitEvent(**event)
                self._monitored_ranks.discard(event["rank"])
                if event["rank"] == 0:
                    self._last_heartbeat_at = time.monotonic()

    def _is_out_of_time(self) -> bool:
        """After a cancel nothing presses, so ranks that are in their loop may take as long as their step does."""
        request = self._stop_request
        return request.is_overdue and not (request.is_cancel and self._monitored_ranks)

    def _has_failed(self) -> bool:
        # Rank 0 commits each checkpoint, so it must not be killed because another rank has saved and exited.
        return any(
            not exit.has_succeeded and (exit.rank == 0 or exit.ending != Ending.INTERRUPTED)
            for exit in self._exits.values()
        )

    def _has_root_cause(self) -> bool:
        """False while every failure so far is secondary, since the rank that caused them has yet to report."""
        failed = [exit for exit in self._exits.values() if not exit.has_succeeded]
        return not failed or not all(is_secondary_failure(exit, self._folder) for exit in failed)

    def _is_stalled(self) -> bool:
        # A heartbeat from any rank counts: the others may be waiting for it, as in an evaluation on rank 0.
        if not (self._monitored_ranks or 0 in self._exits) or self._hang_timeout_s is None:
            return False
        timeout_s = self._hang_timeout_s if self._monitored_ranks else self._hang_timeout_s + TIME_TO_EXIT_S
        if self._last_turn_at - self._last_heartbeat_at <= timeout_s:
            return False
        # The supervisor of an interactive job is outside it, and is not suspended with it.
        if (status := self._backend.status()) and status.state in ("SUSPENDED", "STOPPED"):
            self._last_heartbeat_at = self._last_turn_at
            return False
        return True

    def _diagnose_stall(self) -> Failure | None:
        """Have every rank dump its stack, and return a failure that names the stalled one."""
        assert self._hang_timeout_s is not None
        self._slots.send("inspect")
        num_slots = self._slots.num_slots
        self._wait_until(
            lambda: len(self._inspections.keys() | self._exits.keys()) == num_slots, _SLOT_TIMEOUT_S
        )
        self._wait_for_exits(_STACK_WAIT_S)
        if not self._inspections:
            return None
        return stall_failure(self._inspections.values(), self._folder, self._hang_timeout_s)
