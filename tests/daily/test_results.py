"""Finding runs, ranking their elements, reducing them again and cleaning up, on records written by hand."""

import csv
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from prefect_reprise import open_run
from prefect_reprise.cli.app import main
from prefect_reprise.starter import write_starter
from prefect_reprise.tasks.models.verdict import RerunVerdict
from prefect_reprise.tasks.regression.accept import accept
from prefect_reprise.tasks.results.outputs import describe_outputs
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.origin import Origin
from prefect_reprise.tasks.runs.reduction import plan_reduction
from rank_runtime.errors import BadInput
from rank_runtime.outputs.journal import Journal, Kind
from rank_runtime.record.entries import Ended, Ending
from rank_runtime.record.files import (
    digest_of,
    digest_of_file,
    files_under,
    read_yaml,
    to_yaml,
    write_atomically,
    write_json,
)
from rank_runtime.record.pid_files import write_pid_file
from rank_runtime.record.rows import encode_row
from tests.support.by_hand import end
from tests.support.user import Run
from tests.support.without_prefect import carry_out, prepare, prepare_rerun, train, warnings_of, write_files

CONFIG = {
    "job": {"scheduler": {"mode": "local"}},
    "runner": {"_target_": "mine.Runner", "lr": 1, "name": "a"},
}


@pytest.fixture(autouse=True)
def in_project(project, monkeypatch):
    write_files(project, {"mine.py": "", "config.yaml": to_yaml(CONFIG)})
    monkeypatch.chdir(project)
    monkeypatch.setenv("REPRISE_HOME", str(project.parent / "home"))


def finished(project, *overrides, losses=((1.0,),), steps=()):
    """A run in which each element has logged its losses, or has failed if it has none."""
    run = prepare(project, *overrides, multirun=True)
    for element, values in enumerate(losses):
        rows = (
            {"step": step, "values": {"loss": value, "accuracy": step}} for step, value in enumerate(values)
        )
        write_atomically(run.folder.metrics(element, 0), b"".join(map(encode_row, rows)))
        end(run, Ending.SUCCEEDED if values else Ending.REFUSED, element)
    for step in steps:
        manifest = {"digests_by_rank": [{"rank-000000.pt": digest_of(bytes(1000))}]}
        write_json(run.folder.checkpoints(0).at(step) / "complete.json", manifest)
        write_atomically(run.folder.checkpoints(0).at(step) / "rank-000000.pt", bytes(1000))
    run.ledger.add(Ended(allocation=0, generation=0, state="COMPLETED"))
    return run


def test_rows_have_typed_values_and_sort_by_the_best(project, ask):
    sweep = finished(project, "runner.lr=0.5,2,3", losses=[(3.0, 1.0, 2.0), (5.0, "nan"), (4.0, 1.5)])
    other = finished(project, "runner.name=b")

    by_last, by_best = (ask("results", sweep.root, "--sort", name)["rows"] for name in ("loss", "loss_best"))
    assert [[row["element"] for row in rows] for rows in (by_last, by_best)] == [[2, 0, 1], [0, 2, 1]]
    assert by_best[0] == {
        "run_id": sweep.root.name,
        "element": 0,
        "state": "succeeded",
        "values": {"runner.lr": 0.5},
        "metrics": {"loss": 2.0, "accuracy": 2},
        "best": {"loss": 1.0},
        "least": {"loss": 1.0, "accuracy": 0},
        "most": {"loss": 3.0, "accuracy": 2},
    }
    assert ask("results", sweep.root, other.root)["rows"][-1]["values"] == {
        "runner.lr": 1,
        "runner.name": "b",
    }
    assert "Did you mean loss" in ask("results", "last", "--sort", "los", code=2)["error"]


def test_a_metric_has_a_best_only_if_its_direction_is_declared(project, ask):
    losses = [(1.0,), (1.0, 1.0)]
    unknown = finished(project, "runner.lr=1,2", losses=losses)
    declared = finished(project, "runner.lr=1,2", "job.metrics.accuracy=max", losses=losses)
    limited = finished(project, "runner.lr=1,2", "job.regression.limits.accuracy=+1", losses=losses)

    assert [name for name in open_run(unknown.root).results()[0] if "accuracy_" in name] == [
        "accuracy_min",
        "accuracy_max",
    ]
    assert "nothing says whether" in ask("results", unknown.root, "--sort", "accuracy_best", code=2)["error"]
    assert "accuracy_max" in ask("outputs", unknown.root, "--best", "accuracy", code=2)["error"]
    for run, column, first in (
        (unknown, "accuracy_max", 1),
        (declared, "accuracy", 1),
        (limited, "accuracy", 0),
    ):
        assert ask("results", run.root, "--sort", column)["rows"][0]["element"] == first


def test_a_script_sweep_shows_the_swept_arguments_and_no_escape_reaches_the_terminal(project, capsys):
    entries = [
        {"config": {"script.args": ["--data", "x", "--lr", lr, f"depth={lr[-1]}"]}} for lr in ("0.1", "0.2")
    ]
    write_files(project, {"train.py": "", "sweep.yaml": to_yaml({"array": entries})})
    run = prepare(project, "job.scheduler.mode=local", config="train.py", array="sweep.yaml")
    write_atomically(
        run.folder.metrics(0, 0), encode_row({"step": 0, "values": {"a\x1b[2J": "\x1b]0;b\x07\x9b"}})
    )

    assert list(open_run(run.root).results()[1].items())[3:5] == [("lr", 0.2), ("depth", 2)]
    assert open_run(run.root).status()["elements"][0]["label"] == "lr=0.1, depth=1"
    assert [main(["results", "last", *option]) for option in ([], ["--csv"])] == [0, 0]
    assert not {"\x1b", "\x07", "\x9b"} & set(capsys.readouterr().out)


def test_a_reduction_gets_neither_the_old_reducers_files_nor_an_unfinished_elements(project):
    run = finished(project, "runner.lr=1,2", "+reducer._target_=mine.Reducer", losses=[(1.0,), ()])
    write_files(project, {"mine.py": "class Runner: ...\nclass Reducer: ..."})
    for element, name in (0, "done"), (1, "half"), (-1, "summary"):
        write_atomically(run.folder.results / name, "1")
        Journal(run.folder, element).add(Kind.REPLACED, f"results/{name}")
    reduction = create_run(plan_reduction(Origin(str(run.root), ["+reducer._target_=mine.Reducer"])))

    assert [path.name for path in reduction.results.iterdir()] == ["done"]


def test_two_new_projects_of_one_name_are_two_jobs(tmp_path):
    names = []
    for parent in "ab":
        (folder := tmp_path / parent / "my model").mkdir(parents=True)
        write_starter(folder)
        names.append(read_yaml(folder / "train.yaml")["job"]["project"])

    assert names == ["my-model", "my-model-2"]


def test_csv_holds_no_formula_and_keeps_negative_numbers(project, capsys):
    finished(project, """runner.name='=1+1','@a;=b',-x""", losses=[(-1.0,)] * 3)
    assert main(["results", "last", "--csv"]) == 0

    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [(row["runner.name"], row["loss"]) for row in rows] == [
        ("'=1+1", "-1.0"),
        ("'@a;=b", "-1.0"),
        ("'-x", "-1.0"),
    ]


def test_a_notebook_gets_flat_rows_without_prefect_or_torch(project):
    run = finished(project, "runner.lr=1,2", losses=[(3.0, 1.0), (2.0,)])
    code = """
import sys, prefect_reprise
run = prefect_reprise.open_run("last")
print(run.status()["state"], len(run.results()), len(run.metrics()), {"prefect", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "succeeded 2 3 set()\n"
    place = {"run_id": run.root.name, "element": 1}
    assert open_run(run.root).metrics()[-1] == place | {"step": 0, "loss": 2.0, "accuracy": 0}
    assert open_run(run.root).results()[1].items() >= (place | {"runner.lr": 2, "loss_best": 2.0}).items()


def test_last_and_a_part_of_an_id_stand_for_a_run_and_history_filters(project, ask, tmp_path, monkeypatch):
    finished(project, "job.timestamp_id=first-try", "job.tags=[mine]")
    finished(project, "job.timestamp_id=second-try", losses=[()])
    write_files(tmp_path / "other", {"mine.py": "", "config.yaml": to_yaml(CONFIG)})
    finished(tmp_path / "other", "job.timestamp_id=elsewhere")

    assert [ask("status", name)["run_id"] for name in ("last", "irst", "where")] == [
        "second-try",
        "first-try",
        "elsewhere",
    ]
    monkeypatch.chdir(tmp_path)
    assert "there is none" in ask("clean", "last", "--yes", code=2)["error"]
    assert "2 runs have try in their id" in ask("status", "try", code=2)["error"]
    for options, names in ((["--state", "failed"], ["second-try"]), (["--tag", "mine"], ["first-try"])):
        assert [entry["run_id"] for entry in ask("history", *options)["runs"]] == names
    assert len({entry["project_dir"] for entry in ask("history")["runs"]}) == 2


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion_knows_the_commands_and_their_options(shell, capsys):
    assert main(["completion", shell]) == 0
    assert "new-code" in (script := capsys.readouterr().out)
    assert (
        shell != "bash"
        or subprocess.run(["bash", "-n"], input=script, text=True, check=False).returncode == 0
    )


def test_clean_lists_then_frees_old_checkpoints_and_spares_what_is_needed(project, ask):
    plain, baseline, watched = (finished(project, f"job.run_name={name}", steps=[1, 2, 3]) for name in "abc")
    failed = finished(project, losses=[()], steps=[1, 2])
    accept(str(baseline.root), None)
    write_pid_file(watched.folder.flow_pid_file("live"), os.getpid())
    rerun = end(prepare_rerun(plain))
    rerun.ledger.add(Ended(allocation=0, generation=0, state="COMPLETED"))
    write_json(rerun.folder.checkpoints(0).at(3) / "complete.json", {})
    verdict = RerunVerdict(answer="identical", original=str(plain.root), run_id="", run_dir="")
    verdict.store(rerun.folder.verdict_file)

    def steps():
        return [each.folder.checkpoints(0).steps() for each in (plain, baseline, watched, failed, rerun)]

    size = 2 * (1000 + (plain.folder.checkpoints(0).at(1) / "complete.json").stat().st_size) + 3
    assert ask("clean")["freed_bytes"] == size
    assert steps() == [[1, 2, 3], [1, 2, 3], [1, 2, 3], [1, 2], [3]]
    assert ask("clean", "--yes")["freed_bytes"] == size
    assert steps() == [[3], [1, 2, 3], [1, 2, 3], [1, 2], []]

    assert "may still be running" in ask("clean", baseline.root, watched.root, "--yes", code=2)["error"]
    assert "There is no run" in ask("clean", baseline.root, "nothing", "--yes", code=2)["error"]
    assert "its job's baseline" in ask("clean", baseline.root, "--yes")["items"][0]["what"]
    assert (baseline.root.exists(), watched.root.exists()) == (False, True)


def test_clean_deletes_only_by_a_whole_id_that_one_run_has(project, ask, tmp_path, monkeypatch):
    other = tmp_path / "other"
    write_files(other, {"mine.py": "", "config.yaml": to_yaml(CONFIG)})
    first = finished(project, "job.timestamp_id=exp1")
    monkeypatch.chdir(other)
    assert "another project's" in ask("clean", "exp1", "--yes", code=2)["error"]
    second = finished(other, "job.timestamp_id=exp1", f"job.run_dir={tmp_path}/scratch")

    assert f"{second.root} or {first.root}" in ask("clean", "exp1", "--yes", code=2)["error"]
    assert ask("status", "exp1")["run_dir"] == str(second.root)
    ask("clean", second.root, "--yes")
    monkeypatch.chdir(project)
    for part in ("xp1", "last"):
        assert "is no whole run id" in ask("clean", part, "--yes", code=2)["error"]
    assert (first.root.exists(), second.root.exists()) == (True, False)
    assert ask("clean", "exp1", "--yes")["is_deleted"] and not first.root.exists()


def test_clean_spares_what_a_live_run_reads_and_the_fallback_of_a_damaged_checkpoint(project, ask):
    read, repeated, damaged = (finished(project, f"job.run_name={name}", steps=[1, 2, 3]) for name in "abc")
    (damaged.folder.checkpoints(0).at(3) / "rank-000000.pt").write_text("cut off")
    for live in (
        prepare(project, f"job.inputs=[{read.folder.checkpoints(0).at(1)}]"),
        prepare_rerun(repeated),
    ):
        write_pid_file(live.folder.flow_pid_file("live"), os.getpid())
    ask("clean", "--yes")

    assert [run.folder.checkpoints(0).steps() for run in (read, repeated, damaged)] == [
        [1, 3],
        *[[1, 2, 3]] * 2,
    ]
    for run in (read, repeated):
        assert "is still going, and reads from" in ask("clean", run.root, "--yes", code=2)["error"]


@pytest.mark.slow
def test_outputs_lists_and_copies_each_elements_files(project, ask, tmp_path):
    source = f"""
        class Runner:
            def run(self):
                element = rt.context().element
                rt.log(loss=abs(element - 1))
                torch.save(torch.tensor(element), "{tmp_path}/model.pt")
                Path("notes.txt").write_text("x" * 5000)
    """
    run = train(project, source, scheduler={"num_array_jobs": 3})
    files = ask("outputs", run.root)["files"]

    assert [(each["element"], Path(each["path"]).stat().st_size) for each in files] == [
        (index // 2, each["bytes"]) for index, each in enumerate(files)
    ]
    assert ask("outputs", run.root, "--element", "2")["files"] == files[4:]
    ask("outputs", run.root, "--best", "loss", "--to", "best")
    assert (sorted(os.listdir("best")), torch.load("best/model.pt")) == (["model.pt", "notes.txt"], 1)
    assert "has other content" in ask("outputs", run.root, "-e", "0", "--to", "best", code=2)["error"]
    ask("outputs", run.root, "--to", "all")
    assert [torch.load(f"all/element-{index}/model.pt") for index in range(3)] == [0, 1, 2]
    assert "no such column" in ask("outputs", run.root, "--best", "accuracy", code=2)["error"]
    assert all("model.pt" in line for line in describe_outputs(run.folder)[:3])


@pytest.mark.slow
def test_todays_reducer_gets_the_finished_elements_and_the_original_stays(project):
    parent = finished(project, "runner.lr=1,2,3", losses=[(1.0,), (), (3.0,)])
    write_files(parent.folder.results, {"0.txt": "a", "2.txt": "c"})
    before = {path: digest_of_file(path) for path in files_under(parent.root)}
    with pytest.raises(BadInput, match="has no reducer"):
        create_run(plan_reduction(Origin("last")))
    reducer = """
    import rank_runtime as rt

    class Reducer:
        def __init__(self, joint):
            self.joint = joint

        def reduce(self):
            ctx = rt.context()
            texts = [(ctx.results_dir / f"{element}.txt").read_text() for element in ctx.elements]
            (ctx.results_dir / "0.txt").write_text(self.joint.join(texts))
    """
    config = CONFIG | {"reducer": {"_target_": "mine.Reducer", "joint": "-"}}
    write_files(project, {"mine.py": reducer, "config.yaml": to_yaml(config)})
    run = carry_out(Run(create_run(plan_reduction(Origin("last", ["reducer.joint=and"]))).root))

    assert (run.folder.results / "0.txt").read_text() == "aandc"
    assert (run.folder.facts.parent, "Only 2 of 3" in warnings_of(run)) == (str(parent.root), True)
    assert [(row["runner.lr"], row["loss"]) for row in open_run(run.root).results()] == [(1, 1.0), (3, 3.0)]
    assert {path: digest_of_file(path) for path in files_under(parent.root)} == before
    with pytest.raises(BadInput, match="nothing is trained again"):
        create_run(plan_reduction(Origin(str(parent.root), ["runner.lr=5"])))
