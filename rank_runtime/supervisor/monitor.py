"""Watching the ranks of one attempt until none is left."""

import time
from collections.abc import Callable
from typing import Any

from rank_runtime.record.entries import Ending, Failure
from rank_runtime.record.folder import AttemptFolder
from rank_runtime.record.heartbeat import Heartbeat
from rank_runtime.supervisor.diagnosis import Exit, Inspection, first_failure, is_bystander, stalled_rank
from rank_runtime.supervisor.interruption import Interruption
from rank_runtime.supervisor.slots import Slots

_TICK_S = 0.2
_CULPRIT_WAIT_S = 5
_STACK_WAIT_S = 1
_LAST_ROWS_WAIT_S = 2
_SLOT_ANSWER_S = 60


class AttemptMonitor:
    def __init__(
        self,
        slots: Slots,
        folder: AttemptFolder,
        interruption: Interruption,
        hang_timeout_s: float | None,
        is_superseded: Callable[[], bool],
    ) -> None:
        self._is_superseded = is_superseded
        self._slots = slots
        self._folder = folder
        self._interruption = interruption
        self._hang_timeout_s = hang_timeout_s
        self._exits: dict[int, Exit] = {}
        self._inspections: dict[int, Inspection] = {}
        self._watched: set[int] = set()
        self._last_beat = time.monotonic()
        self._passed_on: int | None = None

    def until_the_end(self) -> tuple[Ending, Failure | None]:
        self._wait_until(
            lambda: (
                self._is_doomed()
                or self._is_stalled()
                or self._interruption.is_overdue
                or self._is_superseded()
            )
        )
        if self._is_superseded():
            self._slots.order("kill")
            return Ending.LOST, None
        stall = self._inspect() if self._is_stalled() and not self._is_doomed() else None
        if not stall:
            self._wait_until(self._knows_the_culprit, _CULPRIT_WAIT_S)
        if self._interruption.signal:
            self._wait_until(lambda: False, _LAST_ROWS_WAIT_S)
        self._slots.order("kill")
        # When Slurm is ending the job, it kills what is left, and waiting for a dead node only delays the requeue.
        self._wait_until(
            lambda: False, _CULPRIT_WAIT_S if self._interruption.is_terminated else _SLOT_ANSWER_S
        )
        return self._conclude(stall)

    def _conclude(self, stall: Failure | None) -> tuple[Ending, Failure | None]:
        silent = sorted(set(range(self._slots.num_slots)) - self._exits.keys())
        if not silent and all(exit.has_succeeded for exit in self._exits.values()):
            has_only_saved = any(exit.has_only_saved for exit in self._exits.values())
            return Ending.INTERRUPTED if has_only_saved else Ending.SUCCEEDED, None
        if silent:
            self._slots.are_lost = True
        if self._interruption.signal:
            return Ending.INTERRUPTED, None
        if silent:
            ranks = ", ".join(map(str, silent[:8]))
            return Ending.LOST, Failure(f"lost contact with rank {ranks}; the allocation's log may say why")
        if stall:
            return Ending.STALLED, stall
        return first_failure(self._exits.values(), self._folder)

    def _wait_until(self, condition: Callable[[], bool], timeout_s: float = float("inf")) -> None:
        """Also returns when there is nothing left to wait for."""
        deadline = time.monotonic() + timeout_s
        while len(self._exits) < self._slots.num_slots and not self._slots.are_lost:
            if condition() or time.monotonic() >= deadline:
                return
            for event in self._slots.events(_TICK_S):
                self._take_in(event.pop("event"), event)
            self._interruption.look_for_cancel()
            if self._interruption.signal != self._passed_on:
                self._passed_on = self._interruption.signal
                self._slots.order("signal", number=self._passed_on)

    def _take_in(self, kind: str, event: dict[str, Any]) -> None:
        match kind:
            case "signal":
                self._interruption.receive(event["number"])
            case "beat":
                self._last_beat = time.monotonic()
                (self._watched.add if event["is_watched"] else self._watched.discard)(event["rank"])
            case "inspected":
                self._inspections[event["rank"]] = Inspection(
                    heartbeat=Heartbeat(**event.pop("pulse")), **event
                )
            case "exit":
                self._exits[event["rank"]] = Exit(**event)
                self._watched.discard(event["rank"])

    def _is_doomed(self) -> bool:
        # Rank 0 completes every save, so the others' leaving is no reason to kill it.
        return any(
            not exit.has_succeeded and (exit.rank == 0 or exit.ending != Ending.INTERRUPTED)
            for exit in self._exits.values()
        )

    def _knows_the_culprit(self) -> bool:
        failed = [exit for exit in self._exits.values() if not exit.has_succeeded]
        return not failed or not all(is_bystander(exit, self._folder) for exit in failed)

    def _is_stalled(self) -> bool:
        # Any rank's beat counts: the others may rightly be waiting for it, as in an evaluation on rank 0.
        if not self._watched or self._hang_timeout_s is None:
            return False
        return time.monotonic() - self._last_beat > self._hang_timeout_s

    def _inspect(self) -> Failure | None:
        assert self._hang_timeout_s is not None
        self._slots.order("inspect")
        everyone = self._slots.num_slots
        self._wait_until(
            lambda: len(self._inspections.keys() | self._exits.keys()) == everyone, _SLOT_ANSWER_S
        )
        self._wait_until(lambda: False, _STACK_WAIT_S)
        if not self._inspections:
            return None
        return stalled_rank(self._inspections.values(), self._folder, self._hang_timeout_s)
