"""4 ranks on 2 nodes. Whatever happens to one of them, the result is that of the clean run."""

import os
import signal

import psutil
import pytest

from tests.support.faulty import WORLD_SIZE, assert_same_training, history, planned
from tests.support.waiting import wait_for

RESTARTED = [("crashed", "none", "restart"), ("succeeded", "none", "finish")]
REQUEUED = [("interrupted", "none", "requeue"), ("succeeded", "none", "finish")]


def test_a_killed_rank(clean, trial):
    run = trial.start(planned(("kill", 3, 53)))
    said = trial.finish().stdout

    assert trial.has_fired()
    assert history(run) == RESTARTED
    assert "rank 3 on n2 at step 53: killed by SIGKILL" in said
    assert len(run.job_ids()) == 1
    assert_same_training(run, clean)


def test_a_rank_killed_in_the_middle_of_a_checkpoint(clean, trial):
    run = trial.start(planned(("kill_in_next_save", 0, 25)))
    trial.finish()

    assert trial.has_fired()
    assert history(run) == RESTARTED
    assert run.outcomes()[0].resume_point == "step-000000020"
    assert not run.folder.checkpoints(0).all_unfinished()
    assert_same_training(run, clean)


def test_a_truncated_checkpoint(clean, trial):
    run = trial.start(planned(("truncate_and_kill", 1, 21)))
    said = trial.finish().stdout

    assert trial.has_fired()
    assert "the checkpoint of step 20 was set aside: rank-000000.pt" in said
    assert history(run) == RESTARTED
    assert_same_training(run, clean)


def test_a_full_disk_during_a_save(clean, trial):
    run = trial.start(planned(("fill_disk_in_next_save", 2, 25), ("kill", 0, 35)))
    said = trial.finish().stdout

    assert trial.has_fired(0)
    assert "the checkpoint of step 30 failed, and training goes on: rank 2: [Errno 28] No space left" in said
    assert run.outcomes()[0].failure.step == 35
    assert run.outcomes()[0].resume_point == "step-000000020"
    assert_same_training(run, clean)


def test_a_signal_to_one_rank_only(clean, trial, slurm):
    trial.crawl()
    run = trial.start(planned(("warn", 2, 16)), "job.recovery.checkpoint_every_steps=null")
    run.wait_for_outcome()
    steps = {run.pulse(rank, attempt=0).step for rank in range(WORLD_SIZE)}
    assert run.folder.checkpoints(0).steps() == [*steps]
    trial.finish()

    assert trial.has_fired()
    assert history(run) == REQUEUED
    assert slurm.job(*run.job_ids())["Restarts"] == "1"
    assert_same_training(run, clean)


def test_a_signal_during_start_up(clean, trial):
    run = trial.start()
    pid = wait_for(lambda: run.pulse(rank=1).pid, "rank 1 to be importing")
    slot = psutil.Process(pid).parent()
    os.kill(pid, signal.SIGUSR2)
    slot.send_signal(signal.SIGUSR2)
    assert run.pulse(rank=1).step is None
    trial.finish()

    assert history(run) == REQUEUED
    assert_same_training(run, clean)


@pytest.mark.parametrize(
    ("kind", "rank", "words"), [("sleep", 2, "stalled"), ("stop", 1, "was stopped by a signal")]
)
def test_a_stalled_rank(clean, trial, kind, rank, words):
    run = trial.start(planned((kind, rank, 33)), "job.recovery.hang_timeout_s=20")
    trial.finish()

    assert trial.has_fired()
    assert history(run) == [("stalled", "none", "restart"), ("succeeded", "none", "finish")]
    failure = run.outcomes()[0].failure
    assert (failure.rank, failure.step) == (rank, 33)
    assert failure.message.startswith(words)
    stacks = [run.folder.attempt(0, 0).stack(each).read_text() for each in range(WORLD_SIZE)]
    assert all("trainer.py" in stack for stack in stacks)
    assert ["faults.py" in stack for stack in stacks] == [each == rank for each in range(WORLD_SIZE)]
    assert_same_training(run, clean)
