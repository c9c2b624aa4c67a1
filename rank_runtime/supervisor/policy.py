"""The recovery policy: what happens after an attempt. It is pure, and the same for every launcher."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from rank_runtime.record.entries import Action, BadNode, Cause, Ending, Failure, Outcome
from rank_runtime.slurm.commands import JobStatus
from rank_runtime.supervisor.bad_nodes import blame, blamed_nodes

MAX_TRIES_WITHOUT_PROGRESS = 3
REPEATED = " (twice in a row)"

_CAUSE_OF_STATE = {
    "CANCELLED": Cause.SCANCEL,
    "PREEMPTED": Cause.PREEMPTION,
    "TIMEOUT": Cause.TIME_LIMIT,
    "DEADLINE": Cause.TIME_LIMIT,
    "NODE_FAIL": Cause.NODE_FAILURE,
    "BOOT_FAIL": Cause.NODE_FAILURE,
    "OUT_OF_MEMORY": Cause.OUT_OF_MEMORY,
}
_CAUSE_OF_REASON = {
    "TimeLimit": Cause.TIME_LIMIT,
    "NodeDown": Cause.NODE_FAILURE,
    "OutOfMemory": Cause.OUT_OF_MEMORY,
}
_FATAL_CAUSES = {
    Cause.SCANCEL: "its Slurm job was CANCELLED from outside Reprise (scancel)",
    Cause.OUT_OF_MEMORY: "its Slurm job ended OUT_OF_MEMORY; resume with a larger job.scheduler.slurm.mem_gb",
}
_UNCOUNTED_CAUSES = (Cause.PREEMPTION, Cause.REQUEUE)
"""These are no fault of the run, so they count against no limit."""
_FAULTS = (Ending.CRASHED, Ending.STALLED)


@dataclass(frozen=True)
class Decision:
    """The action that follows an attempt, and the failure to record with it."""

    action: Action
    failure: Failure | None = None
    bad_node: BadNode | None = None


def cause_of(job: JobStatus | None, restart: int) -> Cause:
    """Return what Slurm is doing, or has done, to the start of `job` whose restart count was `restart`."""
    if job is None:
        return Cause.NONE
    if job.state in _CAUSE_OF_STATE:
        return _CAUSE_OF_STATE[job.state]
    if job.is_preempted:
        return Cause.PREEMPTION
    if job.restart_count > restart:
        return Cause.REQUEUE
    if job.state == "COMPLETING":
        # Slurm gives a reason for every end but a `scancel`.
        return Cause.SCANCEL if job.reason == "None" else _CAUSE_OF_REASON.get(job.reason, Cause.NONE)
    return Cause.NONE


def decide(
    ending: Ending,
    cause: Cause,
    failure: Failure | None,
    *,
    made_progress: bool,
    earlier: Sequence[Outcome],
    max_restarts: int,
    can_move: bool = False,
) -> Decision:
    """Return what follows an attempt. The first rule that applies wins.

    `earlier` holds the element's outcomes since the run was launched or last resumed. `can_move` says
    whether another allocation could have other nodes.
    """
    if ending is Ending.SUCCEEDED:
        return Decision(Action.FINISH)
    if cause is Cause.CANCEL:
        return Decision(Action.STOP)
    if cause in _FATAL_CAUSES:
        return Decision(Action.FAIL, Failure(_FATAL_CAUSES[cause]))
    if cause in _UNCOUNTED_CAUSES:
        return Decision(Action.REQUEUE)
    if ending in (Ending.REFUSED, Ending.NOT_FINITE):
        return Decision(Action.FAIL, failure)
    if ending in _FAULTS and cause is Cause.NONE:
        assert failure is not None
        decision = _after_fault(ending, failure, earlier, max_restarts, made_progress=made_progress)
        bad_node = can_move and blame(failure, earlier, is_last_try=decision.action is Action.FAIL)
        return Decision(Action.MOVE, failure, bad_node) if bad_node else decision
    if not made_progress and _num_tries_without_progress(earlier) + 1 >= MAX_TRIES_WITHOUT_PROGRESS:
        last = failure.headline if failure else ending if cause is Cause.NONE else cause
        message = (
            f"it was cut off {MAX_TRIES_WITHOUT_PROGRESS} times in a row without saving anything new "
            f"(last: {last}). It needs a longer job.scheduler.slurm.time, or checkpoints"
        )
        return Decision(Action.FAIL, Failure(message))
    return Decision(Action.REQUEUE, failure)


def _after_fault(
    ending: Ending, failure: Failure, earlier: Sequence[Outcome], max_restarts: int, *, made_progress: bool
) -> Decision:
    # The restarts that a bad node has used up are given back.
    blamed = {node.name for node in blamed_nodes(earlier, failure)}
    restarts = (outcome for outcome in earlier if outcome.action is Action.RESTART)
    faults = [outcome for outcome in restarts if not (outcome.failure and outcome.failure.host in blamed)]
    last = faults[-1] if faults else None
    if last and last.failure and last.ending is ending and _is_repeat(last.failure, failure):
        return Decision(Action.FAIL, replace(failure, message=failure.message + REPEATED))
    # Only those since the last progress count, or faults that are months apart would end a long run.
    progress = [each.attempt for each in earlier if each.made_progress]
    recent = [] if made_progress else [each for each in faults if each.attempt >= max(progress, default=0)]
    return Decision(Action.RESTART if len(recent) < max_restarts else Action.FAIL, failure)


def _is_repeat(before: Failure, now: Failure) -> bool:
    # Code that reports no step may have got much further, so its failure repeats only if the message does.
    return before.step == now.step and (now.step is not None or before.message == now.message)


def _num_tries_without_progress(earlier: Sequence[Outcome]) -> int:
    since_progress = takewhile(lambda outcome: not outcome.made_progress, reversed(earlier))
    return sum(
        each.action is Action.REQUEUE and each.cause not in _UNCOUNTED_CAUSES for each in since_progress
    )
