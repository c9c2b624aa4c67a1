"""What the tasks of an element show: its wait in the queue, then each attempt's output, progress and outcome.

These tasks run in threads of the flow. They only watch, so losing one costs the training nothing.
"""

import threading
from contextlib import suppress
from typing import Any

from prefect import get_client, get_run_logger
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed, Crashed, Failed, Scheduled

from prefect_reprise.flows.artifacts import ProgressBar
from prefect_reprise.flows.decorators import uncached_task
from prefect_reprise.flows.server import SERVER_ERRORS
from prefect_reprise.tasks.launch.launchers import Launcher
from prefect_reprise.tasks.status.summary import describe_interruption
from prefect_reprise.tasks.status.timing import describe_duration
from rank_runtime.backoff import Backoff
from rank_runtime.errors import RepriseError
from rank_runtime.record.entries import Action, Cause, Claim, Outcome
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.logs import LogFollower

_MIN_PAUSE_S, _MAX_PAUSE_S = 1, 30
_MAX_LINES_AT_ONCE = 40
_MAX_LINE_LENGTH = 1000
_MAX_BYTES_AT_ONCE = 1 << 16


class AttemptWatcher:
    """What an attempt's task waits on. `ElementTasks` calls `end` once the ledger has the outcome."""

    def __init__(self, name: str, claim: Claim, launcher: Launcher, *, ended_before_this_flow: bool) -> None:
        self.name, self.claim = name, claim
        self._launcher, self._ended_before_this_flow = launcher, ended_before_this_flow
        self._outcome: Outcome | None = None
        self._is_over = threading.Event()

    def end(self, outcome: Outcome | None) -> None:
        """Let the task finish. Without an outcome, it is the flow that ends and not the attempt."""
        self._outcome = outcome
        self._is_over.set()

    def follow(self, run: RunFolder) -> Any:
        """Pass on rank 0's output and step until the attempt is over, and return the task's final state."""
        folder = run.attempt(*self.claim.key)
        log = LogFollower(folder.log(0), max_bytes=_MAX_BYTES_AT_ONCE)
        backoff = Backoff(_MIN_PAUSE_S, _MAX_PAUSE_S, share=0.1)
        with ProgressBar(self.name, num_elements=len(run.elements)) as bar:
            while not self._is_over.wait(backoff.pause_s):
                progress = self._launcher.read_progress(self.claim, log)
                log = progress.log
                _log_output(progress.lines)
                bar.update(progress)
        if not self._ended_before_this_flow:
            _log_output(log.new_lines(is_finished=True))
        return self._final_state()

    def _final_state(self) -> Any:
        if not (outcome := self._outcome):
            return Crashed(message="The flow has stopped watching. The training goes on.")
        took = f"after {describe_duration(outcome.time - self.claim.time)}"
        match outcome.action:
            case Action.FINISH:
                return Completed(
                    name="Kept" if self._ended_before_this_flow else None, message=f"Succeeded {took}."
                )
            case Action.FAIL if failure := outcome.failure:
                get_run_logger().error("%s\n%s", failure.headline, failure.detail)
                return Failed(message=failure.headline, data=RepriseError(failure.headline))
            case Action.RESTART:
                return Crashed(name="Restarted", message=f"Ended {took}: {describe_interruption(outcome)}.")
            case Action.MOVE:
                return Crashed(name="Moved", message=f"Ended {took}: {describe_interruption(outcome)}.")
            case Action.REQUEUE:
                name = "Preempted" if outcome.cause is Cause.PREEMPTION else "Requeued"
                return Cancelled(name=name, message=f"Ended {took}: {describe_interruption(outcome)}.")
        return Cancelled(message=f"Stopped on request, {took}.")


def _log_output(lines: list[str]) -> None:
    if lines:
        num_skipped = len(lines) - _MAX_LINES_AT_ONCE
        gap = [f"[{num_skipped} or more lines left out; see `reprise logs`]"] if num_skipped > 0 else []
        shown = (line[:_MAX_LINE_LENGTH] for line in lines[-_MAX_LINES_AT_ONCE:])
        get_run_logger().info("%s", "\n".join([*gap, *shown]))


class QueueWatcher:
    """What the task for an element's wait in the queue waits on. `ElementTasks` keeps `reason` up to date."""

    def __init__(self, name: str, reason: str) -> None:
        self.name, self.reason = name, reason
        self.has_started = False
        self.is_over = threading.Event()


@uncached_task("wait in queue", run_name=lambda parameters: parameters["wait"].name)
def wait_in_queue(run: RunFolder, wait: QueueWatcher) -> Any:
    """Lasts until a supervisor takes the element. Meanwhile its state is Queued, with the reason."""
    shown = None
    while not wait.is_over.wait(_MIN_PAUSE_S):
        if (reason := wait.reason) != shown:
            # The server hears of a new task run with some delay, so the first call may well find none.
            with suppress(*SERVER_ERRORS), get_client(sync_client=True) as client:
                client.set_task_run_state(task_run.id, Scheduled(name="Queued", message=reason), force=True)
                shown = reason
    return (
        Completed(message="It has its nodes.")
        if wait.has_started
        else Cancelled(message="It never got nodes.")
    )
