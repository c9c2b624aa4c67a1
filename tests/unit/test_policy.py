"""The recovery policy: which cause a job's status means, and which action follows an attempt."""

import pytest

from rank_runtime.record.entries import Action, Cause, Ending, Failure, Outcome
from rank_runtime.slurm.commands import JobStatus
from rank_runtime.supervisor.policy import cause_of, decide


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (JobStatus("1", "RUNNING", is_preempted=True), Cause.PREEMPTION),
        (JobStatus("1", "COMPLETING", is_preempted=True, restart_count=1), Cause.PREEMPTION),
        (JobStatus("1", "COMPLETING", restart_count=1), Cause.REQUEUE),
        (JobStatus("1", "RUNNING"), Cause.NONE),
        (JobStatus("1", "COMPLETING", reason="TimeLimit"), Cause.TIME_LIMIT),
        (JobStatus("1", "COMPLETING"), Cause.SCANCEL),
        (JobStatus("1", "NODE_FAIL"), Cause.NODE_FAILURE),
        (JobStatus("1", "A_STATE_FROM_THE_FUTURE"), Cause.NONE),
        (None, Cause.NONE),
    ],
)
def test_causes(job, cause):
    assert cause_of(job, restart=0) is cause


def test_a_state_that_is_not_known_is_not_a_dead_job():
    assert not any(JobStatus("1", state).is_final for state in ("SUSPENDED", "COMPLETING", "NEW"))


def actions(*attempts, max_restarts=2):
    """Each attempt is (ending, cause, the step of its failure, whether it saved something new)."""
    earlier = []
    for ending, cause, step, made_progress in attempts:
        failure = None if step is None else Failure("broke", 0, "n1", step)
        facts = {"ending": Ending(ending), "cause": Cause(cause), "made_progress": made_progress}
        decision = decide(**facts, failure=failure, earlier=earlier, max_restarts=max_restarts)
        place = {"element": 0, "attempt": len(earlier), "generation": 0, "resume_point": ""}
        earlier.append(Outcome(**facts, **place, action=decision.action, failure=decision.failure))
    return [outcome.action for outcome in earlier]


def test_crashes_use_up_restarts_and_requeues_do_not():
    crash, warning = (lambda step: ("crashed", "none", step, True)), ("interrupted", "none", None, True)
    assert actions(crash(1), *[warning] * 9, crash(2), crash(3)) == [
        "restart",
        *["requeue"] * 9,
        "restart",
        "fail",
    ]


def test_a_crash_at_the_same_step_stops_early():
    assert actions(*[("crashed", "none", 7, False)] * 2, max_restarts=9) == ["restart", "fail"]


def test_only_time_limits_without_progress_add_up():
    preempted, timed_out = ("interrupted", "preemption", None, False), ("lost", "time limit", None, False)
    assert actions(*[preempted] * 5, timed_out, preempted, timed_out, timed_out) == ["requeue"] * 8 + ["fail"]


@pytest.mark.parametrize(
    ("ending", "cause", "action"),
    [
        ("succeeded", "cancel", Action.FINISH),
        ("crashed", "cancel", Action.STOP),
        ("interrupted", "scancel", Action.FAIL),
        ("lost", "out of memory", Action.FAIL),
        ("refused", "none", Action.FAIL),
        ("crashed", "node failure", Action.REQUEUE),
    ],
)
def test_single_outcomes(ending, cause, action):
    assert actions((ending, cause, 1, False)) == [action]
