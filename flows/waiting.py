"""Showing where elements stand before any task runs for them."""

import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from prefect.states import Pending, Running

from prefect_reprise.flows.elements import SNAPSHOT_STEP, element_step, element_title, train_element
from prefect_reprise.flows.step import set_step_state
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.slurm.commands import JobStatus

News = tuple[int, Callable[..., Any], str, str]
"""An element, and its state's kind, name and message."""
_MAX_SHOWN = 50
_LOOK_EVERY_S = 2


class Waiting:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._shown: dict[int, tuple[int, str]] = {}
        self._look_at = time.monotonic() + _LOOK_EVERY_S

    def show(self, jobs: dict[int, JobStatus], *, as_of: float) -> None:
        """States carry the time of the ledger's view, so a task that has started since then wins."""
        ledger, run = self._ledger, self._ledger.run
        if time.monotonic() < self._look_at:
            return
        self._look_at = time.monotonic() + _LOOK_EVERY_S
        for element, kind, name, message in [*self._running(), *self._queued(jobs)]:
            if (news := (ledger.num_attempts(element), message)) != self._shown.get(element):
                self._shown[element] = news
                state: Any = kind(name=name, message=message, timestamp=datetime.fromtimestamp(as_of, UTC))
                title = element_title(run, element)
                set_step_state(
                    element_step(run, element), train_element, state, title=title, after=[SNAPSHOT_STEP]
                )

    def _running(self) -> Iterator[News]:
        """A job's Dask worker starts later than its ranks."""
        for claim in (
            self._ledger.open_claims()[:_MAX_SHOWN] if self._ledger.run.facts.launcher == "dask" else ()
        ):
            yield claim.element, Running, "Running", f"in Slurm job {self._ledger.job_id(claim.allocation)}"

    def _queued(self, jobs: dict[int, JobStatus]) -> Iterator[News]:
        ledger = self._ledger
        queued = ((ledger.allocation(number), job) for number, job in jobs.items() if job.state == "PENDING")
        job_for = {
            each.elements[0] if each.elements else None: job for each, job in queued if not each.for_reducer
        }
        waiting = (each for each in ledger.run.elements if ledger.state(each) is State.PENDING)
        for element in islice(waiting, _MAX_SHOWN if job_for else 0):
            if job := job_for.get(element) or job_for.get(None):
                name = "Requeued" if ledger.num_attempts(element) else "Queued"
                yield element, Pending, name, f"Slurm job {job.job_id} is queued: {job.reason}"
