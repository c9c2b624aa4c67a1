"""A rerun leaves all that its original wrote as it is. The test plays the part of the code where it can."""

import os
import time
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from prefect_reprise.tasks.outputs import outputs, redirect
from prefect_reprise.tasks.outputs.outputs import record_outputs
from prefect_reprise.tasks.reruns.records import Record
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.errors import Unverifiable
from rank_runtime.record.binding import attempt_config
from rank_runtime.record.entries import Allocation, Cause, Claim, Ending
from rank_runtime.record.files import files_under
from rank_runtime.supervisor.outcomes import close_claim
from tests.support.waiting import wait_for
from tests.support.without_prefect import (
    carry_out,
    prepare,
    prepare_rerun,
    verdict_on,
    write_files,
    write_project,
)


def contents_of(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files_under(folder)}


def wait_for_the_file_clock(folder):
    """It lags by a tick."""
    now, probe = time.time(), folder / "clock"
    wait_for(lambda: probe.touch() or probe.stat().st_mtime > now, "a tick", every_s=0.002)


def play(run, code, *, is_noted=True):
    """`code` gets the `runner` section as a rank would."""
    ledger, claim = run.ledger, Claim(element=0, attempt=0, allocation=0, restart=0)
    ledger.add(Allocation(number=0, generation=0, for_reducer=False))
    ledger.add(claim)
    wait_for_the_file_clock(run.folder.private)
    write_files(run.folder.results, {"constant": "1"})
    code(OmegaConf.create(attempt_config(ledger, 0, 0)).runner)
    close_claim(ledger, claim, Ending.SUCCEEDED, Cause.NONE, None)
    if is_noted:
        record_outputs(run.folder)
    wait_for_the_file_clock(run.folder.private)
    return run


@pytest.fixture
def out(project, tmp_path):
    write_project(project, "")
    write_files(tmp_path, {"out/older.txt": "older"})
    return tmp_path / "out"


@pytest.mark.slow
def test_a_script_that_writes_to_its_argument_its_input_and_through_a_link(project, out, tmp_path):
    script = """
        import os, sys
        open(sys.argv[1].removeprefix("--out="), "wb").write(os.urandom(16))
        open("data/cache", "x").write(open("data/raw").read())
        open("linked/notes", "a").write("once")
        open("constant", "w").write("1")
    """
    config = f"job: {{inputs: [data]}}\nscript: {{file: train.py, args: [--out={out}/model]}}"
    write_files(project, {"train.py": script, "config.yaml": config, "data/raw": "raw"})
    (project / "linked").symlink_to(out)
    original = carry_out(prepare(project))
    before = contents_of(out), contents_of(project / "data")
    verdict = verdict_on(carry_out(prepare_rerun(original)))

    assert (contents_of(out), contents_of(project / "data")) == before
    assert [found.name for found in verdict.differences] == [f"{out}/model"]
    assert (verdict.compared, verdict.changes) == ({"files": 4}, [])


@pytest.mark.parametrize("is_noted", [True, False], ids=["format 2", "format 1"])
@pytest.mark.parametrize(
    ("value", "path_of"),
    [
        ("{out}", lambda value: f"{value}/model.pt"),
        ("{out}/with space/", lambda value: f"{value}model.pt"),
        ("{out}/prefix", lambda value: f"{value}.pt"),
        ("{out}/older.txt", lambda value: f"{value}.pt"),
        ("{out}/${{job.timestamp_id}}", lambda value: f"{value}/model.pt"),
        ("{out}/model-%d.pt", lambda value: value % 7),
        ("--lr 1 --to {out}/model.pt", lambda value: value.split()[-1]),
        ("sqlite:///{out}/study.db", lambda value: value.removeprefix("sqlite:///")),
        ("~/out/model.pt", os.path.expanduser),
    ],
)
def test_a_rerun_and_its_rerun_get_their_own(project, out, monkeypatch, value, path_of, is_noted):
    def writing(content):
        def code(runner):
            path = Path(path_of(runner["out"]))
            assert not path.exists()
            path.parent.mkdir(exist_ok=True)
            path.write_text(content)

        return code

    monkeypatch.setenv("HOME", str(out.parent))
    original = play(
        prepare(project, f"+runner.out='{value.format(out=out)}'"), writing("a"), is_noted=is_noted
    )
    before = contents_of(out)
    same = play(prepare_rerun(original), writing("a"))
    other = play(prepare_rerun(same), writing("b"))

    assert before.items() <= contents_of(out).items()
    assert len(contents_of(out)) == len(before) + 2 * ("timestamp_id" in value)
    assert (verdict_on(same).answer, verdict_on(same).compared) == ("identical", {"files": 2})
    assert verdict_on(other).answer == "diverged"


@pytest.mark.parametrize(("is_noted", "answer"), [(True, "identical"), (False, "unverifiable")])
def test_an_output_that_a_later_run_has_overwritten(project, out, is_noted, answer):
    def code(runner):
        Path(runner["out"], "model.pt").write_text("first")

    original = play(prepare(project, f"+runner.out={out}"), code, is_noted=is_noted)
    (out / "model.pt").write_text("of a later run")

    assert verdict_on(play(prepare_rerun(original), code)).answer == answer
    assert (out / "model.pt").read_text() == "of a later run"


def test_what_is_only_read_stays_shared_and_what_is_large_is_linked(project, out, tmp_path, monkeypatch):
    def code(runner):
        assert Path(runner["out"], "older.txt").read_text() == "older"
        Path(runner["out"], "new").write_text(runner["data"])

    write_files(tmp_path, {f"data/{number}": "" for number in range(9)})
    monkeypatch.setattr(redirect, "_MAX_BYTES_TO_COPY", 1)
    monkeypatch.setattr(outputs, "MAX_FILES", 5)
    rerun = play(
        prepare_rerun(play(prepare(project, f"+runner.out={out}", f"+runner.data={tmp_path}/data"), code)),
        code,
    )

    (own,) = rerun.folder.facts.rerun.own_places.values()
    assert Path(own, "older.txt").is_symlink()
    verdict = verdict_on(rerun)
    assert verdict.answer == "identical"
    assert verdict.unseen[0].startswith(f"whether a run wrote to {tmp_path}/data")


@pytest.mark.parametrize("name", ["tool.py", "run.sh", "conf/train.yaml"])
def test_a_path_in_the_code_is_refused_unless_it_may_be_shared(project, out, name):
    write_files(project, {name: f"out: '{out}/model.pt'"})
    original = play(
        prepare(project, f"+runner.data={out}"), lambda _: (out / "model.pt").write_text("weights")
    )
    with pytest.raises(Unverifiable, match=f"{name} names {out}/model.pt, so a rerun would overwrite it"):
        prepare_rerun(original)

    assert list(original.root.parent.iterdir()) == [original.root]
    rerun = play(prepare_rerun(original, f"job.verify.shared_paths=[{out}]"), lambda _: None)
    assert verdict_on(rerun).answer == "identical"
    assert verdict_on(rerun).ignored == {"job.verify.shared_paths": [str(out)]}


def test_an_input_that_was_overwritten_is_refused(project, out):
    original = play(
        prepare(project, f"job.inputs=[{out}/older.txt]"), lambda _: (out / "older.txt").write_text("new")
    )
    with pytest.raises(Unverifiable, match="has overwritten its input"):
        prepare_rerun(original)


def test_a_variable_of_a_setup_line_is_refused_and_edits_to_the_project_are_no_output(project, out):
    write_files(project, {"tool.py": f"sys.path.append('{project}')"})
    edited = play(prepare(project, f"+runner.prompt=/{'a' * 300}"), lambda _: (project / "notes.md").touch())
    assert prepare_rerun(edited).folder.facts.rerun.own_places == {}

    setup = f"job.scheduler.slurm.setup=['export EXP_HOME={out}']"
    with pytest.raises(Unverifiable, match=r"job\.scheduler\.slurm\.setup names"):
        prepare_rerun(play(prepare(project, setup), lambda _: (out / "model.pt").touch()))


def test_links_to_the_newest_folder_and_a_file_that_runs_append_to(project, out):
    def code(runner):
        write_files(Path(runner["out"]), {"step-10/model.pt": "weights"})
        for name in ("latest", "best", "a", "z"):
            Path(runner["out"], name).symlink_to("step-10")
        with open(f"{runner['out']}/all.csv", "a") as file:
            print("this run", file=file)

    write_files(out, {"all.csv": "an earlier run\n"})
    original = play(prepare(project, f"+runner.out={out}"), code)
    before = contents_of(out / "step-10")
    rerun = play(prepare_rerun(original), code)

    assert (contents_of(out / "step-10"), verdict_on(rerun).answer) == (before, "identical")
    more = play(prepare_rerun(original), lambda runner: (code(runner), Path(runner["out"], "more").touch()))
    assert verdict_on(more).first_divergence.detail == "only the second run has it"


@pytest.mark.parametrize(("name", "answer"), [("crashed-once", "identical"), ("best.pt", "unverifiable")])
def test_a_file_that_appeared_in_a_shared_folder_during_one_run_is_listed(project, out, name, answer):
    runs = [
        play(prepare(project, f"+runner.out={out}"), code)
        for code in (lambda _: None, lambda _: (out / name).touch())
    ]
    for run in runs:
        write_files(run.folder.results, {"model.pt": "weights"})
    verdict = compare(*(Record(run.folder) for run in runs))

    assert (verdict.answer, verdict.unseen) == (
        answer,
        [f"{out / name}, which was written while only one of the runs ran"],
    )
