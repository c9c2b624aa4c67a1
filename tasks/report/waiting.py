"""Showing the elements that wait, and why, before any task runs for them."""

import time
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from prefect.states import Pending

from rank_runtime.record.ledger import Ledger, State
from rank_runtime.slurm.commands import JobStatus
from tasks.report.elements import SNAPSHOT_STEP, element_step, element_title, train_element
from tasks.steps import set_step_state

_MOST_SHOWN = 50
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
        queued = ((ledger.allocation(number), job) for number, job in jobs.items() if job.state == "PENDING")
        job_for = {
            each.elements[0] if each.elements else None: job for each, job in queued if not each.for_reducer
        }
        if not job_for:  # They wait only for their turn in a job that runs.
            return
        for element in islice(
            (each for each in run.elements if ledger.state(each) is State.PENDING), _MOST_SHOWN
        ):
            job = job_for.get(element) or job_for.get(None)
            news = (
                ledger.num_attempts(element),
                f"Slurm job {job.job_id} is queued: {job.reason}" if job else "",
            )
            if job and news != self._shown.get(element):
                self._shown[element] = news
                name = "Requeued" if news[0] else "Queued"
                state: Any = Pending(name=name, message=news[1], timestamp=datetime.fromtimestamp(as_of, UTC))
                title = element_title(run, element)
                set_step_state(
                    element_step(run, element), train_element, state, title=title, after=[SNAPSHOT_STEP]
                )
