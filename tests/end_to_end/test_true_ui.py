"""What the UI shows is so, whatever is pressed there and whatever happens to a flow's process."""

import base64
import re
import sqlite3
import uuid
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.support.browser import open_artifact, press, search
from tests.support.faulty import CRAWLING, Trial, end_flow, history
from tests.support.prefect_api import PrefectApi
from tests.support.repositories import commit
from tests.support.user import Run
from tests.support.waiting import wait_for
from tests.support.without_prefect import write_files, write_project

pytestmark = pytest.mark.xdist_group("ui")
SOURCE = """
class Runner:
    def __init__(self, hold, rate=1.0):
        self.hold, self.rate = Path(hold), rate

    def run(self):
        rt.track(model=torch.nn.Linear(1, 1))
        for step in rt.steps(10**6):
            rt.log(loss=self.rate / (step + 1) if step < 3 or self.rate < 9 else float("nan"), val_ce=self.rate)
            if step > 5 and not self.hold.exists():
                break
            time.sleep(0.2 * self.hold.exists())
"""


@pytest.fixture
def held(shell):
    """The parameters of a run that trains on this machine for as long as the file `hold` exists."""
    (hold := shell.cwd.parent / "hold").touch()
    write_project(shell.cwd, SOURCE, metrics={"val_ce": "min"}, group=uuid.uuid4().hex[:8])
    with (shell.cwd / "config.yaml").open("a") as config:
        config.write(f"  hold: {hold}\n  rate: 1.0\n")
    if shell.host:
        shell.host.hand_over(shell.cwd.parent)
    return {"config": "config.yaml", "project_dir": str(shell.cwd)}


def let_go(shell):
    (shell.cwd.parent / "hold").unlink()


def plots_of(api, flow_run, key):
    content = api.artifacts(flow_run).get(key, {}).get("data", "")
    return [base64.b64decode(each).decode() for each in re.findall(r"base64,([^)]+)", content)]


def wait_for_state(api, flow_run, name):
    wait_for(lambda: api.flow_run(flow_run)["state_name"] == name, f"the state {name}", every_s=1)
    return api.flow_run(flow_run)["state"]


@pytest.mark.long
def test_a_run_is_found_and_watched_while_it_trains_and_stops_when_it_is_deleted(shell, deployed, page, held):
    boxes = ["runner.rate=1.0,9.0 job.scheduler.max_parallel=2"]
    flow_run = deployed.trigger(name="Small-Egret", **held, overrides=boxes, multirun=True)
    run = Run.appearing_in(shell.cwd / "runs")
    wait_for(
        lambda: "nan at step 3" in "".join(plots_of(deployed, flow_run, "reprise-curves")),
        "curves",
        every_s=1,
    )
    wait_for(
        lambda: "rate=1.0" in plots_of(deployed, flow_run, "reprise-curves")[0], "both curves", every_s=1
    )

    expect(open_artifact(page, deployed, flow_run, "reprise-curves").get_by_role("img")).to_have_count(2)
    expect(open_artifact(page, deployed, flow_run, "reprise-elements")).to_contain_text("running, NaN")
    for text in (run.root.name, run.folder.facts.job_path):
        expect(search(page, text)).to_contain_text(f"{run.folder.facts.job_path} {run.root.name}")
    press(page, flow_run, "Delete", "Delete")
    wait_for(lambda: not run.flows(), "the flow to end")

    status = shell.json("status", run.root)
    assert (status["state"], history(run)) == ("cancelled", [("interrupted", "cancel", "stop")])
    assert any("deleted in Prefect" in each for each in status["warnings"])
    assert run.folder.checkpoints(0).steps()


@pytest.mark.long
def test_one_flow_run_is_true_after_a_quick_resume_and_after_a_resume_from_the_terminal(
    shell, deployed, held
):
    flow_run = deployed.trigger(**held)
    (run := Run.appearing_in(shell.cwd / "runs")).wait_for_step(1)
    (flow,) = run.flows()
    flow.suspend()  # So that it sees neither.
    deployed.pause(flow_run)
    deployed.request("POST", f"/flow_runs/{flow_run}/resume")
    wait_for(lambda: deployed.flow_run(flow_run)["state_name"] == "Running", "a second process", every_s=1)
    flow.resume()
    deployed.wait_until_the_worker_lets_go(flow_run, 1)
    assert (run.flows(), deployed.flow_run(flow_run)["state_name"], history(run)) == ({flow}, "Running", [])

    deployed.pause(flow_run)
    wait_for(lambda: not run.flows(), "the pause")
    deployed.assert_tidy(flow_run)
    let_go(shell)
    shell.reprise("resume", run.root)
    assert "goes on in the flow run" in wait_for_state(deployed, flow_run, "Cancelled")["message"]


@pytest.mark.long
def test_a_killed_flow_does_not_stay_running_and_shows_what_it_was_given(shell, deployed, held):
    run = Run(shell.json("run", "config.yaml", "job.seed=3", "--tags", "mine", "--detach")["run_dir"])
    run.wait_for_step(1)
    flow_run = deployed.flow_run_of(run)
    end_flow(run)

    assert "does not stop the training" in wait_for_state(deployed, flow_run, "Crashed")["message"]
    parameters = deployed.flow_run(flow_run)["parameters"]
    assert (parameters["overrides"], parameters["tags"]) == (["job.seed=3"], ["mine"])
    let_go(shell)
    shell.reprise("resume", run.root)
    assert deployed.flow_run(flow_run)["labels"]["reprise.reconnect"] is False

    rerun = deployed.trigger("reproduce/nightly", run=str(run.root), steps=2)
    assert deployed.final_state(rerun)["message"].startswith("identical")
    refused = deployed.trigger(**held, overrides=["runner.rate=1,2"], tags=["odd"])
    assert "turn on `multirun`" in deployed.final_state(refused)["message"]
    found = deployed.flow_run(refused)
    assert (found["name"], "odd" in found["tags"]) == (f"{run.folder.facts.job_path}, not started", True)


@pytest.mark.long
def test_a_cancel_waits_for_a_step_that_outlasts_the_time_to_kill(slurm, shell, deployed):
    (trial := Trial(shell)).crawl(45)
    small = (
        "job.scheduler.num_nodes=1",
        "job.scheduler.ranks_per_node=1",
        "job.scheduler.slurm.signal_lead_s=10",
    )
    (run := trial.trigger(deployed, *small)).wait_for_step(CRAWLING - 1)
    wait_for(lambda: any(row["step"] == CRAWLING - 2 for row in run.metrics()), "the long step")
    deployed.pause(trial.flow_run)
    wait_for(lambda: not run.flows() and not slurm.queue(), "the pause to free the nodes")

    assert run.folder.checkpoints(0).steps()[-1] == CRAWLING


@pytest.mark.long
def test_nights_projects_and_a_bisection_outlast_the_server(shell, held, tmp_path):
    own = shell.with_(REPRISE_HOME=str(tmp_path / "home"), PREFECT_HOME=str(tmp_path / "prefect"))
    own = own.with_(
        PREFECT_PROFILES_PATH=str(tmp_path / "prefect" / "profiles.toml"),
        PREFECT_SERVER_SERVICES_SCHEDULER_ENABLED="true",
    )
    let_go(shell)
    config = (shell.cwd / "config.yaml").read_text()
    limited = config.replace("job:\n", "job:\n  regression: {limits: {loss: +1%}}\n")
    write_files(shell.cwd, {"train.yaml": limited})
    own.reprise("init")
    commit(shell.cwd, "Begin")
    try:
        api = PrefectApi(own.json("up"))
        (second := tmp_path / "second").mkdir()
        own.with_(cwd=second).reprise("init")
        names = own.with_(cwd=second).json("up")["deployments"]
        assert {"train/nightly", "train/nightly-second"} < set(names) == set(own.json("up")["deployments"])

        nightly = api.request("GET", "/deployments/name/train/nightly")
        planned = wait_for(lambda: three_planned(api, nightly), "three nights", every_s=1)
        for days, each in zip((1, 2, 3), planned[::-1], strict=True):
            move_back(tmp_path / "home", each, days)
        assert [api.final_state(each)["name"] for each in planned] == ["Skipped", "Skipped", "Completed"]
        (good,) = (shell.cwd / "runs").iterdir()

        commit(shell.cwd, "Blow up", {"train.yaml": limited.replace("rate: 1.0", "rate: 9.0")})
        bad = api.trigger()
        assert api.final_state(bad)["name"] == "Regressed"
        (trend, *_), table = plots_of(api, bad, "reprise-trend"), api.artifacts(bad)["reprise-trend"]["data"]
        assert ("✕" in trend, "limit +1%" in trend, good.name[-6:] in table) == (True, True, True)

        search = api.trigger("bisect/nightly")
        wait_for(lambda: list(shell.cwd.glob("runs/bisect-*/trials/*/run.json")), "a trial")
        assert "go on training" not in own.reprise("down").stdout
        api = PrefectApi(own.json("up"))
        assert "Blow up" in wait_for_state(api, search, "Completed")["message"]
        assert good.name != api.flow_run(search)["name"] and "bisect-" in api.flow_run(search)["name"]
    finally:
        own.reprise("down")


def three_planned(api, deployment):
    wanted = {"flow_runs": {"deployment_id": {"any_": [deployment["id"]]}}, "sort": "EXPECTED_START_TIME_ASC"}
    found = [each["id"] for each in api.request("POST", "/flow_runs/filter", wanted)]
    return found[:3] if len(found) >= 3 else None


def move_back(home, flow_run, days):
    """As if that night had passed while the server was down."""
    due = (datetime.now(UTC) - timedelta(days=days)).strftime("%F %T.%f")
    (path,) = (each.read_text() for each in home.glob("services/*/database"))
    with closing(sqlite3.connect(path, timeout=60)) as database, database:
        change = "UPDATE flow_run SET expected_start_time = ?, next_scheduled_start_time = ? WHERE id = ?"
        database.execute(change, (due, due, flow_run))
        change = "UPDATE flow_run_state SET state_details = json_set(state_details, '$.scheduled_time', ?)"
        database.execute(f"{change} WHERE flow_run_id = ?", (f"{due}Z", flow_run))
