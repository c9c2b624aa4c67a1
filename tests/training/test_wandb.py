"""With the real `wandb` package: offline, and against endpoints on loopback."""

import socket

import pytest

from prefect_reprise.tasks import control
from prefect_reprise.tasks.status.summary import summarize
from rank_runtime.config.elements import REDUCER
from rank_runtime.record.entries import Note
from tests.support.faulty import history
from tests.support.waiting import free_ports
from tests.support.wandb_files import offline_run_of, read_offline_run
from tests.support.wandb_server import WandbServer
from tests.support.without_prefect import carry_out, train

pytestmark = pytest.mark.slow
# Steps 4 and 5 are logged, lost in a crash and run again. Then the second attempt is preempted.
HURT = """
import wandb

class Runner:
    def run(self):
        ctx = rt.context()
        rt.track(model=torch.nn.Linear(1, 1))
        rt.log(before=1, step=0)
        for step in rt.steps(12):
            dist.barrier()
            rt.log(loss=step / 10)
            rt.log(odd=float("nan"))
            if (ctx.attempt, step) == (0, 6):
                raise ValueError
            if (ctx.attempt, step, ctx.rank) == (1, 9, 0):
                os.kill(os.getpid(), signal.SIGUSR2)
                time.sleep(1)
        wandb.log({"mine": ctx.rank})
        wandb.summary["seed"] = wandb.config["job"]["seed"]

class Reducer:
    def reduce(self):
        rt.log(total=3)
"""
SHORT = """
import wandb

class Runner:
    def run(self):
        for step in rt.steps(3):
            rt.log(loss=step)
        time.sleep(1.5)  # Until our rows have moved W&B's own step on.
        wandb.log({"mine": 1}, step=0)
        rt.log(last=1)
        wandb.finish()
"""
OFTEN = {"checkpoint_every_steps": 4}


def steps_and_losses(rows):
    return [(row["train_step"], row["loss"]) for row in rows if "loss" in row]


def warnings(run):
    return [note.text for note in run.ledger.all(Note) if note.is_warning]


def test_offline_attempts_are_one_history(project):
    options = {"wandb": {"entity": "team", "job_type": "trial"}, "tags": ["a"], "seed": 5, "recovery": OFTEN}
    run = train(project, HURT, ranks=2, reducer=True, **options)
    logged, run_id = offline_run_of(run), run.root.name

    assert [ending for ending, _, _ in history(run)] == ["crashed", "interrupted", "succeeded"]
    assert steps_and_losses(logged.history) == [(step, step / 10) for step in range(12)]
    assert [row["mine"] for row in logged.history if "mine" in row] == [0]
    facts = logged.run
    assert (facts.run_id, facts.run_group, facts.entity, facts.job_type) == (
        f"{run_id}-0",
        run_id,
        "team",
        "trial",
    )
    assert (list(facts.tags), logged.summary["seed"], logged.summary["mpi_size"]) == (["a"], 5, 2)
    assert logged.config["JOB_INFO/job_local_path"] == str(run.root)
    assert "element-000000/attempt-002/rank-000000.log" in logged.files
    (preempted,) = map(read_offline_run, run.folder.wandb(0).glob("earlier/before-attempt-002-*/*.wandb"))
    assert (preempted.run.run_id, preempted.was_preempted, logged.was_preempted) == (
        facts.run_id,
        True,
        False,
    )
    assert [row["total"] for row in offline_run_of(run, REDUCER).history] == [3]
    assert warnings(run) == []


def test_online_no_step_is_dropped_or_doubled(project, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    with WandbServer() as server:
        run = train(project, HURT, wandb={"mode": "online", "base_url": server.url}, recovery=OFTEN)
        server.shutdown()

    assert warnings(run) == []
    assert (server.run_ids, server.was_preempted) == ({f"{run.root.name}-0"}, True)
    assert steps_and_losses(server.rows("history.jsonl")) == [(step, step / 10) for step in range(12)]
    assert summarize(run.ledger).as_json()["wandb"] == f"{server.url}/team/demo/groups/{run.root.name}"


@pytest.mark.long
def test_an_online_attempt_takes_over_from_an_offline_one(project, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    with WandbServer() as server:
        options = {"wandb": {"base_url": server.url}, "recovery": OFTEN | {"max_restarts": 0}}
        monkeypatch.setenv("WANDB_MODE", "offline")
        run = train(project, HURT, **options, expect="failed")
        run.folder.variables_file.write_text(
            run.folder.variables_file.read_text().replace('"offline"', '"online"')
        )
        monkeypatch.setenv("WANDB_MODE", "online")
        control.resume(run.folder)
        carry_out(run)
        server.shutdown()

    assert steps_and_losses(server.rows("history.jsonl")) == [(step, step / 10) for step in range(12)]
    assert not list(run.folder.wandb(0).glob("wandb/offline-run-*"))


@pytest.mark.parametrize("endpoint", ["refuses", "never answers"])
def test_a_bad_endpoint_costs_one_warning(project, monkeypatch, endpoint):
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = free_ports(1)[0] if endpoint == "refuses" else silent.getsockname()[1]
        run = train(
            project, SHORT, wandb={"mode": "online", "base_url": f"http://127.0.0.1:{port}", "timeout_s": 10}
        )

    (warning,) = warnings(run)
    assert warning.startswith("W&B cannot be used")
    rows = offline_run_of(run).history
    assert steps_and_losses(rows) == [(0, 0), (1, 1), (2, 2)]
    assert [name for row in rows for name in row if name in ("mine", "last")] == ["mine", "last"]


def test_debug_turns_it_off_whatever_the_variables_say(project, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "a/b")
    run = train(project, SHORT, wandb=True, debug=True)

    assert not list(run.root.rglob("*.wandb"))
