"""The nightly pair with no process on a login node."""

import json
import time
from datetime import UTC, datetime

import pytest

from prefect_reprise.schedule.folder import ScheduleFolder
from prefect_reprise.schedule.timetable import read_schedules
from rank_runtime.errors import BadInput
from rank_runtime.record.files import read_json, to_yaml
from tests.support.prefect_api import PrefectApi
from tests.support.user import Run
from tests.support.waiting import wait_for


@pytest.mark.long
def test_two_nights_end_in_a_verdict_and_reach_prefect_later(slurm, shell, project, tmp_path, monkeypatch):
    homes = {"REPRISE_HOME": str(tmp_path / "home"), "PREFECT_HOME": str(tmp_path / "prefect")}
    monkeypatch.setenv("REPRISE_HOME", homes["REPRISE_HOME"])
    shell = shell.with_(**homes)
    shell.reprise("init")
    starter, folder = (project / "prefect.yaml").read_text(), ScheduleFolder.of(project)
    facts = shell.json("schedule")
    assert [datetime.fromtimestamp(each["time"], UTC).hour for each in facts["next"]] == [2, 4]

    def night(cron):
        """The deployment with that cron becomes due, the other does not, and the waiting job starts."""
        never = (
            starter.replace(cron, "* * * * *")
            .replace("0 2 * * *", "0 0 29 2 *")
            .replace("0 4 * * *", "0 0 29 2 *")
        )
        (project / "prefect.yaml").write_text(never)
        state = folder.root / "schedule.json"
        state.write_text(json.dumps(read_json(state) | {"done_until": time.time() - 61}))
        (job_id,), earlier = slurm.queue(), dict(folder.unreported())
        slurm.call("scontrol", "update", f"job={job_id}", "StartTime=now")
        # The run's own job is queued right after the successor, so one look may find both.
        successor = min(wait_for(lambda: slurm.queue().keys() - {job_id}, "the successor"), key=int)
        slurm.call("scontrol", "update", f"job={successor}", "StartTime=now+1days")
        wait_for(lambda: slurm.queue().keys() == {successor}, "the launch and its run to end")
        (launch,) = [each for path, each in folder.unreported() if path not in earlier]
        return launch

    assert "has no successful run" in night("0 4 * * *").error
    assert Run(night("0 2 * * *").run_folder).ledger.run_state() == "succeeded"
    assert read_json(Run(night("0 4 * * *").run_folder).folder.verdict_file)["verdict"] == "identical"
    assert not (tmp_path / "home/services/prefect.db").exists()

    (project / "prefect.yaml").write_text(starter)
    try:
        api = PrefectApi(facts := shell.json("up"))
        flow_runs = api.request("POST", "/flow_runs/filter", {})
        assert sorted(each["state_type"] for each in flow_runs) == ["COMPLETED", "COMPLETED", "FAILED"]
        assert (len(facts["reported"]), shell.json("up")["reported"]) == (3, [])
        assert [each["paused"] for each in api.request("POST", "/deployments/filter")] == [True] * 3
        shell.reprise("schedule", "--off")
        shell.reprise("up")
        assert [each["paused"] for each in api.request("POST", "/deployments/filter")] == [False] * 3
        assert slurm.queue() == {}
    finally:
        shell.reprise("down")


def schedules_of(project, **deployment):
    entry = {
        "name": "nightly",
        "entrypoint": "prefect_reprise.train",
        "parameters": {"config": "a.yaml"},
    } | deployment
    (project / "prefect.yaml").write_text(to_yaml({"deployments": [entry]}))
    return read_schedules(project)


def test_a_schedule_keeps_its_time_zone_and_its_own_parameters(project):
    own = {"cron": "0 2 * * *", "timezone": "Europe/Berlin", "parameters": {"overrides": ["job.seed=1"]}}
    (schedule,) = schedules_of(project, schedules=[own, {"cron": "* * * * *", "active": False}])

    summer = datetime(2026, 7, 1, 12, tzinfo=UTC).timestamp()
    assert datetime.fromtimestamp(schedule.next_after(summer), UTC) == datetime(2026, 7, 2, 0, tzinfo=UTC)
    assert schedule.request(project).command_line() == ["run", "a.yaml", "job.seed=1"]


@pytest.mark.parametrize(
    "deployment",
    [
        {"schedules": [{"interval": 60}]},
        {"schedules": [{"cron": "61 * * * *"}]},
        {"schedules": [{"cron": "0 2 * * *", "timezone": "Nowhere"}]},
        {"schedules": ["0 2 * * *"]},
        {"schedules": [{"cron": "0 2 * * *"}], "entrypoint": "mine.py:flow"},
        {"schedules": [{"cron": "0 2 * * *"}], "parameters": {"config": "{{ $CONFIG }}"}},
    ],
)
def test_a_schedule_that_slurm_cannot_keep_is_refused(project, deployment):
    with pytest.raises(BadInput, match=r"prefect\.yaml: "):
        schedules_of(project, **deployment)
