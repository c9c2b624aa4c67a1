"""The recovery policy: which cause a job's status means, and which action follows an attempt."""

import pytest

from rank_runtime.record.entries import Action, Cause, Ending, Failure, Outcome
from rank_runtime.slurm.commands import JobStatus
from rank_runtime.supervisor.bad_nodes import blamed_nodes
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
    crash, warning = (
        (lambda step: ("crashed", "none", step, False)),
        ("interrupted", "preemption", None, False),
    )
    assert actions(crash(1), *[warning] * 9, crash(2), crash(3)) == [
        "restart",
        *["requeue"] * 9,
        "restart",
        "fail",
    ]


def test_restarts_count_since_the_last_progress():
    crashes = [("crashed", "none", step, step < 5) for step in range(7)]
    assert actions(*crashes) == ["restart"] * 6 + ["fail"]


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


ECC, NCCL = "RuntimeError: CUDA error: uncorrectable ECC error encountered", "DistBackendError: NCCL error 12"
BUSY = "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"


def on_nodes(*attempts, max_restarts=2):
    """Each attempt is (host, message, step), or None for a success. Returns the actions and the blamed nodes."""
    earlier = []
    for attempt in attempts:
        failure = attempt and Failure(attempt[1], 0, attempt[0], attempt[2])
        facts = {
            "ending": Ending.CRASHED if failure else Ending.SUCCEEDED,
            "cause": Cause.NONE,
            "made_progress": False,
        }
        decision = decide(**facts, failure=failure, earlier=earlier, max_restarts=max_restarts, can_move=True)
        earlier.append(
            Outcome(**facts, **vars(decision), element=0, attempt=len(earlier), generation=0, resume_point="")
        )
    return " ".join(each.action for each in earlier), {
        node.name: node.is_certain for node in blamed_nodes(earlier)
    }


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [
        ([("n1", ECC, 5), None], ("move finish", {"n1": True})),
        (
            [("n1", ECC, 5), ("n2", "ValueError", 6), ("n2", "ValueError", 6)],
            ("move restart fail", {"n1": True}),
        ),
        ([(f"n{n}", ECC, 5) for n in (1, 2, 3, 3)], ("move move restart fail", {})),
        ([("n1", NCCL, 5), ("n1", NCCL, 6), ("n1", NCCL, 7)], ("restart restart move", {"n1": False})),
        ([("n1", NCCL, 5), ("n1", NCCL, 5), None], ("restart move finish", {"n1": True})),
        ([("n1", NCCL, 5), ("n1", NCCL, 5), ("n2", NCCL, 5)], ("restart move fail", {})),
        ([("n1", BUSY, 5), None], ("move finish", {"n1": True})),
        ([(f"n{n}", BUSY, 10 * n) for n in (1, 2, 3, 4)], ("move restart restart fail", {})),
        ([("n1", "ConnectionError: the data server is busy or unavailable", 5)] * 2, ("restart fail", {})),
        ([("n1", NCCL, 5), ("n2", NCCL, 5)], ("restart fail", {})),
        ([("n1", "KeyError: 'CUDA_HOME'", 5)] * 2, ("restart fail", {})),
        ([("n1", "OutOfMemoryError: CUDA out of memory", 5)] * 2, ("restart fail", {})),
    ],
)
def test_which_failures_are_blamed_on_their_node(attempts, expected):
    assert on_nodes(*attempts) == expected


def test_the_restarts_that_a_bad_node_has_used_are_given_back():
    attempts = [("n1", NCCL, 5), ("n1", NCCL, 6), ("n2", "ValueError", 7), ("n2", "ValueError", 8)]

    assert on_nodes(*attempts, max_restarts=1) == ("restart move restart fail", {"n1": False})
