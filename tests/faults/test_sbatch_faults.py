"""The `sbatch` launcher. Its faults come one after another in one run, so that they share its start."""

import json

import pytest
import yaml

from rank_runtime.record.entries import Allocation, Started
from tests.support.faulty import CRAWLING, Trial, assert_same_training, end_flow, history, planned
from tests.support.slurm import MAX_ARRAY
from tests.support.user import finish
from tests.support.waiting import wait_for

SBATCH = ["job.scheduler.launcher=sbatch", "+reducer._target_=trainer.Reducer"]
SMALL = ["job.scheduler.num_nodes=1", "job.scheduler.ranks_per_node=1", "+runner.num_epochs=1"]
FINISHED = ("succeeded", "none", "finish")


def trains_again(run):
    attempt = len(run.outcomes())
    run.wait_for_step(CRAWLING, attempt=attempt)


@pytest.mark.long
def test_every_fault_in_turn_and_an_end_with_no_flow(clean, trial, slurm, s3):
    silence = "error: Socket timed out on send/recv operation"
    trial.wrap("sbatch", f'"$REAL" "$@" >> queued; echo "{silence}" >&2; exit 1')
    trial.wrap("squeue", f'[[ -e deaf ]] || exec "$REAL" "$@"; echo >> refused; echo "{silence}" >&2; exit 1')
    rank_faults = planned(("kill", 3, 3), ("kill_in_next_save", 0, 7), ("stop", 1, 13), ("warn", 2, 15))
    recovery = ["job.recovery.max_restarts=3", "job.recovery.hang_timeout_s=15"]
    trial.crawl()
    run = trial.start(
        *SBATCH, *s3.overrides(), rank_faults, *recovery, "job.scheduler.reducer.ranks_per_node=1"
    )
    run.wait_for_outcome(attempt=3)
    member = f"{run.job_ids()[0]}_0"
    assert (trial.control / "queued").read_text().split() == run.job_ids()

    trains_again(run)
    (trial.control / "deaf").touch()
    wait_for((trial.control / "refused").exists, "a refused squeue")
    (trial.control / "deaf").unlink()
    end_flow(run)
    assert "The flow ended before the run did" in finish(trial.command, 1).stderr

    urgent = slurm.occupy("urgent")
    wait_for(lambda: slurm.queue()[urgent] == "RUNNING", "the urgent job")
    slurm.call("scancel", urgent)
    trains_again(run)

    slurm.kill_node("n2")
    try:
        run.wait_for_outcome(attempt=5)
        trial.hurry()
        wait_for(lambda: not slurm.queue(), "the array and the reducer to finish")
    finally:
        slurm.revive_node("n2")

    assert [(ending, action) for ending, _, action in history(run)[:5]] == [
        *[("crashed", "restart")] * 2,
        ("stalled", "restart"),
        *[("interrupted", "requeue")] * 2,
    ]
    assert (history(run)[4][1], history(run)[5][2], history(run)[6:]) == ("preemption", "requeue", [FINISHED])
    assert all(map(trial.has_fired, range(4)))
    assert (slurm.job(member)["Restarts"], len(run.job_ids())) == ("3", 2)
    assert_same_training(run, clean)
    record = run.folder.facts.record
    manifest = json.loads(s3.read(f"{record}/manifest.json"))
    assert (manifest["state"], "results/reduced.txt" in manifest["digests"]) == ("succeeded", True)
    assert (
        yaml.safe_load(s3.read(record.split("/job_runs/")[0] + "/job_history.yaml"))[0]["state"]
        == "succeeded"
    )


@pytest.mark.long
def test_a_split_array_in_which_one_element_is_requeued_and_one_fails(trial, slurm):
    size = MAX_ARRAY + 1
    # The last member's own id is the array's, so a requeue by that id would restart the others too.
    faults = planned(("warn", 0, 3, MAX_ARRAY - 1), ("error", 0, 3, 1))
    trial.crawl()
    run = trial.start(
        *SBATCH, *SMALL, f"job.scheduler.num_array_jobs={size}", faults, "job.recovery.max_restarts=0"
    )
    wait_for(lambda: len(run.outcomes(MAX_ARRAY - 1)) == 2, "the requeued element")

    assert "element 1 failed" in trial.finish(code=1).stderr
    first, second, reducer = run.job_ids()
    assert [run.ledger.job_id(number) for number in range(size)] == [
        *(f"{first}_{n}" for n in range(3)),
        f"{second}_0",
    ]
    assert [started.allocation for started in run.ledger.all(Started) if started.restart] == [MAX_ARRAY - 1]
    assert (slurm.job(reducer)["JobState"], slurm.queue(), run.ledger.halt) == ("CANCELLED", {}, None)

    summary = trial.shell.json("resume", run.root)
    assert [element["attempts"] for element in summary["elements"]] == [1, 2, 2, 1]
    assert run.ledger.get(Allocation, size + 1).elements == [1]
    assert len((run.folder.results / "reduced.txt").read_text().split()) == size


def test_one_scancel_means_its_member_two_mean_the_sweep_and_cancel_leaves_no_job(trial, slurm):
    trial.crawl()
    run = trial.start(*SBATCH, *SMALL[:2], "job.scheduler.num_array_jobs=5", "job.scheduler.max_parallel=1")
    run.wait_for_step(CRAWLING)
    assert sorted(slurm.queue().values()) == ["PENDING"] * 5 + ["RUNNING"]

    slurm.call("scancel", run.ledger.job_id(2))
    wait_for(lambda: run.ledger.skipped == {2} and not run.ledger.halt, "the flow to notice")
    slurm.call("scancel", run.ledger.job_id(3))
    assert "CANCELLED from outside Reprise" in wait_for(lambda: run.ledger.halt, "the second one").reason
    assert len(run.job_ids()) == 3

    assert trial.shell.json("cancel", run.root)["state"] == "cancelled"
    trial.finish(code=1)
    assert (slurm.queue(), history(run)) == ({}, [("interrupted", "cancel", "stop")])


def test_an_array_that_the_site_finds_too_long_is_halved(slurm, shell):
    trial = Trial(shell)
    refusal = "sbatch: error: QOSMaxSubmitJobPerUserLimit"
    trial.wrap(
        "sbatch", f'grep -q "array=0-0" "$2" && exec "$REAL" --hold "$@"; echo "{refusal}" >&2; exit 1'
    )
    run = trial.start(SBATCH[0], *SMALL, "job.scheduler.num_array_jobs=2")
    wait_for(lambda: len(slurm.queue()) == 2, "two arrays")

    assert [each.elements for each in run.ledger.working_allocations()] == [[0], [1]]


def test_without_scontrol_an_array_past_the_sites_size_is_split(slurm, shell):
    trial = Trial(shell)
    trial.wrap("scontrol", "exit 127")
    size = f"job.scheduler.num_array_jobs={MAX_ARRAY + 1}"
    run = trial.start(SBATCH[0], *SMALL, size, "job.scheduler.slurm.additional_parameters={hold:true}")
    wait_for(lambda: len(slurm.queue()) == MAX_ARRAY + 1, "all members")

    assert trial.shell.json("cancel", run.root)["state"] == "cancelled"
    trial.finish(code=1)
