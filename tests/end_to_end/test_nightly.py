"""The main job: the deployment, through the `prefect` command and a real worker."""

import base64
import json
import os
import re
import stat
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from rank_runtime.config.elements import REDUCER
from rank_runtime.record.files import read_yaml
from tests.support.user import Run
from tests.support.waiting import wait_for

pytestmark = pytest.mark.xdist_group("nightly")


@pytest.fixture(scope="module")
def night(deployed, s3, services):
    overrides = s3.overrides()
    said = services.call(
        "prefect", "deployment", "run", "train/nightly", "-p", f"overrides={json.dumps(overrides)}"
    )
    flow_run = re.search(r"UUID: (\S+)", said.stdout)[1]
    state = deployed.final_state(flow_run)
    assert state["type"] == "COMPLETED", state["message"]
    return SimpleNamespace(flow_run=flow_run, overrides=overrides)


def test_the_deployment_trains_on_two_nodes_and_leaves_its_record_in_the_bucket(
    night, deployed, slurm, s3, shell
):
    flow_run = night.flow_run
    run = Run(deployed.flow_run(flow_run)["labels"]["reprise.run_folder"])
    summary = shell.json("status", run.root.name)

    assert run.root.parent == deployed.folder / "runs"
    assert (summary["state"], summary["unsynced"], slurm.queue()) == ("succeeded", [], {})
    for element in summary["elements"]:
        ranks = [read_yaml(run.folder.cluster_env(element["index"], rank)) for rank in (0, 1)]
        assert len({rank["node"] for rank in ranks}) == 2
        assert {rank["job"]["SLURM_JOB_ID"] for rank in ranks} == {element["job_id"]}
        losses = [row["values"]["loss"] for row in run.metrics(element=element["index"])]
        assert losses[0] > 8 > 4.5 > losses[-1]
    assert all(score["bits_per_byte"] < 4 for score in run.result("held_out.json"))

    reducer_job = summary["reducer"]["job_id"]
    assert reducer_job not in {element["job_id"] for element in summary["elements"]}
    assert slurm.job(reducer_job)["NumNodes"] == "1"
    assert run.ledger.last_claim(REDUCER).time > max(run.outcomes(element)[-1].time for element in (0, 1))

    stored = s3.listing(summary["record"]).keys()
    assert {"config.yaml", "job_env.yaml", "launch_info.yaml", "git_diff.txt", "code.tar.gz"} <= stored
    assert {"cluster_env/RANK_000001.yaml", "cluster_env/element-000001/RANK_000001.yaml"} <= stored
    assert {"results/held_out.json", "manifest.json"} <= stored
    history = yaml.safe_load(s3.read(summary["record"].split("/job_runs/")[0] + "/job_history.yaml"))
    assert (history[0]["reproduce_dir"], history[0]["state"]) == (summary["record"], "succeeded")

    graph = {
        "resolve config": set(),
        "snapshot code": {"resolve config"},
        "upload snapshot": {"snapshot code"},
        "element 0": {"snapshot code"},
        "element 1": {"snapshot code"},
        "reduce": {"snapshot code", "element 0", "element 1"},
        "check regression": {"snapshot code", "reduce"},
        "publish": {"snapshot code", "upload snapshot", "check regression"},
    }
    deployed.assert_graph(flow_run, graph)
    # Each task spans its work, so the edges are the order in which things happened.
    tasks = deployed.tasks(flow_run)
    for name, element in (("element 0", 0), ("element 1", 1)):
        job_id = summary["elements"][element]["job_id"]
        assert f"This task runs in Slurm job {job_id}, on n" in deployed.logs(flow_run, tasks[name]["id"])
        start, end = (
            datetime.fromisoformat(tasks[name][key]).timestamp() for key in ("start_time", "end_time")
        )
        assert run.ledger.last_claim(element).time <= start < run.outcomes(element)[-1].time <= end
    curves = base64.b64decode(
        deployed.artifacts(flow_run)["reprise-curves"]["data"].partition(",")[2]
    ).decode()
    assert re.findall(r"element \d \(.*?\)", curves) == ["element 0 (lr=0.001)", "element 1 (lr=0.006)"]
    assert "bits per byte" in deployed.logs(flow_run)
    secrets = [deployed.password.encode(), s3.settings["aws_secret_access_key"].encode()]
    for path in (path for path in run.root.rglob("*") if path.is_file()):
        assert not any(secret in path.read_bytes() for secret in secrets), path


def test_the_next_deployment_plays_that_run_again_from_the_bucket(night, deployed, slurm, s3):
    original = Run(deployed.flow_run(night.flow_run)["labels"]["reprise.run_folder"])
    record, hidden = original.folder.facts.record, original.root.with_name("hidden")
    original.root.rename(hidden)
    try:
        flow_run = deployed.trigger("reproduce/nightly", overrides=night.overrides)
        state = deployed.final_state(flow_run)
    finally:
        hidden.rename(original.root)

    assert state["type"] == "COMPLETED", state["message"]
    assert state["message"].startswith("identical\nCompared: the whole run: steps 0 to 149 of 2 element(s)")
    rerun = Run(deployed.flow_run(flow_run)["labels"]["reprise.run_folder"])
    assert (rerun.folder.facts.rerun.original, rerun.folder.facts.launcher) == (record, "dask")


@pytest.mark.parametrize(
    ("name", "cron"), [("train/nightly", "0 2 * * *"), ("reproduce/nightly", "0 4 * * *")]
)
def test_the_deployments_have_their_schedules(deployed, name, cron):
    (schedule,) = deployed.request("GET", f"/deployments/name/{name}")["schedules"]

    assert schedule["schedule"]["cron"] == cron


def test_the_private_server_wants_a_password_that_only_its_owner_can_read(deployed):
    assert httpx.post(f"{deployed.url}/flow_runs/filter").status_code == 401
    for path in (deployed.password_file, Path(os.environ["PREFECT_HOME"], "profiles.toml")):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_bad_input_fails_the_flow_run_without_a_traceback(deployed):
    flow_run = deployed.trigger(overrides=["job.sed=1"], tags=["typed"])
    state = deployed.final_state(flow_run)

    assert (state["type"], state["message"]) == (
        "FAILED",
        "job.sed is not a known key. Did you mean job.seed?",
    )
    assert "typed" in deployed.flow_run(flow_run)["tags"]
    wait_for(lambda: "Finished in state Failed('job.sed" in deployed.logs(flow_run), "the end of the log")
    assert "Traceback" not in deployed.logs(flow_run)
