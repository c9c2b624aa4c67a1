"""Losing the flow, the worker, the server or Dask never stops the training.

Faults follow each other within a run, so that they share the time that it takes to start.
"""

import os
import signal

import pytest

from rank_runtime.record.entries import Note
from rank_runtime.record.files import to_yaml
from rank_runtime.record.folder import REDUCER
from rank_runtime.record.pid_files import local_process
from tests.support.faulty import CRAWLING, assert_same_training, end_flow, history
from tests.support.user import finish
from tests.support.waiting import free_ports, wait_for

UNBROKEN = [("succeeded", "none", "finish")]
WITH_REDUCER = ["+reducer._target_=trainer.Reducer", "job.scheduler.reducer.ranks_per_node=1"]


def daemon(deployed, name):
    return local_process(deployed.password_file.with_name(f"{name}.json"))


def test_a_killed_dask_worker_and_a_flow_that_is_killed_and_retried_twice(clean, trial, slurm, deployed):
    trial.hold_at(5)
    run = trial.trigger(deployed)
    wait_for(lambda: "step 0" in deployed.logs(trial.flow_run), "the Dask worker to report")
    (worker,) = [
        each for each in slurm.processes(*run.job_ids()) if "dask_worker" in " ".join(each.cmdline()[:4])
    ]
    worker.kill()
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
    deployed.wait_for_tasks(trial.flow_run, {"element 0": "COMPLETED"})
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
    finally:
        trial.shell.reprise("up")
    trial.hurry()
    wait_for(lambda: not slurm.queue(), "the job to finish")

    assert history(run) == [("interrupted", "requeue", "requeue"), *UNBROKEN]
    assert "What is left waits for `reprise resume" in trial.shell.reprise("status", run.root).stdout
    for each in [trial.shell.start("reprise", "resume", run.root.name) for _ in range(2)]:
        finish(each)
    assert (run.ledger.generation, run.ledger.num_attempts(REDUCER), len(run.job_ids())) == (2, 1, 2)
    assert len(run.outcomes()) == 2
    assert_same_training(run, clean)


@pytest.mark.long
def test_the_server_is_down_for_a_while_and_cancel_and_retry_still_work(clean, trial, slurm, deployed):
    trial.crawl()
    run = trial.trigger(deployed)
    run.wait_for_step(CRAWLING)
    daemon(deployed, "server").kill()
    try:
        run.wait_for_step(run.heartbeat().step + 25)  # Each takes 1.5 s, and a worker gives up after 33.
        assert run.flows()
    finally:
        trial.shell.reprise("up")
    deployed.cancel(trial.flow_run)

    assert deployed.final_state(trial.flow_run)["type"] == "CANCELLED"
    wait_for(lambda: not slurm.queue() and not run.flows(), "the job and the flow to end")
    trial.hurry()
    trial.shell.reprise("up")
    deployed.retry(trial.flow_run)
    assert deployed.final_state(trial.flow_run)["type"] == "COMPLETED"
    assert history(run) == [("interrupted", "cancel", "stop"), *UNBROKEN]
    assert_same_training(run, clean)


@pytest.mark.parametrize(
    ("blockade", "words"),
    [
        ("export http_proxy=http://127.0.0.1:{port} no_proxy= NO_PROXY=", "Prefect at http://127.0.0.1:"),
        (
            "until [ -e private/dask.json ]; do sleep 0.2; done; "
            "sed -i -E 's/(tls:..127.0.0.1):[0-9]+/\\1:{port}/' private/dask.json",
            "the Dask scheduler at tls://",
        ),
    ],
    ids=["Prefect", "Dask"],
)
def test_a_node_with_no_way_back_costs_one_warning(trial, deployed, blockade, words):
    line = blockade.format(port=free_ports(1)[0])
    setup = {"job.scheduler": {"num_nodes": 1, "ranks_per_node": 1, "slurm.setup": [line]}}
    (trial.project / "blocked.yaml").write_text(to_yaml(setup))
    trial.hold_at(5)
    run = trial.start("--config-files", "blocked.yaml")
    wait_for(lambda: run.ledger.get(Note, "route"), "the warning")
    wait_for(lambda: "step 0" in deployed.logs(deployed.flow_run_of(run)), "the flow to report")

    assert trial.finish().stdout.count(f"warning: Compute nodes cannot reach {words}") == 1
    assert history(run) == UNBROKEN
