"""Telemetry spans and back ends, and the summary of where the time went."""

import json
from collections import Counter

import pytest
import torch

from prefect_reprise.tasks.status.summary import summarize
from rank_runtime.loop import model_spans
from rank_runtime.record.entries import Claim, Note
from rank_runtime.record.folder import RunFolder
from rank_runtime.tracking import telemetry, telemetry_backends
from tests.support.without_prefect import train

CODE = """
import copy

class Runner:
    def run(self):
        ctx, model = rt.context(), torch.nn.Linear(2, 1)
        optimizer, ddp = torch.optim.SGD(model.parameters(), lr=0.1), rt.data_parallel(model)
        rt.track(model=model, optimizer=optimizer)
        for _, step, batch in rt.batches(torch.utils.data.DataLoader(torch.ones(16, 2))):
            time.sleep(0.5 * ctx.rank)
            ddp(batch).sum().backward()
            optimizer.step()
            with rt.span("validation_loop", score=float("nan"), best=torch.tensor(2.0)):
                copy.deepcopy(model)
                if (ctx.attempt, ctx.rank, step) == (0, 1, 6):
                    die_once_saved()
"""
SPANS = {
    *("main_function", "training_loop", "validation_loop", "distributed_code_initialization"),
    *("data_loader_initialization", "model_initialization", "checkpoint_load", "checkpoint_save_sync"),
    *("checkpoint_save_async", "checkpoint_save_finalization"),
}
PER_STEP = {"iteration", "data_loading", "model_forward", "model_backward", "optimizer_update"}
same_process = pytest.mark.xdist_group("telemetry")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    env = {"ENABLE_TELEMETRY": "true", "TELEMETRY_BACKENDS": "logger,File,nvtx,carrier-pigeon"}
    return train(
        tmp_path_factory.mktemp("telemetry"), CODE, ranks=2, env=env, recovery={"checkpoint_every_steps": 4}
    )


def events(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


@pytest.mark.slow
@same_process
def test_our_phases_are_timed_and_a_killed_rank_keeps_its_span(run):
    killed, resumed = map(events, sorted(run.folder.telemetry(0).glob("events_rank_1_*.json")))
    stops = Counter(each["name"] for each in resumed if each["type"] == "stop" and each["elapsed"] > 0)

    assert stops.keys() == SPANS | PER_STEP
    assert [stops[name] for name in sorted(PER_STEP)] == [13, 12, 12, 12, 12]
    assert [each["type"] for each in killed if each["name"] == "validation_loop"][-1] == "start"
    assert next(each for each in killed if each["name"] == "validation_loop")["event"]["metrics"] == {
        "score": "nan",
        "best": 2.0,
    }
    main = resumed[0]["event"]["metrics"]
    assert (main["rank"], main["world_size"], main["checkpoint_strategy"]) == (1, 2, "async")
    assert resumed[-1].keys() == {"type", "id", "name", "count", "pid", "event", "elapsed"}
    assert resumed[-1]["id"] == resumed[0]["id"]


@pytest.mark.slow
@same_process
def test_only_rank_0_logs_and_a_back_end_that_cannot_work_is_skipped(run):
    assert "stop training_loop elapsed=" in (run.folder.telemetry(0) / "rank_0.log").read_text()
    assert not (run.folder.telemetry(0) / "rank_1.log").exists()
    skipped = {note.text.split()[4] for note in run.ledger.all(Note) if note.is_warning}
    assert skipped == {"carrier-pigeon"} | (set() if torch.version.cuda else {"nvtx"})


@pytest.mark.slow
@same_process
def test_the_time_summary_counts_lost_steps_and_names_the_slow_rank(run):
    spent = summarize(run.ledger).as_json()["time"]
    allocated_s = sum(each.time - run.ledger.get(Claim, *each.key).time for each in run.outcomes())

    phases = [spent[key] for key in ("start_up_s", "training_s", "checkpoints_s", "lost_s")]
    assert sum(phases) == pytest.approx(allocated_s, abs=0.01)
    assert spent["lost_s"] > 1.25  # Steps 4 to 6 slept for half a second each, in vain.
    assert spent["training_s"] > 7
    assert spent["goodput"] == pytest.approx(spent["training_s"] / allocated_s, abs=0.001)
    assert spent["slowest_rank"]["rank"] == 1


def test_off_it_makes_nothing():
    assert telemetry.span("a") is telemetry.span("b")


def test_files_rotate_and_an_error_passes_through(tmp_path, monkeypatch):
    monkeypatch.setattr(telemetry_backends, "ROTATE_AT_BYTES", 1000)
    monkeypatch.setattr(telemetry, "_state", type(telemetry._state)())
    telemetry_backends.turn_on(["file", "logger"], RunFolder(tmp_path), 0, 1)
    for _ in range(5):
        with pytest.raises(KeyError), telemetry.span("risky"):
            raise KeyError("lost")

    files = list(tmp_path.glob("telemetry/events_rank_1_*"))
    assert len(files) > 2
    assert Counter(each["type"] for path in files for each in events(path)) == {
        "start": 5,
        "error": 5,
        "stop": 5,
    }
    assert (tmp_path / "telemetry/rank_1.log").read_text().count("error risky error=KeyError") == 5


def test_the_hooks_leave_a_compiled_model_whole(monkeypatch):
    seen, model = [], torch.nn.Linear(2, 1)
    monkeypatch.setattr(telemetry._state, "backends", {"list": seen.append})
    with model_spans.timing([model]):
        torch.compile(torch.nn.Sequential(model), fullgraph=True, backend="eager")(torch.ones(2)).backward()
        model(torch.ones(2))

    assert [each["name"] for each in seen] == ["model_forward"] * 2
