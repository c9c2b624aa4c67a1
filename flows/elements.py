"""The flow's main loop: keep enough jobs in the queue, and submit a Prefect task for each attempt that they start."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import prefect
from prefect import allow_failure, get_run_logger
from prefect.futures import PrefectFuture

from prefect_reprise.flows.attempts import (
    AttemptWatcher,
    QueueWatcher,
    WatcherInFlow,
    evaluate,
    reduce,
    train_element,
    wait_in_queue,
)
from prefect_reprise.flows.flow_run import start_time
from prefect_reprise.tasks.schedulers.dask_worker import worker_name
from prefect_reprise.tasks.schedulers.dispatcher import Dispatcher
from prefect_reprise.tasks.schedulers.scheduler import Scheduler
from prefect_reprise.tasks.status.summary import describe_interruption
from prefect_reprise.tasks.status.values import label_of
from rank_runtime.config.elements import REDUCER, Stage, element_label
from rank_runtime.record.entries import Action, Claim, Note, Outcome
from rank_runtime.record.evaluations import subject_of
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.record.notes import add_note
from rank_runtime.slurm.commands import JobStatus
from rank_runtime.slurm.reasons import explain_pending

if TYPE_CHECKING:
    from prefect_reprise.flows.nodes import Nodes, NodeTask

_MAX_WAITS_SHOWN = 20
_SHOW_WAITS_AFTER_S = 5
_WORKER_TIMEOUT_S = 60
# Login nodes limit threads. Further attempts that have no worker are shown once they have ended.
_MAX_THREADS = 256
_MAX_NEW_TASKS_AT_ONCE = 20
# A retry may find thousands of elements finished, and a burst of that many events would overflow the server's queue.
_MAX_KEPT_SHOWN = 500
# A task costs the flow and the server about as much time as a very short element takes. So beyond the first ones,
# an attempt gets a task only if it lasts or does not succeed.
_NUM_ALWAYS_SHOWN = 100
_SHORT_ATTEMPT_S = 2
# The event that announces a task lists all its upstream tasks, and the server refuses events past 1.5 MB.
_MAX_UPSTREAM_TASKS = 1000


def run_elements(
    scheduler: Scheduler,
    stage: Stage,
    nodes: "Nodes | None",
    wait_for: Sequence[Any],
    seen: set[Claim | Note],
    is_abandoned: Callable[[], bool] = bool,
) -> list[Any]:
    """Run the stage's elements to their ends, with a task for each attempt.

    `seen` has what earlier calls for this run have shown. Returns the states of the tasks that ended an element,
    for the next step's `wait_for`.
    """
    dispatcher, num_notes = Dispatcher(scheduler, stage), 0
    tasks = ElementTasks(dispatcher.ledger, stage, nodes, wait_for, seen)
    try:
        for _ in dispatcher.submit_and_poll():
            if is_abandoned():
                return []
            tasks.update(dispatcher.jobs)
            for note in dispatcher.ledger.all(Note)[num_notes:]:
                if note not in seen:
                    (get_run_logger().warning if note.is_warning else get_run_logger().info)("%s", note.text)
                seen.add(note)
                num_notes += 1
        return tasks.finish()
    finally:
        tasks.release()


class _Shown(NamedTuple):
    """The task of an attempt, and the function that ends it."""

    task: "PrefectFuture[Any] | NodeTask"
    end: Callable[[Outcome | None], None]


class ElementTasks:
    """Submits and ends the tasks of the array's elements, or of the reducer, as the ledger changes."""

    def __init__(
        self,
        ledger: Ledger,
        stage: Stage,
        nodes: "Nodes | None",
        wait_for: Sequence[Any],
        seen: set[Claim | Note],
    ) -> None:
        self._ledger, self._run, self._stage, self._wait_for = ledger, ledger.run, stage, wait_for
        self._seen = seen
        self._task = (
            evaluate if self._run.facts.evaluates else train_element if stage is Stage.ARRAY else reduce
        )
        self._nodes = nodes if nodes and nodes.prefect_url else None
        self._expects_workers, self._has_seen_a_worker = bool(self._nodes), False
        self._shared_tags = set(self._run.configs.shared_tags())
        self._num_claims_seen = self._num_kept = self._num_shown = 0
        self._began = self._last_claim_at = time.time()
        self._next_waits_at = 0.0
        self._unshown: list[Claim] = []
        self._running: dict[Claim, _Shown] = {}
        self._num_threads = 0
        self._waiting: dict[int, tuple[QueueWatcher, PrefectFuture[Any]]] = {}
        self._results: deque[PrefectFuture[Any] | NodeTask] = deque(maxlen=_MAX_UPSTREAM_TASKS)
        self._others: list[PrefectFuture[Any] | NodeTask] = []

    def update(self, jobs: dict[int, JobStatus]) -> None:
        """Call after each refresh of the ledger. `jobs` is what Slurm last said, by allocation."""
        if claims := self._new_claims():
            self._last_claim_at = time.time()
            self._unshown += claims
        unshown, self._unshown, room = self._unshown, [], _MAX_NEW_TASKS_AT_ONCE
        for claim in unshown:
            outcome = self._ledger.get(Outcome, *claim.key)
            worker = None if outcome else self._worker_of(claim)
            if self._may_go_unshown(claim, outcome):
                self._unshown += [] if outcome else [claim]
            elif room and (outcome or worker or self._may_take_a_thread(claim)):
                self._submit_attempt(claim, worker)
                room -= 1
            else:
                self._unshown.append(claim)
                if claim.element in self._waiting:
                    self._waiting[claim.element][
                        0
                    ].reason = "Its job has started, and its ranks are starting."
        for claim in list(self._running):
            if outcome := self._ledger.get(Outcome, *claim.key):
                task, end = self._running.pop(claim)
                end(outcome)
                self._num_threads -= isinstance(task, PrefectFuture)
                (self._results if outcome.action in (Action.FINISH, Action.FAIL) else self._others).append(
                    task
                )
        if time.time() >= self._next_waits_at:
            self._next_waits_at = time.time() + 1
            self._show_waits(jobs)

    def finish(self) -> list[Any]:
        """Wait for the tasks, and return the states of those that have ended an element."""
        while any(self._ledger.get(Outcome, *claim.key) for claim in self._unshown):
            self.update({})
            completed(list(self._results)[-1:])  # So that the threads do not pile up.
        completed(self._others)
        return completed(self._results)

    def release(self) -> None:
        """End the tasks that are left, or their threads would keep the flow from exiting."""
        for shown in self._running.values():
            shown.end(None)
        for wait, _ in self._waiting.values():
            wait.is_over.set()

    def _worker_of(self, claim: Claim) -> str | None:
        name = worker_name(claim.allocation, claim.restart)
        is_connected = self._nodes is not None and self._nodes.scheduler.has_worker(name)
        self._has_seen_a_worker |= is_connected
        return name if is_connected else None

    def _may_take_a_thread(self, claim: Claim) -> bool:
        """Whether the flow should watch the attempt itself, since its job's worker is not to be expected."""
        if self._nodes and self._expects_workers:
            if time.time() - max(claim.time, self._began) < _WORKER_TIMEOUT_S:
                return False
            if not self._has_seen_a_worker:
                self._expects_workers = False
                text = (
                    f"No job has reached both the Dask scheduler at {self._nodes.scheduler.cluster.scheduler_address} "
                    f"and Prefect at {self._nodes.prefect_url} within a minute. Training goes on, and the flow runs "
                    "their tasks itself."
                )
                add_note(self._run, "route", text)
        return self._num_threads < _MAX_THREADS

    def _may_go_unshown(self, claim: Claim, outcome: Outcome | None) -> bool:
        """True for a first attempt in a large sweep that has succeeded at once, or still may."""
        if self._num_shown < _NUM_ALWAYS_SHOWN or claim.attempt or claim.element in self._waiting:
            return False
        is_short = (outcome.time if outcome else time.time()) - claim.time < _SHORT_ATTEMPT_S
        return is_short and (not outcome or outcome.action is Action.FINISH)

    def _new_claims(self) -> list[Claim]:
        ledger = self._ledger
        claims = (
            ledger.all(Claim)[self._num_claims_seen :] if ledger.count(Claim) > self._num_claims_seen else []
        )
        self._num_claims_seen += len(claims)
        new = [each for each in claims if self._is_ours(each.element) and each not in self._seen]
        self._seen.update(new)
        return list(filter(self._should_show, new))

    def _is_ours(self, element: int) -> bool:
        return Stage.of(element) is self._stage

    def _was_over_at_start(self, claim: Claim) -> bool:
        outcome = self._ledger.get(Outcome, *claim.key)
        return outcome is not None and outcome.time < start_time()

    def _should_show(self, claim: Claim) -> bool:
        """Of the attempts that ended before this flow began, only those that decided an element are shown."""
        if not self._was_over_at_start(claim):
            return True
        state = self._ledger.state(claim.element) if self._ledger.last_claim(claim.element) == claim else None
        if state is State.SUCCEEDED:
            self._num_kept += 1
            if self._num_kept == _MAX_KEPT_SHOWN + 1:
                get_run_logger().info("Only %d of the elements that had finished are shown.", _MAX_KEPT_SHOWN)
            return self._num_kept <= _MAX_KEPT_SHOWN
        return state is State.FAILED

    def _submit_attempt(self, claim: Claim, worker: str | None) -> None:
        name = _task_name(self._run, claim.element) + (f", attempt {claim.attempt}" if claim.attempt else "")
        self._num_shown += 1
        if self._num_shown == _NUM_ALWAYS_SHOWN < len(self._run.elements):
            get_run_logger().info(
                "Further elements get no task if they succeed within %d s.", _SHORT_ATTEMPT_S
            )
        upstream = list(self._wait_for)
        if claim.element in self._waiting:
            wait, future = self._waiting.pop(claim.element)
            wait.has_started = True
            wait.is_over.set()
            upstream += completed([future])
        own_tags = set(self._run.configs.of(claim.element)["job"]["tags"]) - self._shared_tags
        with prefect.tags(*(own_tags if claim.element != REDUCER else ())):
            self._running[claim] = (
                self._on_node(AttemptWatcher(name, claim), worker, upstream)
                if worker
                else self._in_thread(
                    WatcherInFlow(name, claim, is_kept=self._was_over_at_start(claim)), upstream
                )
            )

    def _on_node(self, attempt: AttemptWatcher, worker: str, upstream: list[Any]) -> _Shown:
        assert self._nodes is not None
        task = self._nodes.submit(self._task, {"run": self._run, "attempt": attempt}, worker, upstream)
        return _Shown(
            task, lambda outcome: task.end(attempt.name, attempt.state_after(outcome), at_once=not outcome)
        )

    def _in_thread(self, attempt: WatcherInFlow, upstream: list[Any]) -> _Shown:
        self._num_threads += 1
        try:
            return _Shown(
                self._task.submit(self._run, attempt, wait_for=upstream, return_state=False), attempt.end
            )
        except BaseException:
            attempt.end(None)  # The task may have started all the same.
            raise

    def _show_waits(self, jobs: dict[int, JobStatus]) -> None:
        ledger = self._ledger
        # In a sweep of short elements nothing waits for long, and a task for each wait would only slow it down.
        is_quiet = time.time() - self._last_claim_at > _SHOW_WAITS_AFTER_S
        if not (is_quiet or self._waiting) or not ledger.tally(self._stage)[State.PENDING]:
            return
        elements = [REDUCER] if self._stage is Stage.REDUCER else self._run.elements
        pending = (element for element in elements if ledger.state(element) is State.PENDING)
        for element, reason in _reasons(ledger, list(islice(pending, _MAX_WAITS_SHOWN)), jobs).items():
            if element in self._waiting:
                self._waiting[element][0].reason = reason
            elif is_quiet:
                wait = QueueWatcher(f"queue for {_task_name(self._run, element)}", reason)
                future = wait_in_queue.submit(self._run, wait, wait_for=self._wait_for, return_state=False)
                self._waiting[element] = wait, future


def _reasons(ledger: Ledger, elements: list[int], jobs: dict[int, JobStatus]) -> dict[int, str]:
    """Why each of these elements waits. No two name the same job."""
    queued = {number: job for number, job in jobs.items() if job.state == "PENDING"}
    own = {each: claim.allocation for each in elements if (claim := ledger.last_claim(each))}
    own = {element: number for element, number in own.items() if number in queued}
    spare = []
    for allocation in map(ledger.allocation, sorted(queued.keys() - own.values())):
        if allocation.stage is Stage.REDUCER:
            own[REDUCER] = allocation.number
        elif allocation.elements:
            own[allocation.elements[0]] = allocation.number
        else:
            spare.append(allocation.number)  # It will take the first element that has no job.
    own |= zip((each for each in elements if each not in own), spare, strict=False)

    def reason(element: int) -> str:
        last = ledger.outcomes(element)[-1:]
        before = (
            f"Its last attempt ended: {describe_interruption(last[0])}. "
            if last and last[0].action in (Action.REQUEUE, Action.MOVE)
            else ""
        )
        if element not in own:
            return f"{before}It waits for one of the run's jobs to be free."
        job = queued[own[element]]
        return f"{before}Slurm job {job.job_id} is queued: {explain_pending(job.reason)}"

    return {element: reason(element) for element in elements}


def _task_name(run: RunFolder, element: int) -> str:
    """As in `element 3 (lr=0.1)`."""
    if element == REDUCER:
        return "reduce"
    if run.facts.evaluates:
        return "evaluate element {} at step {}".format(*subject_of(run, element))
    name, rerun, label = element_label(element), run.facts.rerun, label_of(run, element)
    if rerun and rerun.replay:
        name += f", {'trial' if run.facts.part.trace_from is None else 'replay'} {rerun.replay}"
    return f"{name} ({label})" if label else name


def completed(futures: Iterable["PrefectFuture[Any] | NodeTask"]) -> list[Any]:
    """Wait for the tasks. Returns the states of those that ran to an end, as a `wait_for` that always passes.

    The run folder decides whether the next step runs. A task that could not run must not hold it up.
    """
    ended = []
    for future in futures:
        with suppress(Exception):
            future.wait()
            if future.state.is_completed() or future.state.is_failed():
                ended.append(allow_failure(future.state))
    return ended
