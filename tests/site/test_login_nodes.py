"""A user lands on another login node each day, and the site may end their processes there."""

import os
import signal
import sqlite3
import ssl
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import httpx
import psutil
import pytest

from prefect_reprise.services import database
from prefect_reprise.tasks.relay import open_relay
from rank_runtime.record.files import read_json
from tests.support.faulty import Trial
from tests.support.hosts import Host
from tests.support.prefect_api import PrefectApi
from tests.support.user import Run, finish
from tests.support.waiting import wait_for

ONE_RANK = ["job.scheduler.num_nodes=1", "job.scheduler.ranks_per_node=1"]


@pytest.fixture
def two_shells(slurm, shell, shared, tmp_path):
    first = shell.with_(REPRISE_HOME=str(tmp_path / "home"), PREFECT_HOME=str(tmp_path / "prefect"))
    with Host(shared, "login2") as host:
        yield first, first.on(host)
        first.reprise("down")


def daemons(tmp_path, host="*"):
    files = (tmp_path / "home/services").glob(f"{host}/*.json")
    pids = (read_json(path)["pid"] for path in files if path.stem in ("server", "worker"))
    return [
        pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    ]


@pytest.mark.long
def test_one_server_one_worker_and_one_history_from_either_node(two_shells, tmp_path):
    first, second = two_shells
    trial = Trial(first)
    trial.crawl()
    first_host = first.json("up")["worker_host"]
    run = trial.start(*ONE_RANK, "--detach")
    finish(trial.command)
    run.wait_for_step(5)

    assert second.json("status", run.root.name)["has_flow"]
    assert second.json("cancel", run.root.name)["state"] == "cancelled"
    trial.hurry()
    assert second.json("resume", run.root.name)["state"] == "succeeded"
    facts = second.json("up")
    assert (facts["worker_host"], daemons(tmp_path, "login2")) == (first_host, [])
    assert facts["api_url"].startswith("https://")
    assert run.root.name in second.with_(COLUMNS="300").call("prefect", "flow-run", "ls").stdout
    assert (second.json("down")["stopped"], daemons(tmp_path)) == (["worker", "server"], [])

    def states(shell):
        return sorted(
            each["state_type"] for each in PrefectApi(shell.json("up")).request("POST", "/flow_runs/filter")
        )

    assert states(second) == ["CANCELLED", "COMPLETED"]
    assert [path.name for path in (tmp_path / "home").rglob("prefect.db*")] == ["prefect.db"]
    for pid in daemons(tmp_path, "login2"):
        os.killpg(pid, signal.SIGKILL)
    assert states(first) == ["CANCELLED", "COMPLETED"]
    assert len(daemons(tmp_path, first_host)) == 2


def test_the_way_for_other_hosts_takes_only_tls_with_its_own_certificate(tmp_path):
    with (
        HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server,
        open_relay("127.0.0.1", server.server_port, certificate := tmp_path / "route.pem") as port,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        trusted = ssl.create_default_context(cafile=certificate)
        trusted.verify_flags |= ssl.VERIFY_X509_STRICT  # As from Python 3.13 on.
        answer = httpx.get(f"https://127.0.0.1:{port}/route.pem", verify=trusted, trust_env=False)

        assert answer.content == certificate.read_bytes() and b"PRIVATE" not in answer.content
        for scheme in ("http", "https"):
            with pytest.raises(httpx.TransportError):
                httpx.get(f"{scheme}://127.0.0.1:{port}/", trust_env=False)
        server.shutdown()


def rows(path):
    with closing(sqlite3.connect(path)) as connection:
        return [value for (value,) in connection.execute("SELECT * FROM runs")]


def insert(path, value):
    """The connection is returned open, so that the row is still only in the database's log."""
    connection = sqlite3.connect(path, isolation_level=None)
    for statement in (
        "PRAGMA journal_mode=WAL",
        "CREATE TABLE IF NOT EXISTS runs (a)",
        f"INSERT INTO runs VALUES ({value})",
    ):
        connection.execute(statement)
    return closing(connection)


def test_the_database_of_the_first_release_is_taken_over_and_never_opened_in_the_home(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path))
    released = tmp_path / "services/some-host/prefect/prefect.db"
    released.parent.mkdir(parents=True)
    with insert(released, 1):
        working = database.check_out(last_host="some-host")
    assert not working.is_relative_to(tmp_path)
    with insert(working, 2):
        database.save()
    with insert(working, 3):
        pass

    assert rows(database.check_out(last_host=os.uname().nodename)) == [1, 2, 3]
    assert rows(database.check_out(last_host="some-host")) == [1, 2]
    assert rows(released) == [1]
    database.discard()


@pytest.mark.long
def test_the_server_sleeps_until_it_is_needed_and_comes_back_when_it_is_killed(slurm, shell, tmp_path):
    homes = {"REPRISE_HOME": str(tmp_path / "home"), "PREFECT_HOME": str(tmp_path / "prefect")}
    own = shell.with_(**homes, REPRISE_SLEEP_AFTER_S="5")
    own.reprise("init")

    def awake():
        return [each for pid in daemons(tmp_path) for each in psutil.Process(pid).children()]

    try:
        api = PrefectApi(own.json("up"))
        wait_for(lambda: not awake(), "the server and the worker to end")
        nightly = api.request("GET", "/deployments/name/train/nightly")["id"]
        due = datetime.now(UTC) + timedelta(seconds=150)
        state = {"type": "SCHEDULED", "state_details": {"scheduled_time": due.isoformat()}}
        flow_run = api.request("POST", f"/deployments/{nightly}/create_flow_run", {"state": state})["id"]
        wait_for(lambda: not awake(), "them to end again")
        assert datetime.now(UTC) < due
        run = Run.appearing_in(shell.cwd / "runs")
        assert 0 <= run.folder.facts.created - due.timestamp() < 20
        wait_for(lambda: run.ledger.run_state() == "succeeded" and not awake(), "the night to be over")
        assert api.final_state(flow_run)["name"] == "Completed"

        for pid in daemons(tmp_path):
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not daemons(tmp_path), "the keepers to end")
        own.reprise("history")
        wait_for(lambda: len(daemons(tmp_path)) == 2, "both to be back")
        assert api.tasks(flow_run)["element 0"]["state_name"] == "Completed"
        assert api.final_state(api.trigger())["type"] == "COMPLETED"
    finally:
        own.reprise("down")
