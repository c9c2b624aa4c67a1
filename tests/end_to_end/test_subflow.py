"""`train` inside a flow of the user's own, in a project with its own `tasks` and `flows`."""

import pytest

from tests.support.faulty import CRAWLING, Trial, history
from tests.support.user import Run, finish
from tests.support.waiting import wait_for
from tests.support.without_prefect import write_files, write_project

PIPELINE = """
    import sys
    from prefect import flow
    from prefect_reprise import train
    import flows, tasks.data

    @flow
    def pipeline():
        tasks.data.prepare()
        print("state:", train(config="config.yaml", overrides=sys.argv[1:])["state"])

    pipeline()
"""
FAILS_TO_UPLOAD = """
    import prefect_reprise.tasks.pipeline as steps

    def prepare():
        steps._WORK["upload"] = lambda run: 1 / 0
"""


@pytest.fixture
def member(shell, deployed):
    return shell.with_(PREFECT_API_URL=deployed.url, PREFECT_API_AUTH_STRING=deployed.password)


def test_it_returns_the_summary_and_publishes_even_if_the_first_upload_raises(member, project, deployed, s3):
    write_project(project, "class Runner:\n def run(self): rt.log(loss=1)")
    write_files(project, {"pipeline.py": PIPELINE, "flows.py": "", "tasks/data.py": FAILS_TO_UPLOAD})

    assert "state: succeeded" in member.call("python", "pipeline.py", *s3.overrides()).stdout
    run = Run.appearing_in(project / "runs")
    deployed.wait_for_tasks(deployed.flow_run_of(run), {"upload snapshot": "Failed", "publish": "Completed"})
    assert "manifest.json" in s3.listing(run.folder.facts.record)


@pytest.mark.long
def test_a_pause_of_the_parent_saves_and_stops_the_training(member, project, deployed):
    trial = Trial(member)
    write_files(project, {"pipeline.py": PIPELINE, "flows.py": "", "tasks/data.py": "def prepare(): ..."})
    trial.crawl()
    small = [f"job.scheduler.{each}" for each in ("mode=local", "num_nodes=1", "ranks_per_node=1")]
    pipeline = member.start("python", "pipeline.py", *trial.overrides, *small)
    run = Run.appearing_in(project / "runs")
    run.wait_for_step(CRAWLING)
    subflow = deployed.flow_run(deployed.flow_run_of(run))
    parent = deployed.request("GET", f"/task_runs/{subflow['parent_task_run_id']}")["flow_run_id"]
    deployed.pause(parent)

    finish(pipeline, code=1)
    assert history(run) == [("interrupted", "cancel", "stop")]
    assert deployed.flow_run(parent)["state_name"] == "Suspended"
    wait_for(lambda: "reprise-elements" in deployed.artifacts(subflow["id"]), "the table")


@pytest.mark.long
def test_a_cancel_that_comes_as_the_flow_ends_does_not_stay_for_ever(member, project):
    code = """
    from prefect import flow, get_client, runtime, states
    from prefect_reprise.flows.decorators import entry_point

    @flow
    @entry_point
    def late():
        with get_client(sync_client=True) as client:
            client.set_flow_run_state(runtime.flow_run.id, states.Cancelling())
        return states.Completed(message="It succeeded.")

    print((state := late(return_state=True)).name, state.message)
    """
    write_files(project, {"late.py": code})

    assert (
        member.call("python", "late.py").stdout
        == "Cancelled Cancel came too late to stop anything. It succeeded.\n"
    )
