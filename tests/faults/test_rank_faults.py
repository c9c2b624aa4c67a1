"""4 ranks on 2 nodes. Whatever happens to one of them, the result is that of the clean run.

The rows are the elements of one run, so that they share the time that it takes to start.
"""

import re
import signal

import pytest

from rank_runtime.loop.proof import NUM_WITNESSED_STEPS
from rank_runtime.record.entries import Note, Started
from rank_runtime.record.files import read_yaml
from tests.support.faulty import WORLD_SIZE, Trial, assert_same_training, history, planned
from tests.support.waiting import wait_for

pytestmark = pytest.mark.xdist_group("rank faults")
FINISHED = ("succeeded", "none", "finish")
RESTARTED = [("crashed", "none", "restart"), FINISHED]
REQUEUED = [("interrupted", "none", "requeue"), FINISHED]
ROWS = {
    "start-up": [],
    "kill": [("kill", 3, 33)],
    "kill in save": [("kill_in_next_save", 0, 25)],
    "truncate": [("truncate_and_kill", 1, 21)],
    "full disk": [("fill_disk_in_next_save", 2, 25), ("kill_after_save", 0, 35)],
    "sleep": [("sleep", 2, 33)],
    "stop": [("stop", 1, 33)],
    "one signal": [("warn", 2, 13)],
}
FAULTS = [(*fault, element) for element, faults in enumerate(ROWS.values()) for fault in faults]


@pytest.fixture(scope="module")
def trial(services, cluster, tmp_path_factory):
    trial = Trial(
        services.with_(cwd=tmp_path_factory.mktemp("rank-faults") / "project", **cluster.env).with_own_torch()
    )
    array = [f"job.scheduler.num_array_jobs={len(ROWS)}", "job.scheduler.max_parallel=1"]
    run = trial.start(*array, planned(*FAULTS), "job.recovery.hang_timeout_s=15")

    def importing_slots():
        processes = cluster.processes(*run.job_ids()) if run.job_ids() else []
        slots = [each for each in processes if each.info["environ"].get("RANK") == "1"]
        return [each for each in slots if any("torch" in library.path for library in each.memory_maps())]

    wait_for(importing_slots, "a slot to be importing torch")[0].send_signal(signal.SIGUSR2)
    assert run.heartbeat().step is None
    trial.said = trial.finish().stdout
    return trial


@pytest.fixture
def row(trial, clean):
    """Checks what all rows have in common, and returns the row's element."""

    def check(name, expected_history):
        element = list(ROWS).index(name)
        assert all(trial.has_fired(number) for number, fault in enumerate(FAULTS) if fault[-1] == element)
        assert history(trial.run, element) == expected_history
        assert_same_training(trial.run, clean, element)
        return element

    return check


def test_a_signal_during_start_up(row, trial):
    assert trial.run.outcomes(row("start-up", REQUEUED))[0].resume_point == ""


def test_a_killed_rank(row, trial):
    element = row("kill", RESTARTED)

    assert f"element {element} will restart: rank 3 on n2 at step 33: killed by SIGKILL" in trial.said


def test_a_rank_killed_in_the_middle_of_a_checkpoint(row, trial):
    element = row("kill in save", RESTARTED)

    assert trial.run.outcomes(element)[0].resume_point == "step-000000020"
    assert sorted(path.name for path in trial.run.folder.checkpoints(element).root.iterdir()) == [
        "runner",
        "step-000000050",
        "step-000000060",
    ]


def test_a_truncated_checkpoint(row, trial):
    element = row("truncate", RESTARTED)

    assert f"element {element}: the checkpoint of step 20 was set aside: rank-000000.pt" in trial.said


def test_a_full_disk_during_a_save(row, trial):
    element = row("full disk", RESTARTED)

    (note,) = [note.text for note in trial.run.ledger.all(Note) if "No space left" in note.text]
    assert note.startswith(
        f"element {element}: the checkpoint of step 30 failed, and training goes on: rank 2"
    )
    crash = trial.run.outcomes(element)[0]
    assert (crash.failure.step, crash.resume_point) == (35, "step-000000020")


@pytest.mark.parametrize(
    ("name", "rank", "words"), [("sleep", 2, "stalled"), ("stop", 1, "was stopped by a signal")]
)
def test_a_stalled_rank(row, trial, name, rank, words):
    element = row(name, [("stalled", "none", "restart"), FINISHED])

    failure = trial.run.outcomes(element)[0].failure
    assert (failure.rank, failure.step) == (rank, 33)
    assert failure.message.startswith(words)
    assert re.search(rf"Missing from collective \d+, gloo:\w+ .*: rank {rank}\. ", failure.message)
    stacks = [trial.run.folder.attempt(element, 0).stack(each).read_text() for each in range(WORLD_SIZE)]
    assert all("trainer.py" in stack.partition("Current thread")[2].split("\n\n")[0] for stack in stacks)
    assert ["faults.py" in stack for stack in stacks] == [each == rank for each in range(WORLD_SIZE)]


def test_a_signal_to_one_rank_only(row, trial):
    element = row("one signal", REQUEUED)

    (step,) = {trial.run.heartbeat(rank, element, attempt=0).step for rank in range(WORLD_SIZE)}
    assert trial.run.outcomes(element)[0].resume_point == f"step-{step - NUM_WITNESSED_STEPS:09}"


def test_crashes_stay_in_the_allocation_and_each_signal_costs_one_requeue(trial):
    assert len(trial.run.job_ids()) == 1
    assert [started.restart for started in trial.run.ledger.all(Started)] == [0, 1, 2]


def test_these_ranks_were_warm_and_the_clean_runs_cold(trial, clean):
    assert [read_yaml(run.folder.cluster_env(0, 3))["is_warm"] for run in (trial.run, clean)] == [True, False]
