"""A team's server on PostgreSQL, used through the browser: links, a schedule that fires, and a divergence."""

import re

import pytest
from playwright.sync_api import expect

from rank_runtime.record.files import to_yaml
from tests.support.browser import logged_in, open_artifact
from tests.support.user import Run, Shell
from tests.support.waiting import wait_for
from tests.support.wandb_server import WandbServer
from tests.support.without_prefect import write_project

LONG_NAME = "validation/" + "_".join(["a_metric_with_a_long_name"] * 2)
DRIFTS = f"""
class Runner:
    def run(self):
        for step in rt.steps(6):
            rt.log(**{{"{LONG_NAME}": step + float(os.environ.get("DRIFT", 0)) * (step >= 3)}})
"""
DEPLOYMENT = {
    "name": "nightly",
    "entrypoint": "prefect_reprise.reproduce",
    "parameters": {"config": "config.yaml", "overrides": ["job.wandb=null"]},
    "schedules": [{"cron": "0 4 29 2 *"}],
    "work_pool": {"name": "mine"},
}


@pytest.fixture
def member(team_server, project, tmp_path):
    """The shell of one of the team."""
    homes = {"REPRISE_HOME": str(tmp_path / "home"), "PREFECT_HOME": str(tmp_path / "prefect")}
    server = {"PREFECT_API_URL": team_server.url, "PREFECT_API_AUTH_STRING": team_server.password}
    shell = Shell(project, homes | server | {"WANDB_API_KEY": "k" * 40})
    yield shell
    assert shell.json("down")["stopped"] == ["worker"]


def edit_cron(page, deployment_id, cron):
    page.goto(f"/v2/deployments/deployment/{deployment_id}")
    page.get_by_role("complementary").get_by_role("button", name="Open menu").click()
    page.get_by_role("menuitem", name="Edit").click()
    page.get_by_role("dialog").get_by_label("Value").fill(cron)
    page.get_by_role("dialog").get_by_role("button", name="Save").click()
    expect(page.get_by_role("dialog")).to_be_hidden()
    page.goto("about:blank")


@pytest.mark.long
def test_a_schedule_from_the_ui_survives_up_and_fires_and_its_rerun_diverges(
    team_server, member, project, s3, chromium
):
    api = team_server
    with WandbServer() as wandb:
        store = dict(each.removeprefix("job.store.").split("=") for each in s3.overrides())
        write_project(project, DRIFTS, store=store, wandb={"mode": "online", "base_url": wandb.url})
        summary = member.json("run", "config.yaml")
        wandb.shutdown()
    original = api.flow_run_of(Run(summary["run_dir"]))
    (project / "prefect.yaml").write_text(to_yaml({"deployments": [DEPLOYMENT]}))
    assert member.with_(DRIFT="0.5").json("up", "--pool", "mine")["notices"] == []
    deployment = api.request("GET", "/deployments/name/reproduce/nightly")["id"]

    with logged_in(api) as page:
        edit_cron(page, deployment, "* * * * *")
        broken = DEPLOYMENT | {"name": "broken", "entrypoint": "nothing.here"}
        (project / "prefect.yaml").write_text(to_yaml({"deployments": [DEPLOYMENT, broken]}))
        refusal = member.json("up", "--pool", "mine", code=2)["error"]
        assert "reproduce/nightly: kept the change to schedules" in refusal
        (schedule,) = api.request("GET", f"/deployments/{deployment}/schedules")
        assert (schedule["schedule"]["cron"], schedule["parameters"]["config"]) == ("* * * * *", None)

        link = open_artifact(page, api, original, "reprise-wandb").get_by_role("link")
        expect(link).to_have_attribute("href", f"{wandb.url}/team/demo/groups/{summary['run_id']}")
        expect(open_artifact(page, api, original, "reprise-record")).to_contain_text(
            f"reprise rerun {summary['record']}"
        )
        page.goto("about:blank")

        started = {
            "deployments": {"id": {"any_": [deployment]}},
            "flow_runs": {"start_time": {"is_null_": False}},
        }
        night = wait_for(lambda: api.request("POST", "/flow_runs/filter", started), "the cron", every_s=1)[0]
        api.request("POST", f"/deployments/{deployment}/pause_deployment")
        state = api.final_state(night["id"])
        assert (night["auto_scheduled"], state["type"], state["name"]) == (True, "FAILED", "Diverged"), state

        page.goto("/v2/runs")
        expect(page.get_by_role("main")).to_contain_text("Diverged")
        expect(open_artifact(page, api, night["id"], "reprise-verdict")).to_contain_text(
            re.compile(f"diverged: .*step 3, .*{LONG_NAME}")
        )
        plot = open_artifact(page, api, night["id"], "reprise-verdict-plot")
        expect(plot.get_by_role("img")).to_have_js_property("naturalWidth", 720)
        assert "base64" not in page.get_by_role("main").inner_text()

    graph = {"element 0": {"restore record"}, "compare": {"restore record", "element 0"}}
    graph["publish"] = {"restore record", "upload snapshot", "compare"}
    api.assert_graph(night["id"], graph)
