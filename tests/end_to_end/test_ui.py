"""The Prefect UI, in a real browser."""

import re
import subprocess
from datetime import datetime

import pytest
from playwright.sync_api import expect

from rank_runtime.record.entries import Claim
from rank_runtime.record.files import to_yaml
from tests.support.browser import open_artifact, press
from tests.support.faulty import CRAWLING, Trial, history, planned
from tests.support.user import Run
from tests.support.waiting import wait_for

pytestmark = pytest.mark.xdist_group("ui")
SMALL = ["job.scheduler.num_nodes=1", "job.scheduler.ranks_per_node=1", "job.scheduler.max_parallel=1"]
MARKUP = "<b>a|b</b> *c* {d}"


def commit_all(project):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "first"]):
        subprocess.run(["git", *arguments], cwd=project, check=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project, text=True).strip()


def test_read_why_a_run_failed_and_retry_it(slurm, shell, deployed, page):
    trial = Trial(shell)
    entries = [{"config": {"job.env.NOTE": "plain"}}, {"config": {"job.env.NOTE": MARKUP}, "tags": ["odd"]}]
    (trial.project / "sweep.yaml").write_text(to_yaml({"array": entries}))
    commit = commit_all(trial.project)
    overrides = [*trial.overrides, *SMALL, planned(("error", 0, 12, 1)), "job.recovery.max_restarts=0"]
    parameters = {"config": "config.yaml", "overrides": overrides, "array": "sweep.yaml", "tags": ["first"]}
    flow_run = deployed.trigger(name="finetune-llama", project_dir=str(trial.project), **parameters)
    run = Run.appearing_in(trial.project / "runs")
    plain, odd = "element 0 (NOTE=plain)", f"element 1 (NOTE={MARKUP})"
    assert deployed.final_state(flow_run)["type"] == "FAILED"
    tasks = deployed.wait_for_tasks(flow_run, {plain: "Completed", odd: "Failed", "publish": "Completed"})
    assert ("odd" in tasks[odd]["tags"], "odd" in tasks[plain]["tags"]) == (True, False)

    page.goto(f"/v2/runs/flow-run/{flow_run}?tab=Details")
    expect(page.get_by_role("navigation", name="breadcrumb")).to_contain_text(
        re.compile("finetune-llama.*first")
    )
    expect(page.get_by_role("main")).to_contain_text(
        "element 1 failed: rank 0 on n1 at step 12: ValueError: a planted error"
    )
    press(page, flow_run, "Retry", "Retry")
    wait_for(lambda: deployed.flow_run(flow_run)["state_type"] == "COMPLETED", "the retry to succeed")
    deployed.wait_for_tasks(flow_run, {plain: "Kept", odd: "Failed", f"{odd}, attempt 1": "Completed"})
    deployed.assert_tidy(flow_run)

    table = open_artifact(page, deployed, flow_run, "reprise-elements")
    expect(table.get_by_role("row").nth(2).get_by_role("cell")).to_contain_text(
        ["1", f"NOTE={MARKUP}", "succeeded", "2"]
    )
    expect(table).to_contain_text("Goodput")
    curves = open_artifact(page, deployed, flow_run, "reprise-curves")
    expect(curves.get_by_role("img").first).to_have_js_property("naturalWidth", 720)
    page.goto(f"/v2/artifacts/artifact/{deployed.artifacts(flow_run)['reprise-config']['id']}")
    expect(page.get_by_role("main")).to_contain_text(
        re.compile(f"Commit: {commit}.*Folder: {run.root}.*max_restarts: 0", re.DOTALL)
    )


@pytest.mark.long
def test_watch_a_run_wait_train_and_be_preempted_then_pause_resume_and_cancel_it(
    slurm, shell, deployed, page
):
    trial, blocker = Trial(shell), slurm.occupy("urgent")
    trial.hold_at(0)
    trial.crawl()
    run = trial.trigger(deployed, *SMALL, "job.scheduler.num_array_jobs=2")
    flow_run, queues = trial.flow_run, ["queue for element 0", "queue for element 1"]

    def reason(name):
        return deployed.wait_for_tasks(flow_run, {name: "Queued"})[name]["state"]["message"]

    assert reason(queues[0]).startswith(f"Slurm job {run.job_ids()[0]} is queued: ")
    assert reason(queues[1]) == "It waits for one of the run's jobs to be free."
    nodes = deployed.request("GET", f"/flow_runs/{flow_run}/graph-v2")["nodes"]
    assert {node["label"] for _, node in nodes if node["state_type"] == "SCHEDULED"} == set(queues)
    assert deployed.flow_run(flow_run)["name"] == f"demo/default/config {run.root.name}"

    slurm.call("scancel", blocker)
    (trial.control / "hold").unlink()
    run.wait_for_step(CRAWLING)
    bar = wait_for(lambda: deployed.artifacts(flow_run).get("progress"), "a progress bar", every_s=1)
    assert 0 < bar["data"] < 100

    blocker = slurm.occupy("urgent")
    preempted = deployed.wait_for_tasks(flow_run, {"element 0": "Preempted"})["element 0"]
    wait_for(lambda: "it was preempted. Slurm job" in reason(queues[0]), "the queue to name the cause")
    assert "preempted" not in reason(queues[1])
    start, end = (datetime.fromisoformat(preempted[key]).timestamp() for key in ("start_time", "end_time"))
    assert run.ledger.get(Claim, 0, 0).time <= start < run.outcomes()[0].time <= end
    assert preempted["total_run_time"] == pytest.approx(end - start, abs=0.01)

    slurm.call("scancel", blocker)
    run.wait_for_step(run.heartbeat().step + 1, attempt=1)
    press(page, flow_run, "Pause", "Pause Flow Run")
    wait_for(lambda: not run.flows() and not slurm.queue(), "the pause to free the nodes")
    state = deployed.flow_run(flow_run)["state"]
    assert (state["name"], state["state_details"]["pause_timeout"]) == ("Suspended", None)
    assert 0 <= run.heartbeat().step - run.folder.checkpoints(0).steps()[-1] <= 2

    press(page, flow_run, "Resume", "Resume")
    run.wait_for_step(run.heartbeat(attempt=1).step + 1, attempt=2)
    page.goto(f"/v2/runs/flow-run/{flow_run}")
    expect(page.get_by_role("log")).to_contain_text("step 0")
    press(page, flow_run, "Cancel", "Cancel Flow Run")

    assert deployed.final_state(flow_run)["type"] == "CANCELLED"
    wait_for(lambda: not run.flows() and not slurm.queue(), "the job and the flow to end")
    assert history(run) == [
        ("interrupted", "preemption", "requeue"),
        *[("interrupted", "cancel", "stop")] * 2,
    ]
    assert 0 <= run.heartbeat().step - run.folder.checkpoints(0).steps()[-1] <= 2
    expect(open_artifact(page, deployed, flow_run, "reprise-elements")).to_contain_text(
        f"reprise resume {run.root.name}"
    )
    assert "reprise-curves" in deployed.artifacts(flow_run)
    deployed.assert_tidy(flow_run)
    wait_for(
        lambda: f"Finished in state Cancelled('Run {run.root.name}" in deployed.logs(flow_run), "the log"
    )
    assert not re.search(r"state Running|Traceback|find_unused_parameters", deployed.logs(flow_run))


@pytest.mark.parametrize("name", ["train/nightly", "reproduce/nightly"])
def test_every_parameter_of_a_form_has_a_description(deployed, name):
    fields = deployed.request("GET", f"/deployments/name/{name}")["parameter_openapi_schema"]["properties"]

    assert "config" in fields
    assert [name for name, field in fields.items() if not field.get("description")] == []
