"""The starter's nights, through its deployments: a good one, a bad commit, the alert, the bisection and the fix."""

import base64
import html
import json
import re

import pytest

from tests.support.repositories import commit, edit, git
from tests.support.user import REPOSITORY, Run
from tests.support.waiting import wait_for


@pytest.fixture
def starter(shell, project):
    shell.reprise("init")
    edit(project / "train.yaml", "mode: auto", "mode: local")
    commit(project, "Begin")
    return project


@pytest.mark.long
def test_a_bad_commit_is_caught_found_and_fixed(deployed, starter, shell, s3):
    stored = s3.overrides()

    def run_deployment(name, **parameters):
        shell.reprise("--version")  # This hands the new commits to the user whose worker will read them.
        flow_run = deployed.trigger(
            name, config="train.yaml", project_dir=str(starter), overrides=stored, **parameters
        )
        return flow_run, deployed.final_state(flow_run)

    def run_of(flow_run):
        return Run(deployed.flow_run(flow_run)["labels"]["reprise.run_folder"])

    shell.call("prefect", "automation", "create", "--from-file", REPOSITORY / "examples/automations.yaml")
    first, state = run_deployment("train/nightly")
    assert state["message"].endswith("No baseline yet, so this run becomes it.")
    baseline = run_of(first).folder.facts

    edit(starter / "trainer.py", "            optimizer.zero_grad()\n", "")
    culprit = commit(starter, "Tidy the loop")
    commit(starter, "Add notes", {"NOTES.md": "nothing"})
    second, state = run_deployment("train/nightly")
    assert (state["type"], state["name"]) == ("FAILED", "Regressed")
    assert state["message"].startswith(
        f"Regressed against the baseline {baseline.run_id}: element 0, val_loss: "
    )
    assert f"commit {culprit[:10]}: Tidy the loop" in state["message"]
    deployed.wait_for_tasks(second, {"check regression": "Regressed", "publish": "Completed"})
    shown = deployed.artifacts(second)
    assert "First difference: element 0, step 1" in html.unescape(shown["reprise-regression"]["data"])
    plots = re.findall(r"base64,([^)]+)", shown["reprise-trend"]["data"])
    trend = b"".join(map(base64.b64decode, plots)).decode()
    assert all(f">{text}<" in trend for text in ("val_loss", "limit +0.05", "peak_memory", "limit +25%"))

    def alerts():
        wanted = {"filter": {"event": {"name": ["prefect.automation.triggered"]}}}
        events = deployed.request("POST", "/events/filter", wanted)["events"]
        return [event["resource"]["prefect.resource.name"] for event in events]

    wait_for(lambda: "A night regressed" in alerts(), "the alert", 120, 1)

    search, state = run_deployment("bisect/nightly")
    assert state["message"].startswith(f"Cause: code. It is commit {culprit[:10]} (Tidy the loop).")
    deployed.wait_for_tasks(search, {"element 0, trial 3": "Completed", "judge trial 3": "Completed"})

    git(starter, "revert", "--no-edit", culprit)
    _, state = run_deployment("train/nightly")
    assert state["message"].endswith(
        f"Passed against the baseline {baseline.run_id}, with the same bits as the baseline."
    )
    job = baseline.record.partition("/job_runs/")[0]
    history = shell.reprise("history", job, "--credentials", s3.credentials).stdout.splitlines()[1:]
    assert [line.split()[5:7] for line in history] == [
        [word, "val_loss"] for word in ("baseline", "regressed", "passed")
    ]


@pytest.mark.long
def test_the_same_from_the_command_line(deployed, starter, shell):
    good = shell.json("run", "train.yaml")
    bad = shell.json("run", "train.yaml", "runner.learning_rate=1e-5", code=5)
    assert (good["regression"]["verdict"], bad["state"]) == ("no baseline", "succeeded")
    assert bad["regression"]["changes"] == ["config runner.learning_rate: 0.01 -> 1e-05"]
    assert "reprise bisect" in shell.reprise("status", bad["run_id"]).stdout

    said = shell.reprise("bisect", good["run_id"], bad["run_id"], "--json")
    assert json.loads(said.stdout)["suspects"] == ["runner.learning_rate"]
    assert "Trial 2: the bad run again\n  bad\n" in said.stderr

    assert shell.json("accept", bad["run_id"])["run_id"] == bad["run_id"]
    flow_run = deployed.trigger(
        "reproduce/nightly", config="train.yaml", project_dir=str(starter), baseline=True, steps=5
    )
    assert deployed.final_state(flow_run)["message"].startswith("identical\nCompared: only a part of the run")
    rerun = Run(deployed.flow_run(flow_run)["labels"]["reprise.run_folder"])
    assert rerun.folder.facts.rerun.original_id == bad["run_id"]
