"""What the tasks of an element show: its wait in the queue, then each attempt's output, progress and outcome.

An attempt's task runs on the Dask worker of its job, or else in a thread of the flow. It only watches, so losing it
costs the training nothing.
"""

import logging
import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any
from uuid import UUID

import psutil
from prefect import get_client, get_run_logger
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed, Crashed, Failed, Scheduled

from prefect_reprise.flows.artifacts import ProgressBar
from prefect_reprise.flows.decorators import say_if_on_a_node, uncached_task
from prefect_reprise.flows.server import SERVER_ERRORS
from prefect_reprise.tasks.models.summary import Restart
from prefect_reprise.tasks.status.summary import describe_interruption, restart_of
from rank_runtime.backoff import Backoff
from rank_runtime.errors import RepriseError
from rank_runtime.record.entries import Action, Cause, Claim, Outcome, Proof
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.heartbeat import Heartbeat, read_heartbeat
from rank_runtime.record.ledger import is_superseded, read_entry
from rank_runtime.record.logs import LogFollower
from rank_runtime.record.notes import read_check
from rank_runtime.wording import describe_duration

_MIN_PAUSE_S, _MAX_PAUSE_S = 1, 30
_LOOK_EVERY_S = 0.25
_MAX_LINES_AT_ONCE = 40
_MAX_LINE_LENGTH = 1000
_MAX_BYTES_AT_ONCE = 1 << 16


class AttemptWatcher:
    """What an attempt's task does on the node, where it sees the attempt's files at once, and rank 0's process."""

    def __init__(self, name: str, claim: Claim, *, is_kept: bool = False) -> None:
        """`is_kept` is for an attempt that had ended before this flow began."""
        self.name, self.claim, self._is_kept = name, claim, is_kept
        self._restart: Restart | None = None

    def follow(self, run: RunFolder) -> Any:
        """Pass on rank 0's output and step until the attempt is over, and return the task's final state."""
        say_if_on_a_node()
        folder = run.attempt(*self.claim.key)
        log = LogFollower(folder.log(0), max_bytes=_MAX_BYTES_AT_ONCE)
        backoff = Backoff(_MIN_PAUSE_S, _MAX_PAUSE_S, share=0.1)
        with ProgressBar(self.name, num_elements=len(run.elements)) as bar:
            while not self._wait_for_end(run, backoff.pause_s):
                _log_output(log.new_lines())
                self._log_proof(run)
                if bar.is_due and (heartbeat := read_heartbeat(folder.heartbeat(0))):
                    bar.update(heartbeat, self._describe_usage(heartbeat))
        if not self._is_kept:
            _log_output(log.new_lines(is_finished=True))
        self._log_proof(run, is_over=True)
        outcome = self._outcome(run)
        if outcome and outcome.action is Action.FAIL and outcome.failure:
            get_run_logger().error("%s\n%s", outcome.failure.headline, outcome.failure.detail)
        return self.state_after(outcome)

    def _log_proof(self, run: RunFolder, *, is_over: bool = False) -> None:
        is_known = self.claim.attempt and (is_over or read_check(run, *self.claim.key))
        if is_known and (restart := restart_of(run, *self.claim.key)) and restart != self._restart:
            self._restart = restart
            level = logging.INFO if restart.proof == Proof.EXACT else logging.WARNING
            get_run_logger().log(level, "The resume: %s.", restart.describe())

    def _wait_for_end(self, run: RunFolder, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not (is_over := is_superseded(run, *self.claim.key)) and time.monotonic() < deadline:
            time.sleep(_LOOK_EVERY_S)
        return is_over

    def _outcome(self, run: RunFolder) -> Outcome | None:
        return read_entry(run, Outcome, *self.claim.key)

    def _describe_usage(self, heartbeat: Heartbeat) -> str:
        with suppress(psutil.Error):
            rank = psutil.Process(heartbeat.pid)
            # In a container, or where task 0 is not on the job's first node, the id may be a stranger's.
            if heartbeat.pid and rank.environ().get("SLURM_JOB_ID") == os.environ.get("SLURM_JOB_ID"):
                node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
                memory_gb, load = rank.memory_info().rss / 2**30, rank.cpu_percent(_LOOK_EVERY_S)
                return f"Rank 0 on {node} uses {memory_gb:.1f} GB of host memory and {load:.0f}% of a core."
        return ""

    def state_after(self, outcome: Outcome | None) -> Any:
        """Without an outcome, it is the flow that ends and not the attempt."""
        if not outcome:
            return Crashed(message="The flow has stopped watching. The training goes on.")
        took = f"after {describe_duration(outcome.time - self.claim.time)}"
        match outcome.action:
            case Action.FINISH:
                return Completed(name="Kept" if self._is_kept else None, message=f"Succeeded {took}.")
            case Action.FAIL if failure := outcome.failure:
                return Failed(message=failure.headline, data=RepriseError(failure.headline))
            case Action.RESTART:
                return Crashed(name="Restarted", message=f"Ended {took}: {describe_interruption(outcome)}.")
            case Action.MOVE:
                return Crashed(name="Moved", message=f"Ended {took}: {describe_interruption(outcome)}.")
            case Action.REQUEUE:
                name = "Preempted" if outcome.cause is Cause.PREEMPTION else "Requeued"
                return Cancelled(name=name, message=f"Ended {took}: {describe_interruption(outcome)}.")
        return Cancelled(message=f"Stopped on request, {took}.")


class WatcherInFlow(AttemptWatcher):
    """The same in a thread of the flow, which reads the ledger once for all, and calls `end`."""

    def __init__(self, name: str, claim: Claim, *, is_kept: bool) -> None:
        super().__init__(name, claim, is_kept=is_kept)
        self._is_over = threading.Event()
        self._ended_in: Outcome | None = None

    def end(self, outcome: Outcome | None) -> None:
        self._ended_in = outcome
        self._is_over.set()

    def _wait_for_end(self, run: RunFolder, timeout_s: float) -> bool:
        return self._is_over.wait(timeout_s)

    def _outcome(self, run: RunFolder) -> Outcome | None:
        return self._ended_in

    def _describe_usage(self, heartbeat: Heartbeat) -> str:
        return ""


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
                client.set_task_run_state(
                    UUID(task_run.id), Scheduled(name="Queued", message=reason), force=True
                )
                shown = reason
    return (
        Completed(message="It has its nodes.")
        if wait.has_started
        else Cancelled(message="It never got nodes.")
    )


@uncached_task("train element", run_name=lambda parameters: parameters["attempt"].name)
def train_element(run: RunFolder, attempt: AttemptWatcher) -> Any:
    """Watches one attempt of one element, and ends in the attempt's outcome."""
    return attempt.follow(run)


@uncached_task("reduce", run_name=lambda parameters: parameters["attempt"].name)
def reduce(run: RunFolder, attempt: AttemptWatcher) -> Any:
    """Watches one attempt of the reducer, which on Slurm has a job of its own."""
    return attempt.follow(run)


@uncached_task("evaluate", run_name=lambda parameters: parameters["attempt"].name)
def evaluate(run: RunFolder, attempt: AttemptWatcher) -> Any:
    """Watches one attempt of the evaluation of one checkpoint."""
    return attempt.follow(run)
