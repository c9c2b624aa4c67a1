"""Seeing to it that each allocation has a follower: on its Dask worker where possible, else in the flow."""

import contextvars
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from prefect_reprise.flows.elements import Reported, follow_allocation
from prefect_reprise.tasks.launch.dask_worker import HEAD_START_S, worker_name
from rank_runtime.record.entries import Ended
from rank_runtime.record.ledger import Ledger, add_note

if TYPE_CHECKING:
    from prefect_reprise.tasks.launch.dask_cluster import DaskLauncher

_WORKER_TIMEOUT_S = HEAD_START_S + 60


class Followers:
    def __init__(self, ledger: Ledger, dask: "DaskLauncher | None") -> None:
        self._ledger = ledger
        self._dask = dask
        self._stop = threading.Event()
        self._seen: set[int] = set()
        self._on_workers: dict[int, Any] = {}
        self._in_flow: list[Future[Reported]] = []
        self._threads = ThreadPoolExecutor(max_workers=sys.maxsize, thread_name_prefix="follower")
        self._last_fine: dict[int, float] = {}
        self._ever_connected: set[int] = set()
        self._reported: Reported = set()

    def look_after(self) -> None:
        for allocation in self._ledger.unended_allocations():
            number = allocation.number
            if number not in self._seen and not allocation.for_reducer and self._ledger.claims_of(number):
                self._seen.add(number)
                if self._dask:
                    self._on_workers[number] = self._dask.follow(number)
                else:
                    self._follow_in_flow(number)
        if self._dask:
            self._look_after_workers(self._dask)

    def finish(self) -> Reported:
        self.stop()
        for future in self._in_flow:
            if not future.exception():
                self._reported.update(future.result())
        return self._reported

    def stop(self) -> None:
        self._stop.set()

    def _follow_in_flow(self, number: int) -> None:
        submission = self._ledger.allocation(number).submission
        in_this_flow = contextvars.copy_context().run
        self._in_flow.append(
            self._threads.submit(
                in_this_flow, follow_allocation, self._ledger.run, submission, number, self._stop
            )
        )

    def _look_after_workers(self, dask: "DaskLauncher") -> None:
        connected = dask.connected()
        busy = {claim.allocation for claim in self._ledger.open_claims()}
        for number, future in list(self._on_workers.items()):
            if worker_name(number) in connected:
                self._ever_connected.add(number)
            if worker_name(number) in connected or number not in busy:
                self._last_fine.pop(number, None)
            is_overdue = (
                time.monotonic() - self._last_fine.setdefault(number, time.monotonic()) > _WORKER_TIMEOUT_S
            )
            if is_overdue and number not in self._ever_connected:
                self._warn(f"Compute nodes cannot reach the Dask scheduler at {dask.address}")
            if future.done() or is_overdue or self._ledger.get(Ended, number):
                del self._on_workers[number]
                if not self._take_result(future, dask):
                    self._follow_in_flow(number)
                future.release()  # While it is held, Dask would run it again after losing the worker.
        wanted = {worker_name(number) for number in self._on_workers}
        known = {worker_name(number) for number in self._seen}
        for name in (connected.keys() & known) - wanted:
            dask.dismiss(connected[name])

    def _take_result(self, future: Any, dask: "DaskLauncher") -> bool:
        if (
            future.status == "error"
        ):  # Prefect's engine asks the server for its version before the task starts.
            self._warn(f"Compute nodes cannot reach Prefect at {dask.api_url}")
        with suppress(OSError, TimeoutError):  # The worker may have gone with the result.
            if future.status == "finished" and (state := future.result(timeout=5)).is_completed():
                self._reported.update(state.result())
                return True
        return False

    def _warn(self, problem: str) -> None:
        add_note(self._ledger.run, "route", f"{problem}. Training goes on, and the flow reports for them.")
