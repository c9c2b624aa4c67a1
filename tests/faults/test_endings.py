"""Runs that must end, and end with the right words. Cancel of a running one is tested in the browser."""

import signal

import pytest
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES

from tests.support.faulty import CRAWLING, Trial, end_flow, history, planned
from tests.support.proxy import flaky_proxy
from tests.support.waiting import wait_for

SMALL = ["job.scheduler.num_nodes=1", "job.scheduler.ranks_per_node=1"]


def assert_nothing_comes_back(run, slurm):
    wait_for(lambda: not run.flows(), "the flow to end")
    wait_for(lambda: not slurm.queue(), "an empty queue")
    assert [slurm.job(job_id)["JobState"] for job_id in run.job_ids()] == ["CANCELLED"]
    assert run.ledger.run_state() == "cancelled"


def test_cancel_while_pending(trial, slurm, deployed):
    blocker = slurm.occupy("urgent")
    run = trial.trigger(deployed, *SMALL)
    wait_for(run.job_ids, "the job to be queued")
    assert "is queued: " in trial.shell.reprise("status", run.root).stdout
    deployed.cancel(trial.flow_run)
    wait_for(lambda: list(slurm.queue()) == [blocker], "the job to leave the queue")
    slurm.call("scancel", blocker)

    assert deployed.final_state(trial.flow_run)["type"] == "CANCELLED"
    assert_nothing_comes_back(run, slurm)
    assert history(run) == []


@pytest.mark.long
def test_cancel_while_requeueing(trial, slurm, deployed):
    trial.crawl()
    run = trial.start(*SMALL)
    run.wait_for_step(CRAWLING)
    (job_id,) = run.job_ids()
    slurm.call("scontrol", "requeuehold", job_id)

    assert trial.shell.json("cancel", run.root)["state"] == "cancelled"
    trial.finish(code=1)
    assert_nothing_comes_back(run, slurm)
    assert deployed.final_state(deployed.flow_run_of(run))["type"] == "CANCELLED"

    # A requeue that crosses the cancel revives the job, which must then do nothing.
    slurm.call("scontrol", "requeue", job_id)
    slurm.call("scontrol", "release", job_id)
    wait_for(lambda: slurm.job(job_id)["JobState"] == "COMPLETED", "the revived job to leave")
    assert len(run.outcomes()) == run.ledger.num_attempts(0) == 1


@pytest.mark.long
def test_an_outside_scancel_ends_the_flow_with_slurms_reason(trial, slurm, deployed):
    trial.crawl()
    run = trial.start(*SMALL)
    run.wait_for_step(CRAWLING)
    slurm.call("scancel", *run.job_ids())

    assert "CANCELLED from outside Reprise" in trial.finish(code=1).stderr.splitlines()[0]
    state = deployed.final_state(deployed.flow_run_of(run))
    assert state["type"] == "FAILED"
    assert "CANCELLED from outside Reprise" in state["message"]
    assert history(run) == [("interrupted", "scancel", "fail")]
    assert len(run.job_ids()) == 1
    assert not slurm.queue()


def test_retry_runs_only_the_failed_element_from_the_original_snapshot(trial, slurm, deployed):
    three = [
        "job.scheduler.num_array_jobs=3",
        "job.scheduler.max_parallel=1",
        "+reducer._target_=trainer.Reducer",
    ]
    run = trial.trigger(deployed, *SMALL, *three, planned(("error", 0, 12, 1)), "job.recovery.max_restarts=0")
    state = deployed.final_state(trial.flow_run)

    assert state["type"] == "FAILED"
    assert state["message"].startswith(
        "element 1 failed: rank 0 on n1 at step 12: ValueError: a planted error\n"
    )
    tasks = deployed.wait_for_tasks(
        trial.flow_run, {"element 0": "Completed", "element 1": "Failed", "element 2": "Completed"}
    )
    assert "reduce" not in tasks
    assert len(run.job_ids()) == 1

    (trial.project / "trainer.py").write_text("raise SystemExit('the live tree was used')")
    (trial.project / "config.yaml").write_text("not: [even, yaml")
    deployed.retry(trial.flow_run)

    assert deployed.final_state(trial.flow_run)["type"] == "COMPLETED"
    summary = trial.shell.json("status", run.root)
    assert [element["attempts"] for element in summary["elements"]] == [1, 2, 1]
    assert (run.folder.results / "reduced.txt").read_text() == "model-0-0.pt model-1-0.pt model-2-0.pt\n"
    retried = {"element 0": "Kept", "element 1, attempt 1": "Completed", "element 2": "Kept"}
    deployed.wait_for_tasks(trial.flow_run, retried)
    deployed.assert_graph(trial.flow_run, {"reduce": {"snapshot code", *retried}})


@pytest.mark.long
def test_ctrl_c_on_a_slurm_run_detaches(trial):
    trial.crawl()
    run = trial.start(*SMALL)
    run.wait_for_step(CRAWLING)
    trial.command.send_signal(signal.SIGINT)

    assert f"reprise cancel {run.root.name}" in trial.command.communicate()[0]
    trial.hurry()
    wait_for(lambda: not run.flows(), "the flow to end")
    assert history(run) == [("succeeded", "none", "finish")]


def test_ctrl_c_on_a_local_run_saves_and_says_how_to_resume(shell):
    trial = Trial(shell)
    trial.crawl()
    run = trial.start(*SMALL, "job.scheduler.mode=local")
    run.wait_for_step(CRAWLING)
    trial.command.send_signal(signal.SIGINT)
    run.wait_for_outcome()

    assert f"reprise resume {run.root.name}" in trial.finish(code=1).stdout
    assert 0 <= run.heartbeat().step - run.folder.checkpoints(0).steps()[-1] <= 2
    assert "keeps its config" in shell.reprise("resume", run.root, "job.seed=1", code=2).stderr
    assert shell.json("resume", run.root, "job.recovery.keep=1")["state"] == "succeeded"
    assert run.folder.checkpoints(0).steps() == [60]
    assert [row["step"] for row in run.metrics()] == list(range(60))


@pytest.mark.long
def test_resume_replaces_a_queued_job_whose_request_it_changes(trial, slurm):
    run = trial.start(*SMALL, "job.scheduler.slurm.additional_parameters.begin=now+1days")
    wait_for(run.job_ids, "the job to be queued")
    trial.shell.reprise("resume", run.root, "job.scheduler.slurm.additional_parameters.begin=null")
    trial.finish()

    assert [slurm.job(job_id)["JobState"] for job_id in run.job_ids()] == ["CANCELLED", "COMPLETED"]


def test_ctrl_c_as_the_flow_starts_and_a_503_leave_a_run_that_has_a_flow(trial, slurm, deployed):
    blocker = slurm.occupy("urgent")
    # The fault outlasts the client's own retries. Those stay on, since a server whose SQLite is busy answers 503 too.
    with flaky_proxy(deployed.url, num_failures=PREFECT_CLIENT_MAX_RETRIES.value() + 1) as proxy:
        trial.shell = trial.shell.with_(PREFECT_API_URL=proxy.url, PREFECT_API_AUTH_STRING=deployed.password)
        run = trial.start(*SMALL)
        wait_for(run.flows, "the flow's process")
        trial.command.send_signal(signal.SIGINT)
        assert f"stop with `reprise cancel {run.root.name}`" in trial.finish().stdout
        wait_for(run.folder.dask_connection_file.exists, "the flow to watch its job")
        seen = trial.shell.json("status", run.root)

        assert (proxy.failures_left, seen["has_flow"], seen["state"], len(seen["jobs"])) == (
            0,
            True,
            "pending",
            1,
        )
        trial.shell.reprise("cancel", run.root)
        slurm.call("scancel", blocker)
        assert_nothing_comes_back(run, slurm)


def test_a_flow_that_cannot_start_says_why_and_leaves_the_run_to_its_job(trial, slurm, deployed):
    trial.shell = trial.shell.with_(PREFECT_API_URL=deployed.url + "/wrong")
    blocker = slurm.occupy("urgent")
    run = trial.start(*SMALL)
    said = trial.finish(code=1).stdout
    slurm.call("scancel", blocker)

    assert "The flow could not start. The Prefect server at " in said
    assert f"Slurm still has its job(s) {run.job_ids()[0]}" in said
    wait_for(lambda: run.ledger.run_state() == "succeeded", "the run to end by itself")


@pytest.mark.long
def test_a_killed_flow_says_what_runs_and_up_carries_out_the_cancel_that_it_missed(trial, slurm, deployed):
    slurm.occupy("urgent")
    run = trial.start(*SMALL)
    (job_id,) = wait_for(run.job_ids, "the job to be queued")
    wait_for(run.folder.dask_connection_file.exists, "the flow to watch it")
    deployed.wait_for_tasks(flow_run := deployed.flow_run_of(run), {"snapshot code": "Completed"})
    end_flow(run)
    said = trial.finish(code=1).stdout
    assert f"Slurm still has its job(s) {job_id}. `reprise cancel {run.root.name}` stops the run" in said
    deployed.cancel(flow_run)
    trial.shell.reprise("up")

    assert (run.ledger.run_state(), slurm.job(job_id)["JobState"]) == ("cancelled", "CANCELLED")
    assert deployed.flow_run(flow_run)["state_type"] == "CANCELLED"
    deployed.assert_tidy(flow_run)
