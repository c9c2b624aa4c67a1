"""The Prefect UI, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from rank_runtime.record.files import to_yaml
from tests.support.faulty import CRAWLING, Trial, history, planned
from tests.support.user import Run
from tests.support.waiting import wait_for

pytestmark = pytest.mark.xdist_group("ui")
expect.set_options(timeout=120_000)
SMALL = ["job.scheduler.num_nodes=1", "job.scheduler.ranks_per_node=1", "job.scheduler.max_parallel=1"]
MARKUP = "<b>a|b</b> *c* {d}"


def press(page, action, confirmation):
    page.get_by_role("button", name="Open menu").click()
    page.get_by_role("menuitem", name=action, exact=True).click()
    page.get_by_role("alertdialog").get_by_role("button", name=confirmation, exact=True).click()


def test_read_why_a_run_failed_and_retry_it(slurm, shell, deployed, page):
    trial = Trial(shell)
    sweep = {"array": [{"config": {"job.env.NOTE": note}} for note in ("plain", MARKUP)]}
    (trial.project / "sweep.yaml").write_text(to_yaml(sweep))
    overrides = [*trial.overrides, *SMALL, planned(("error", 0, 12, 1)), "job.recovery.max_restarts=0"]
    flow_run = deployed.trigger(
        config="config.yaml",
        overrides=overrides,
        array="sweep.yaml",
        tags=["first"],
        project_dir=str(trial.project),
    )
    run = Run.appearing_in(trial.project / "runs")
    assert deployed.final_state(flow_run)["type"] == "FAILED"
    deployed.wait_for_tasks(
        flow_run, {"element 0 (NOTE=plain)": "COMPLETED", f"element 1 (NOTE={MARKUP})": "FAILED"}
    )

    page.goto(f"/v2/runs/flow-run/{flow_run}?tab=Details")
    expect(page.get_by_role("navigation", name="breadcrumb")).to_contain_text(
        re.compile(f"demo/default/config {run.root.name}.*first")
    )
    expect(page.get_by_role("main")).to_contain_text(
        "element 1 failed: rank 0 on n1 at step 12: ValueError: a planted error"
    )
    press(page, "Retry", "Retry")
    wait_for(lambda: deployed.flow_run(flow_run)["state_type"] == "COMPLETED", "the retry to succeed")
    page.reload()
    expect(page.get_by_role("main")).to_contain_text(f"Run {run.root.name} succeeded.")

    artifacts = deployed.artifacts(flow_run)
    page.goto(f"/v2/artifacts/artifact/{artifacts['reprise-elements']['id']}")
    expect(page.get_by_role("row").nth(2).get_by_role("cell")).to_contain_text(
        ["1", f"NOTE={MARKUP}", "succeeded", "2"]
    )
    expect(page.get_by_role("main")).to_contain_text("Goodput")
    page.goto(f"/v2/artifacts/artifact/{artifacts['reprise-curves']['id']}")
    expect(page.locator("img[src^='data:image/svg+xml;base64']").last).to_have_js_property(
        "naturalWidth", 720
    )


def test_watch_a_run_wait_and_train_and_cancel_it(slurm, shell, deployed, page):
    trial, blocker = Trial(shell), slurm.occupy("urgent")
    trial.crawl()
    run = trial.trigger(deployed, *SMALL)
    queued = deployed.wait_for_tasks(trial.flow_run, {"element 0": "PENDING"})["element 0"]["state"]
    assert queued["name"] == "Queued"
    assert queued["message"].startswith(f"Slurm job {run.job_ids()[0]} is queued: ")
    slurm.call("scancel", blocker)
    run.wait_for_step(CRAWLING)
    assert (
        0
        < wait_for(lambda: deployed.artifacts(trial.flow_run).get("progress"), "a progress bar")["data"]
        < 100
    )

    page.goto(f"/v2/runs/flow-run/{trial.flow_run}")
    expect(page.get_by_role("log")).to_contain_text("step 0")
    press(page, "Cancel", "Cancel Flow Run")

    assert deployed.final_state(trial.flow_run)["type"] == "CANCELLED"
    wait_for(lambda: not run.flows() and not slurm.queue(), "the job and the flow to end")
    assert history(run) == [("interrupted", "cancel", "stop")]
    assert (run.folder.checkpoints(0).steps()[-1], len(run.job_ids())) == (run.heartbeat().step, 1)


@pytest.mark.parametrize("name", ["train/nightly", "reproduce/nightly"])
def test_every_parameter_of_a_form_has_a_description(deployed, name):
    fields = deployed.request("GET", f"/deployments/name/{name}")["parameter_openapi_schema"]["properties"]

    assert "config" in fields
    assert [name for name, field in fields.items() if not field.get("description")] == []
