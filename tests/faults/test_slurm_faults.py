"""Whatever Slurm does to the job, or fails to tell, the result is that of the clean run."""

import time

import psutil
import pytest

from rank_runtime.record.entries import Started
from tests.support.faulty import CRAWLING, Trial, assert_same_training, history, planned
from tests.support.waiting import wait_for

NO_RESTARTS = "job.recovery.max_restarts=0"
FINISHED = ("succeeded", "none", "finish")


@pytest.fixture
def trial(slurm, shell):
    return Trial(shell.with_own_torch())


def saved_where_it_stopped(run, attempt=0):
    saved = int(run.outcomes()[attempt].resume_point.removeprefix("step-"))
    return run.heartbeat(attempt=attempt).step - saved <= 2  # Those two will prove the resume.


@pytest.mark.long
def test_the_time_limit_several_times(clean, trial, slurm):
    trial.crawl(step_s=5)  # The training must outlast two whole allocations, however late Slurm warns.
    run = trial.start(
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


def test_a_silent_sbatch_and_squeue_a_requeue_a_preemption_and_a_dead_node(clean, trial, slurm, deployed):
    """One after another, so that each start serves two of them."""
    timed_out = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
    refusal = "slurm_load_jobs error: Unable to contact slurm controller (connect failure)"
    trial.wrap("sbatch", f'"$REAL" "$@" >> queued; echo "{timed_out}" >&2; exit 1')
    trial.wrap("squeue", f'[[ -e hold ]] || exec "$REAL" "$@"; echo >> refused; echo "{refusal}" >&2; exit 1')
    trial.hold_at(5)
    run = trial.start(NO_RESTARTS, planned(("outlast_the_signal", 1, CRAWLING)))
    refused = trial.control / "refused"
    wait_for(lambda: refused.exists() and len(refused.read_text()) >= 3, "three refusals")
    run.wait_for_step(5)
    trial.assert_it_trains_on()
    trial.crawl()
    (trial.control / "hold").unlink()

    wait_for(trial.has_fired, "the long step")
    (job_id,) = (trial.control / "queued").read_text().split()
    slurm.call("scontrol", "requeue", job_id)
    run.wait_for_step(CRAWLING + 3, attempt=1)

    urgent = slurm.occupy("urgent")
    wait_for(lambda: slurm.queue()[urgent] == "RUNNING", "the urgent job")
    slurm.call("scancel", urgent)
    run.wait_for_step(CRAWLING, attempt=2)

    deployed.wait_for_the_dask_worker(flow_run := deployed.flow_run_of(run), "element 0, attempt 2")
    deployed.wait_for_usage(flow_run)

    (worker,) = [each for each in slurm.processes(job_id) if "dask_worker" in " ".join(each.cmdline()[:4])]
    worker.kill()  # As if it too had been on the node that dies.
    victim = psutil.Process(run.heartbeat(rank=3).pid)
    slurm.kill_node("n2")
    try:
        assert not victim.is_running() or victim.status() == psutil.STATUS_ZOMBIE
        said = trial.finish().stdout
    finally:
        slurm.revive_node("n2")

    requeue, preemption, (*_, after_the_node), last = history(run)
    assert (requeue, preemption) == (
        ("interrupted", "requeue", "requeue"),
        ("interrupted", "preemption", "requeue"),
    )
    assert (after_the_node, last) == ("requeue", FINISHED)
    assert saved_where_it_stopped(run, 0)
    assert saved_where_it_stopped(run, 1)
    assert (run.job_ids(), [started.restart for started in run.ledger.all(Started)]) == (
        [job_id],
        [0, 1, 2, 3],
    )
    assert [started.nodes for started in run.ledger.all(Started)][-2:] == ["n[1-2]", "n[3-4]"]
    assert "Node n2 is bad: Slurm lost contact with it" in said
    assert said.count("Slurm did not answer") == 1
    names = ["element 0", *(f"element 0, attempt {number}" for number in (1, 2, 3))]
    deployed.wait_for_tasks(
        flow_run, dict(zip(names, ["Requeued", "Preempted", "Requeued", "Completed"], strict=True))
    )
    deployed.assert_tidy(flow_run)
    assert_same_training(run, clean)


@pytest.mark.long
def test_an_allocation_that_is_short_of_time_leaves_the_next_element_to_a_new_job(trial):
    trial.wrap("squeue", r""" "$REAL" "$@" | awk -F'|' -v OFS='|' '{$6 = "2:01"; print}' """)
    small = ["num_nodes=1", "ranks_per_node=1", "num_array_jobs=2", "max_parallel=1"]
    run = trial.start(*(f"job.scheduler.{each}" for each in small))
    trial.finish()

    assert [run.ledger.last_claim(element).allocation for element in (0, 1)] == [0, 1]
    assert history(run, 1) == [FINISHED]


@pytest.mark.long
def test_a_suspended_job_has_not_stalled(trial, slurm):
    trial.crawl()
    run = trial.start("job.recovery.hang_timeout_s=8", "job.scheduler.launcher=sbatch", NO_RESTARTS)
    run.wait_for_step(CRAWLING)
    (job_id,) = slurm.queue()
    slurm.call("scontrol", "suspend", job_id)
    # Under cgroups, Slurm freezes all of a job's processes. This cluster reaches only its tasks.
    frozen = slurm.processes(slurm.job(job_id)["JobId"])
    for process in frozen:
        process.suspend()
    wait_for(lambda: time.time() - run.heartbeat().step_began_at > 16, "twice the timeout to pass")
    for process in frozen:
        process.resume()
    slurm.call("scontrol", "resume", job_id)
    run.wait_for_step(run.heartbeat().step + 3)
    trial.finish()

    assert history(run) == [FINISHED]
