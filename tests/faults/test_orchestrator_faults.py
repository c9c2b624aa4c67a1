"""Losing the flow, the worker, the server or Dask never stops the training.

Faults follow each other within a run, so that they share the time that it takes to start.
"""

import os
import signal

import pytest

from rank_runtime.config.elements import REDUCER
from rank_runtime.record.entries import Note
from rank_runtime.record.files import to_yaml
from rank_runtime.record.pid_files import local_process
from tests.support.faulty import CRAWLING, Trial, assert_same_training, end_flow, history
from tests.support.user import finish
from tests.support.waiting import free_ports, wait_for

UNBROKEN = [("succeeded", "none", "finish")]
ONE_RANK = ["job.scheduler.num_nodes=1", "job.scheduler.ranks_per_node=1"]
WITH_REDUCER = ["+reducer._target_=trainer.Reducer", "job.scheduler.reducer.ranks_per_node=1"]


def daemon(deployed, name):
    return local_process(deployed.password_file.with_name(f"{name}.json"))


def kill_dask_worker(slurm, deployed, run):
    deployed.wait_for_the_dask_worker(deployed.flow_run_of(run))
    (worker,) = [
        each for each in slurm.processes(*run.job_ids()) if "dask_worker" in " ".join(each.cmdline()[:4])
    ]
    worker.kill()


@pytest.mark.long
def test_a_killed_flow_shows_as_crashed_and_the_next_outlives_its_dask_worker(trial, slurm, deployed):
    trial.hold_at(5)
    run = trial.start(*ONE_RANK, "--detach")
    finish(trial.command)
    run.wait_for_step(5)
    deployed.wait_for_the_dask_worker(lost := deployed.flow_run_of(run))
    end_flow(run)
    command = trial.shell.start("reprise", "resume", run.root.name)

    assert deployed.final_state(lost)["type"] == "CRASHED"
    deployed.wait_for_tasks(lost, {"element 0": "Crashed"})
    kill_dask_worker(slurm, deployed, run)
    trial.hurry()
    finish(command)
    flow_run = deployed.flow_run_of(run)
    assert deployed.final_state(flow_run)["type"] == "COMPLETED"
    deployed.wait_for_tasks(flow_run, {"element 0": "Completed", "publish": "Completed"})


def test_a_killed_dask_worker_and_a_flow_that_is_killed_and_retried_twice(clean, trial, slurm, deployed):
    trial.hold_at(5)
    run = trial.trigger(deployed)
    run.wait_for_step(5)
    kill_dask_worker(slurm, deployed, run)
    trial.assert_it_trains_on()

    for num_crashes, number in enumerate([signal.SIGTERM, signal.SIGKILL], 1):
        end_flow(run, number)
        trial.assert_it_trains_on()
        deployed.wait_until_the_worker_lets_go(trial.flow_run, num_crashes)
        assert deployed.final_state(trial.flow_run)["type"] == "CRASHED"
        deployed.retry(trial.flow_run)
        wait_for(run.flows, "the retry")
    trial.hurry()

    assert deployed.final_state(trial.flow_run)["type"] == "COMPLETED"
    assert history(run) == UNBROKEN
    assert len(run.job_ids()) == len(list(run.root.parent.iterdir())) == 1
    deployed.wait_for_tasks(trial.flow_run, {"element 0": "Completed"})
    deployed.assert_tidy(trial.flow_run)
    assert_same_training(run, clean)


@pytest.mark.long
def test_a_stopped_prefect_worker_a_requeue_with_no_flow_and_two_resumes_at_once(
    clean, trial, slurm, deployed
):
    trial.crawl()
    run = trial.trigger(deployed, *WITH_REDUCER)
    run.wait_for_step(CRAWLING)
    os.killpg(daemon(deployed, "worker").pid, signal.SIGTERM)
    try:
        wait_for(lambda: not daemon(deployed, "worker") and not run.flows(), "the worker and the flow to end")
        run.wait_for_step(run.heartbeat().step + 2)
        slurm.call("scontrol", "requeue", *run.job_ids())
        run.wait_for_outcome()
        trial.hurry()
        wait_for(lambda: not slurm.queue(), "the job to finish")

        assert history(run) == [("interrupted", "requeue", "requeue"), *UNBROKEN]
        assert run.ledger.run_state() == "succeeded"
        for each in [trial.shell.start("reprise", "resume", run.root.name) for _ in range(2)]:
            finish(each)
    finally:
        trial.shell.reprise("up")
    assert (run.ledger.generation, run.ledger.num_attempts(REDUCER), len(run.job_ids())) == (0, 1, 2)
    assert len(run.outcomes()) == 2
    assert_same_training(run, clean)


@pytest.mark.long
def test_the_server_is_down_for_a_while_and_cancel_and_retry_still_work(clean, trial, slurm, deployed):
    trial.crawl()
    run = trial.trigger(deployed)
    run.wait_for_step(CRAWLING)
    trial.hold_at(50)  # However long the server takes to come back.
    daemon(deployed, "server").kill()
    try:
        run.wait_for_step(run.heartbeat().step + 25)  # Each takes 1.5 s, and a worker gives up after 33.
        assert run.flows()
    finally:
        trial.shell.reprise("up")
    deployed.cancel(trial.flow_run)
    wait_for(lambda: run.heartbeat().signal, "the signal")
    trial.hold_at(60)

    assert deployed.final_state(trial.flow_run)["type"] == "CANCELLED"
    wait_for(lambda: not slurm.queue() and not run.flows(), "the job and the flow to end")
    trial.hurry()
    trial.shell.reprise("up")
    deployed.retry(trial.flow_run)
    assert deployed.final_state(trial.flow_run)["type"] == "COMPLETED"
    assert history(run) == [("interrupted", "cancel", "stop"), *UNBROKEN]
    assert_same_training(run, clean)


@pytest.mark.long
def test_runs_that_train_through_down_and_up_end_in_the_ui_as_they_did_on_disk(
    trial, slurm, deployed, tmp_path
):
    """One belongs to a deployment. The other is the command line's, and is cancelled while its flow is gone."""
    (tmp_path / "other/project").mkdir(parents=True)
    other = Trial(trial.shell.with_(cwd=tmp_path / "other/project"))
    for each in (trial, other):
        each.hold_at(5)
    runs = [trial.trigger(deployed, *ONE_RANK, *WITH_REDUCER), other.start(*ONE_RANK, "--detach")]
    for run in runs:
        run.wait_for_step(5)
    finish(other.command)
    flow_runs = [trial.flow_run, deployed.flow_run_of(runs[1])]
    try:
        said = trial.shell.reprise("down").stdout
        assert "go on training" in said
        assert all(run.root.name in said for run in runs)
        end_flow(runs[1])
        for each in (trial, other):
            each.assert_it_trains_on()
        other.crawl()
        (other.control / "hold").unlink()
        trial.shell.reprise("cancel", runs[1].root)
        trial.hurry()
        wait_for(lambda: not slurm.queue(), "the jobs to end")
    finally:
        reconnected = trial.shell.json("up")["reconnected"]

    assert {run.root.name for run in runs} <= set(reconnected)
    for flow_run, state in zip(flow_runs, ["COMPLETED", "CANCELLED"], strict=True):
        wait_for(
            lambda each=flow_run, it=state: deployed.flow_run(each)["state_type"] == it, state, every_s=1
        )
        assert {"reprise-elements", "reprise-curves"} <= deployed.artifacts(flow_run).keys()
        deployed.assert_tidy(flow_run)
    assert [history(run) for run in runs] == [UNBROKEN, [("interrupted", "cancel", "stop")]]
    assert (runs[0].folder.results / "reduced.txt").exists()


@pytest.mark.long
def test_a_node_with_no_way_back_costs_one_warning(trial, deployed):
    line = (
        "until [ -e private/dask.json ]; do sleep 0.2; done; "
        f"sed -i -E 's/(tls:..127.0.0.1):[0-9]+/\\1:{free_ports(1)[0]}/' private/dask.json"
    )
    (trial.project / "blocked.yaml").write_text(to_yaml({"job.scheduler.slurm.setup": [line]}))
    trial.hold_at(5)
    run = trial.start(*ONE_RANK, "--config-files", "blocked.yaml")
    wait_for(lambda: run.ledger.get(Note, "route"), "the warning")
    wait_for(lambda: "step 0" in deployed.logs(deployed.flow_run_of(run)), "the flow to report")

    assert trial.finish().stdout.count("warning: No job has reached both the Dask scheduler at tls://") == 1
    assert history(run) == UNBROKEN
