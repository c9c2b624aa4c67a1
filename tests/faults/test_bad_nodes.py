"""A run leaves a node whose GPU is broken, and needs no flow for that or for its reducer."""

import pytest

from prefect_reprise.tasks.schedulers import bad_nodes
from tests.support.faulty import assert_same_training, end_flow, history
from tests.support.user import Run, finish
from tests.support.waiting import wait_for

MOVED, FINISHED = ("crashed", "none", "move"), ("succeeded", "none", "finish")
ONE_RANK = ["job.scheduler.num_nodes=1", "job.scheduler.ranks_per_node=1"]
WITH_REDUCER = ["+reducer._target_=trainer.Reducer", "job.scheduler.reducer.ranks_per_node=1"]


@pytest.mark.parametrize("launcher", ["dask", "sbatch"])
@pytest.mark.long
def test_with_its_flow_killed_a_run_leaves_a_broken_node_and_is_reduced(clean, trial, slurm, launcher):
    trial.hold_at(5)
    options = [f"job.scheduler.launcher={launcher}", "job.recovery.max_restarts=0", *WITH_REDUCER]
    run = trial.start("+runner.faults.broken_nodes=[n2]", *options)
    run.wait_for_step(5)
    end_flow(run)
    finish(trial.command, 1)
    trial.hurry()
    wait_for(lambda: not slurm.queue(), "the run's jobs to end")

    summary = trial.shell.json("status", run.root)
    assert (summary["state"], history(run)) == ("succeeded", [MOVED, FINISHED])
    assert [node["name"] for node in summary["bad_nodes"]] == ["n2"]
    assert 'Node n2 is bad: it reported "uncorrectable ECC error"' in summary["warnings"][-1]
    assert (run.folder.results / "reduced.txt").read_text() == "model-0-0.pt\n"
    assert_same_training(run, clean)

    held = ["+job.scheduler.slurm.additional_parameters.hold=true", "--detach"]
    for num_nodes, excluded in ((3, "n2"), (4, "(null)")):
        later = trial.shell.json(
            "run", "config.yaml", *trial.overrides, f"job.scheduler.num_nodes={num_nodes}", *held
        )
        assert slurm.job(*Run(later["run_dir"]).job_ids())["ExcNodeList"] == excluded


@pytest.mark.long
def test_an_error_that_follows_the_code_to_every_node_leaves_none_blamed(trial):
    run = trial.start(
        "+runner.faults.broken_nodes=[n1,n2,n3,n4]",
        *ONE_RANK,
        "job.recovery.max_restarts=0",
        "job.recovery.checkpoint_every_steps=null",
    )

    assert "uncorrectable ECC error" in trial.finish(code=1).stderr
    assert history(run) == [MOVED, MOVED, ("crashed", "none", "fail")]
    assert len({outcome.failure.host for outcome in run.outcomes()}) == 3
    assert (bad_nodes.remembered(), trial.shell.json("status", run.root)["bad_nodes"]) == ({}, [])
