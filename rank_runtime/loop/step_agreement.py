"""The protocol by which all ranks pick one step boundary to act at, without a collective in every step.

Signals, timers and `rt.stop()` reach the ranks at different steps, and a rank that saved or stopped alone would
hang the others. So a thread in each rank polls the others a few times a second. If any rank wants to act, each
pauses at its next boundary until the furthest of those boundaries is known, and that is the agreed one.
"""

import threading
from collections.abc import Callable

from rank_runtime.distributed.exchange import Exchange
from rank_runtime.loop.shutdown import AGREEMENT_THREAD
from rank_runtime.tracking.heartbeat_writer import HeartbeatWriter

_POLL_EVERY_S = 0.25


class StepAgreement:
    """One rank's side of the protocol. Every rank creates one when its loop starts."""

    def __init__(
        self,
        exchange: Exchange,
        is_wanted: Callable[[], bool],
        first_boundary: int,
        heartbeat_writer: HeartbeatWriter,
        on_longer_peer: Callable[[int, bool], None],
    ) -> None:
        """Start polling. Both callbacks may be called from the polling thread.

        `is_wanted` returns whether this rank wants to act. `on_longer_peer` is called if another rank has a step
        beyond this rank's last. It gets this rank's last boundary, and whether that rank waits in a collective.
        """
        self._on_longer_peer = on_longer_peer
        self._num_steps_known = first_boundary
        self._ends_at: int | None = None
        self._heartbeat_writer = heartbeat_writer
        self._exchange = exchange
        self._is_wanted = is_wanted
        self._next_boundary = first_boundary
        self._agreed: set[int] = set()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._is_requested = False
        self._is_deciding = False
        self._has_ended = False
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._poll, name=AGREEMENT_THREAD, daemon=True)
        if exchange.world_size > 1:
            self._thread.start()

    def is_due(self, boundary: int, *, is_last: bool) -> bool:
        """Return whether the ranks have agreed on `boundary`. Call it at each one; all ranks get the same answer."""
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
        return self._exchange.world_size == 1 and self._is_wanted()

    def request(self) -> None:
        """Ask for a boundary, and block until the ranks have agreed on one or the polling has ended."""
        with self._changed:
            if self._exchange.world_size == 1:
                self._agreed.add(self._next_boundary)
                return
            self._is_requested = True
            self._changed.wait_for(lambda: not self._is_requested or self._has_ended)

    def close(self) -> None:
        """End the polling on all ranks."""
        self._is_closing.set()
        if self._thread.is_alive():
            self._thread.join(timeout=4 * _POLL_EVERY_S)

    def _poll(self) -> None:
        try:
            while True:
                is_closing = self._is_closing.wait(_POLL_EVERY_S)
                # The ranks poll at the same moments, so their counts also show which rank is the slowest.
                mine = self._heartbeat_writer.num_collectives()
                wanted, anyone_closes, furthest, most_steps = self._exchange.all_reduce_max(
                    self._is_requested or self._is_wanted(), is_closing, mine, self._num_steps_known
                )
                self._heartbeat_writer.record_lag(mine, furthest)
                if self._ends_at is not None and most_steps > self._ends_at:
                    self._on_longer_peer(self._ends_at, furthest > self._heartbeat_writer.num_collectives())
                if anyone_closes:
                    return
                if wanted:
                    self._agree_on_boundary()
        except RuntimeError:
            pass  # A peer has died. Its slot reports that.
        finally:
            with self._changed:
                self._is_deciding, self._has_ended = False, True
                self._changed.notify_all()

    def _agree_on_boundary(self) -> None:
        with self._changed:
            self._is_deciding = True
            mine, serves_request = self._next_boundary, self._is_requested
        (furthest,) = self._exchange.all_reduce_max(mine)
        with self._changed:
            self._agreed.add(furthest)
            self._is_deciding = False
            self._is_requested &= not serves_request
            self._changed.notify_all()
