"""Agreeing on a step boundary at which all ranks meet, at no cost to the steps between.

A thread in each rank asks the others a few times a second whether anyone wants a meeting. If so, every rank
holds at its next boundary for as long as it takes to find the furthest one, and that is where they meet.
"""

import threading
from collections.abc import Callable

from rank_runtime.tracking.heartbeat_writer import HeartbeatWriter
from rank_runtime.training.exchange import Exchange

_POLL_EVERY_S = 0.25


class StepAgreement:
    def __init__(
        self,
        exchange: Exchange,
        wants_one: Callable[[], bool],
        first_boundary: int,
        heartbeat_writer: HeartbeatWriter,
        on_overtaken: Callable[[int, bool], None],
    ) -> None:
        """`on_overtaken` hears that another rank has the step at which this one ends, and whether that rank waits."""
        self._on_overtaken = on_overtaken
        self._num_steps_known = first_boundary
        self._ends_at: int | None = None
        self._heartbeat_writer = heartbeat_writer
        self._exchange = exchange
        self._wants_one = wants_one
        self._next_boundary = first_boundary
        self._agreed: set[int] = set()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._is_requested = False
        self._is_deciding = False
        self._has_ended = False
        self._is_leaving = threading.Event()
        self._thread = threading.Thread(target=self._keep_asking, name="reprise-step-agreement", daemon=True)
        if exchange.world_size > 1:
            self._thread.start()

    def is_due(self, boundary: int, *, is_last: bool) -> bool:
        """Call at every boundary, in order. All ranks get the same answer."""
        with self._lock:
            while self._is_deciding:
                self._changed.wait()
            self._next_boundary = boundary + 1
            if is_last:
                self._ends_at = boundary
            else:
                self._num_steps_known = boundary + 1
            if boundary in self._agreed:
                self._agreed.remove(boundary)
                return True
        return self._exchange.world_size == 1 and self._wants_one()

    def request(self) -> None:
        """Returns once a boundary is agreed."""
        with self._changed:
            if self._exchange.world_size == 1:
                self._agreed.add(self._next_boundary)
                return
            self._is_requested = True
            self._changed.wait_for(lambda: not self._is_requested or self._has_ended)

    def close(self) -> None:
        self._is_leaving.set()
        if self._thread.is_alive():
            self._thread.join(timeout=4 * _POLL_EVERY_S)

    def _keep_asking(self) -> None:
        try:
            while True:
                is_leaving = self._is_leaving.wait(_POLL_EVERY_S)
                # The ranks ask at the same moments, which also shows whom the others are waiting for.
                mine = self._heartbeat_writer.num_collectives()
                wanted, anyone_leaves, furthest, most_steps = self._exchange.all_reduce_max(
                    self._is_requested or self._wants_one(), is_leaving, mine, self._num_steps_known
                )
                self._heartbeat_writer.record_lag(mine, furthest)
                if self._ends_at is not None and most_steps > self._ends_at:
                    self._on_overtaken(self._ends_at, furthest > self._heartbeat_writer.num_collectives())
                if anyone_leaves:
                    return
                if wanted:
                    self._decide()
        except RuntimeError:
            pass  # A peer has died. Its slot reports that.
        finally:
            with self._changed:
                self._is_deciding, self._has_ended = False, True
                self._changed.notify_all()

    def _decide(self) -> None:
        with self._changed:
            self._is_deciding = True
            mine, serves_request = self._next_boundary, self._is_requested
        (furthest,) = self._exchange.all_reduce_max(mine)
        with self._changed:
            self._agreed.add(furthest)
            self._is_deciding = False
            self._is_requested &= not serves_request
            self._changed.notify_all()
