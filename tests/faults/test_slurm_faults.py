"""Whatever Slurm does to the job, or fails to tell, the result is that of the clean run."""

import psutil
import pytest

from rank_runtime.record.entries import Started
from tests.support.faulty import CRAWLING, assert_same_training, history, planned
from tests.support.waiting import wait_for

NO_RESTARTS = "job.recovery.max_restarts=0"
FINISHED = ("succeeded", "none", "finish")


def saved_where_it_stopped(run, attempt=0):
    return run.outcomes()[attempt].resume_point == f"step-{run.pulse(attempt=attempt).step:09}"


@pytest.mark.parametrize("launcher", ["dask", "sbatch"])
def test_the_time_limit_several_times(clean, trial, slurm, launcher):
    trial.crawl()
    run = trial.start(
        f"job.scheduler.launcher={launcher}",
        "job.scheduler.slurm.time=2",
        "job.scheduler.slurm.signal_lead_s=62",
        NO_RESTARTS,
    )
    wait_for(lambda: sum(outcome.made_progress for outcome in run.outcomes()) == 2, "two requeues", 400)
    trial.finish()

    *cut_off, last = history(run)
    assert len(cut_off) >= 2
    assert set(cut_off) == {("interrupted", "none", "requeue")}
    assert last == FINISHED
    assert slurm.job(*run.job_ids())["Restarts"] == str(len(cut_off))
    assert_same_training(run, clean)


def test_preemption_by_a_higher_partition(clean, trial, slurm):
    trial.crawl()
    run = trial.start(NO_RESTARTS)
    run.wait_for_step(CRAWLING)
    urgent = slurm.occupy("urgent")
    wait_for(lambda: slurm.queue()[urgent] == "RUNNING", "the urgent job")
    slurm.call("scancel", urgent)
    trial.finish()

    assert history(run) == [("interrupted", "preemption", "requeue"), FINISHED]
    assert saved_where_it_stopped(run)
    assert slurm.job(*run.job_ids())["Restarts"] == "1"
    assert_same_training(run, clean)


def test_scontrol_requeue(clean, trial, slurm):
    trial.crawl()
    run = trial.start(NO_RESTARTS, planned(("outlast_the_signal", 1, CRAWLING)))
    wait_for(trial.has_fired, "the long step")
    slurm.call("scontrol", "requeue", *run.job_ids())
    run.wait_for_outcome()
    trial.finish()

    assert history(run) == [("interrupted", "requeue", "requeue"), FINISHED]
    assert saved_where_it_stopped(run)
    assert slurm.job(*run.job_ids())["Restarts"] == "1"
    assert_same_training(run, clean)


def test_a_dead_node(clean, trial, slurm):
    trial.crawl()
    run = trial.start(NO_RESTARTS)
    run.wait_for_step(CRAWLING)
    victim = psutil.Process(run.pulse(rank=3).pid)
    slurm.kill_node("n2")
    try:
        assert not victim.is_running() or victim.status() == psutil.STATUS_ZOMBIE
        trial.finish()
    finally:
        slurm.revive_node("n2")

    assert [outcome.action for outcome in run.outcomes()] == ["requeue", "finish"]
    assert [started.nodes for started in run.ledger.all(Started)] == ["n[1-2]", "n[3-4]"]
    assert_same_training(run, clean)


def test_sbatch_that_times_out_after_queueing(clean, trial):
    timed_out = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
    trial.wrap("sbatch", f'"$REAL" "$@" >> queued; echo "{timed_out}" >&2; exit 1')
    run = trial.start()
    trial.finish()

    assert (trial.control / "queued").read_text().split() == run.job_ids()
    assert len(run.job_ids()) == 1
    assert history(run) == [FINISHED]
    assert_same_training(run, clean)


def test_squeue_failing_for_a_while(clean, trial):
    refusal = "slurm_load_jobs error: Unable to contact slurm controller (connect failure)"
    trial.wrap(
        "squeue", f'[[ -e crawl ]] || exec "$REAL" "$@"; echo >> refused; echo "{refusal}" >&2; exit 1'
    )
    trial.crawl()
    run = trial.start()
    run.wait_for_step(CRAWLING)
    assert len((trial.control / "refused").read_text()) >= 3
    said = trial.finish().stdout

    assert said.count("Slurm did not answer") == 1
    assert len(run.job_ids()) == 1
    assert history(run) == [FINISHED]
    assert_same_training(run, clean)


def test_an_allocation_that_is_short_of_time_leaves_the_next_element_to_a_new_job(trial):
    trial.wrap("squeue", r""" "$REAL" "$@" | awk -F'|' -v OFS='|' '{$6 = "2:01"; print}' """)
    small = ["num_nodes=1", "ranks_per_node=1", "num_array_jobs=2", "max_parallel=1"]
    run = trial.start(*(f"job.scheduler.{each}" for each in small))
    trial.finish()

    assert [run.ledger.last_claim(element).allocation for element in (0, 1)] == [0, 1]
    assert history(run, 1) == [FINISHED]
