"""Elements as Prefect tasks. They only report: no element waits for its task, or stops with it."""

import math
import re
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, cast
from uuid import UUID

import httpx
from prefect import get_client, get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.client.schemas.filters import TaskRunFilter, TaskRunFilterId
from prefect.events.worker import EventsWorker
from prefect.exceptions import PrefectException
from prefect.logging.handlers import APILogWorker
from prefect.states import Cancelled, Failed, Pending

from prefect_reprise.flows.step import backdate_step, run_step, step, step_id
from prefect_reprise.tasks.status.summary import element_summary, failure_of, latest_heartbeat
from prefect_reprise.tasks.status.values import label_of
from rank_runtime.errors import RepriseError
from rank_runtime.record.entries import Action, Claim, Ended, Outcome, Retired
from rank_runtime.record.folder import RunFolder, element_label
from rank_runtime.record.ledger import Ledger, PartialLedger, State
from rank_runtime.record.logs import LogFollower

Reported = set[tuple[int, int]]
"""Elements whose tasks are over, each with the number of attempts that it had by then."""
SNAPSHOT_STEP = "snapshot code"
_TICK_S = 0.5
_MAX_LINES_A_TICK = 20
_PAGE = 200


def element_step(run: RunFolder, element: int) -> str:
    replay = run.facts.rerun and run.facts.rerun.replay
    return element_label(element) + (f", replay {replay}" if replay else "")


def element_title(run: RunFolder, element: int) -> str:
    label = label_of(run, element)
    return element_step(run, element) + (f" ({label})" if label else "")


class Progress:
    """A progress bar on the current task, once it has lasted long enough to need one."""

    def __init__(self, ledger: Ledger, element: int) -> None:
        self._ledger, self._element = ledger, element
        self._artifact: UUID | None = None
        self._shown = 0.0
        self._every_s = min(max(5, len(ledger.run.elements) / 20), 120)  # All of them ask the one server.
        self._look_at = time.monotonic() + self._every_s

    def catch_up(self, *, is_last: bool = False) -> None:
        if time.monotonic() < self._look_at and not (is_last and self._artifact):
            return
        heartbeat = latest_heartbeat(self._ledger, self._element)
        percent = (
            min(100.0, round(100 * (heartbeat.step or 0) / heartbeat.num_steps, 1))
            if heartbeat.num_steps
            else 0.0
        )
        with suppress(httpx.HTTPError, PrefectException):
            if self._artifact and percent != self._shown:
                update_progress_artifact(self._artifact, percent)
            elif not self._artifact and percent:
                self._artifact = cast(
                    UUID, create_progress_artifact(percent, description=element_label(self._element))
                )
            self._shown = percent
        self._look_at = time.monotonic() + self._every_s


class ElementLog:
    """Passes rank 0's output and each attempt's outcome to the current task's log."""

    def __init__(self, ledger: Ledger, element: int) -> None:
        self._ledger, self._element = ledger, element
        last = ledger.last_claim(element)
        claims = filter(None, (ledger.get(Claim, element, n) for n in range(ledger.num_attempts(element))))
        self._attempt = min(
            (each.attempt for each in claims if last and each.allocation == last.allocation), default=0
        )
        self._follow()

    def _follow(self) -> None:
        self._output = LogFollower(
            self._ledger.run.attempt(self._element, self._attempt).log(0), max_bytes=1 << 16
        )

    def catch_up(self) -> None:
        logger = get_run_logger()
        while True:
            outcome = self._ledger.get(Outcome, self._element, self._attempt)
            if lines := self._output.new_lines(is_finished=outcome is not None):
                skipped = len(lines) - _MAX_LINES_A_TICK
                gap = [f"[{skipped} or more lines left out; see `reprise logs`]"] if skipped > 0 else []
                logger.info("%s", "\n".join([*gap, *(line[:1000] for line in lines[-_MAX_LINES_A_TICK:])]))
            if outcome is None:
                return
            if outcome.action in (Action.RESTART, Action.REQUEUE):
                why = (
                    outcome.failure.headline
                    if outcome.failure
                    else f"{outcome.ending}, cause: {outcome.cause}"
                )
                logger.warning("%s; attempt %d ends with a %s", why, outcome.attempt, outcome.action)
            self._attempt += 1
            self._follow()


def task_state_of(ledger: Ledger, element: int) -> Any:
    if first := ledger.get(Claim, element, 0):
        is_over = ledger.state(element).is_final and ledger.outcomes(element)
        backdate_step(first.time, ledger.outcomes(element)[-1].time if is_over else None)
    if failure := failure_of(ledger, element):
        get_run_logger().error("%s\n%s", failure.headline, failure.detail)
        return Failed(message=failure.headline, data=RepriseError(failure.headline))
    if ledger.state(element) is State.SUCCEEDED:
        return element_summary(ledger, element)
    if ledger.is_cancelled or ledger.halt:
        return Cancelled(message=ledger.halt.reason if ledger.halt else "The run was cancelled.")
    return Pending(name="Requeued")


def _is_with(ledger: Ledger, element: int, allocation: int | None) -> bool:
    claim = ledger.last_claim(element)
    if claim is None or claim.allocation != allocation or ledger.get(Ended, allocation):
        return False
    outcome = ledger.get(Outcome, *claim.key)
    return outcome is None or outcome.action is Action.RESTART


@step
def train_element(ledger: Ledger, element: int, allocation: int | None, stop: threading.Event) -> Any:
    log, progress = ElementLog(ledger, element), Progress(ledger, element)
    while _is_with(ledger, element, allocation) and not stop.wait(_TICK_S):
        ledger.refresh()
        log.catch_up()
        progress.catch_up()
    log.catch_up()
    progress.catch_up(is_last=True)
    return task_state_of(ledger, element)


def _report(ledger: Ledger, element: int, allocation: int | None, stop: threading.Event) -> bool:
    """Returns whether that was the last word on the element."""
    parameters = {"ledger": ledger, "element": element, "allocation": allocation, "stop": stop}
    return run_step(
        element_step(ledger.run, element),
        train_element,
        after=[SNAPSHOT_STEP],
        title=element_title(ledger.run, element),
        **parameters,
    ).is_final()


def completed_in_prefect(run: RunFolder, elements: Iterable[int]) -> set[int]:
    """Only spares repeats. Prefect hears of states late, so this says nothing about progress."""
    by_id = {step_id(element_step(run, element)): element for element in elements}
    ids, completed = iter(by_id), set()
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        while page := list(islice(ids, _PAGE)):
            runs = client.read_task_runs(task_run_filter=TaskRunFilter(id=TaskRunFilterId(any_=page)))
            completed |= {by_id[each.id] for each in runs if each.state and each.state.is_completed()}
    return completed


def report_unreported(ledger: Ledger, reported: Reported) -> None:
    left = [each for each in ledger.run.elements if (each, ledger.num_attempts(each)) not in reported]
    for element in sorted(set(left) - completed_in_prefect(ledger.run, left)):
        _report(ledger, element, None, threading.Event())


def follow_allocation(run: RunFolder, submission: int, allocation: int, stop: threading.Event) -> Reported:
    """Run a task for each element that the allocation takes."""
    ledger, taken = PartialLedger(run, submission, allocation), LogFollower(run.claims_file(allocation))

    def new_claims() -> list[list[int]]:
        return [list(map(int, line.split())) for line in taken.new_lines() if re.fullmatch(r"\d+ \d+", line)]

    claims = new_claims()
    completed = completed_in_prefect(run, {element for element, _ in claims})
    num_told: dict[int, float] = dict.fromkeys(completed, math.inf)
    reported: Reported = set()
    while True:
        ledger.refresh()
        is_over = ledger.get(Retired, allocation) or ledger.get(Ended, allocation)
        for element, attempt in [*claims, *new_claims()]:
            ledger.load_element(element)
            is_still_its = (last := ledger.last_claim(element)) and last.allocation == allocation
            if is_still_its and attempt >= num_told.get(element, 0) and not stop.is_set():
                if _report(ledger, element, allocation, stop):
                    reported.add((element, ledger.num_attempts(element)))
                num_told[element] = len(ledger.outcomes(element))
        claims = []
        if is_over or stop.wait(0 if ledger.get(Retired, allocation) else _TICK_S):
            return reported


@step
def allocation_on_worker(run: RunFolder, allocation: int) -> Reported:
    reported = follow_allocation(run, allocation, allocation, threading.Event())
    # The worker ends with its job, and would take unsent states and logs along.
    EventsWorker.drain_all()
    APILogWorker.drain_all()
    return reported
