"""The flow's second loop, which gives each evaluation a job and a task while the first follows the training."""

import threading
from collections.abc import Sequence
from typing import Any

from prefect_reprise.flows.elements import run_elements
from prefect_reprise.flows.server import in_thread
from prefect_reprise.tasks.schedulers.slurm import scheduler_of
from rank_runtime.backoff import Backoff
from rank_runtime.config.elements import Stage
from rank_runtime.record.entries import Claim, Note
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State


class Evaluations:
    """It runs in a thread from its creation until `finish` or `abandon`."""

    def __init__(self, run: RunFolder, wait_for: Sequence[Any], seen: set[Claim | Note]) -> None:
        self._run, self._wait_for, self._seen = run, list(wait_for), seen
        self._states: list[Any] = []
        self._is_trained, self._is_abandoned = threading.Event(), threading.Event()
        self._thread = in_thread(self._serve)

    def _serve(self) -> None:
        ledger, backoff = Ledger(self._run), Backoff(0.5, 15)
        while not self._is_trained.wait(backoff.pause_s):
            ledger.refresh()
            if not ledger.halt and ledger.tally().keys() & {State.PENDING, State.RUNNING}:
                self._run_waiting()

    def _run_waiting(self) -> None:
        self._states += run_elements(
            scheduler_of(self._run), Stage.ARRAY, None, self._wait_for, self._seen, self._is_abandoned.is_set
        )

    def finish(self) -> list[Any]:
        """Wait for the last evaluation, and return the tasks' states."""
        self._is_trained.set()
        while (
            self._thread.is_alive()
        ):  # A signal may reach another thread, and is handled only between two waits.
            self._thread.join(0.2)
        self._run_waiting()
        return self._states

    def abandon(self) -> None:
        self._is_abandoned.set()
        self._is_trained.set()
