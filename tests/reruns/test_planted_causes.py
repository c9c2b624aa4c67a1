"""Each rerun is made from the S3 record alone: the project and the original's folder are gone."""

import base64
import html
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.origin import Origin
from prefect_reprise.tasks.runs.rerun import RerunOptions, original_of, plan_rerun
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.record.files import read_json
from tests.support.faulty import end_flow
from tests.support.user import PROJECTS, REPOSITORY, Run
from tests.support.waiting import wait_for
from tests.support.without_prefect import carry_out, write_files

pytestmark = pytest.mark.xdist_group("planted causes")
DATA = {f"rank-{rank}.txt": "1 2 3 4 5 6 7 8 9 1 2 3" for rank in (0, 1)}


def install_scaling(folder, version, formula):
    metadata = f"Name: scaling\nVersion: {version}\n"
    files = {
        "scaling.py": f"def scale(step, rank): return {formula}",
        f"scaling-{version}.dist-info/METADATA": metadata,
    }
    write_files(folder, files)
    return str(folder)


@pytest.fixture(scope="module")
def original(services, s3, tmp_path_factory):
    base = tmp_path_factory.mktemp("planted")
    shutil.copytree(PROJECTS / "planted", base / "project")
    write_files(base / "project/data", DATA)
    packages = install_scaling(base / "packages", "1.0", "1.0")
    summary = services.with_(cwd=base / "project", PYTHONPATH=packages).json(
        "run", "config.yaml", *s3.overrides()
    )
    shutil.rmtree(base / "project")
    return SimpleNamespace(record=summary["record"], run_id=summary["run_id"], packages=packages)


@pytest.fixture
def elsewhere(original, shell, s3, project, tmp_path, monkeypatch):
    """A shell on what might be another machine, with a copy of the data."""
    write_files(project / "data", DATA)
    monkeypatch.setenv("PYTHONPATH", original.packages)
    shell.rerun = lambda *more, code: shell.json(
        "rerun", original.record, *more, "--credentials", s3.credentials, code=code
    )
    return shell


@pytest.fixture
def verdict_of(original, elsewhere, s3, project):
    """The same as `reprise rerun`, without waiting for Prefect to load."""

    def rerun(*overrides, steps=None, from_step=None):
        origin = Origin(
            original.record, ["job.store.url=null", *overrides], str(s3.credentials), str(project)
        )
        folder = create_run(plan_rerun(origin, RerunOptions(steps=steps, from_step=from_step)))
        carry_out(Run(folder.root))
        return compare(original_of(folder), Record(folder)).as_json() | {"run_dir": folder.root}

    return rerun


def place(verdict):
    assert verdict["verdict"] == "diverged"
    return tuple(verdict["first_divergence"][key] for key in ("element", "step", "rank", "name"))


def test_an_honest_rerun_is_identical_and_joins_the_history(original, elsewhere, s3, project):
    before = s3.listing(original.record)
    shutil.move(project / "data", project / "moved")
    missing = elsewhere.rerun(code=4)
    assert missing["verdict"] == "unverifiable"
    assert "The input data is no longer at" in missing["reason"]
    assert [path.name for path in project.iterdir()] == ["moved"]

    verdict = elsewhere.rerun("job.inputs=[moved]", code=0)

    assert (verdict["verdict"], verdict["first_divergence"], verdict["changes"]) == ("identical", None, [])
    assert (
        verdict["covered"]
        == "the whole run: steps 0 to 11 of 1 element(s); 49 logged values, 104 tensor digests, 2 files"
    )
    assert s3.listing(original.record) == before
    job = original.record.partition("/job_runs/")[0]
    entries = yaml.safe_load(s3.read(f"{job}/job_history.yaml"))
    ours = [entry for entry in entries.values() if entry["run_id"] == verdict["run_id"]]
    assert [(entry["rerun_of"], entry["verdict"]) for entry in ours] == [(original.run_id, "identical")]
    assert verdict["run_id"] in elsewhere.reprise("history", job, "--credentials", s3.credentials).stdout
    again = elsewhere.json("compare", original.record, verdict["run_id"], "--credentials", s3.credentials)
    assert again["verdict"] == "identical"


@pytest.mark.long
def test_an_unseeded_generator_in_one_layer_is_located_and_raises_the_alarm(deployed, elsewhere, monkeypatch):
    elsewhere.call("prefect", "automation", "create", "--from-file", REPOSITORY / "examples/automations.yaml")
    monkeypatch.setenv("PLANT", "generator")
    verdict = elsewhere.rerun("--locate", code=3)

    assert place(verdict) == (0, 7, 1, "loss")
    assert verdict["first_divergence"]["size"] > 0
    located = verdict["located"]
    assert (located["module"], located["what"], located["step"], located["rank"]) == (
        "model.noise",
        "output",
        7,
        1,
    )

    flow_run = deployed.flow_run_of(Run(verdict["run_dir"]))
    assert deployed.final_state(flow_run)["name"] == "Diverged"
    artifacts = deployed.artifacts(flow_run)
    assert "element 0, step 7, rank 1, metric loss" in artifacts["reprise-verdict"]["data"]
    plot = base64.b64decode(artifacts["reprise-verdict-plot"]["data"].partition(",")[2]).decode()
    assert ("first difference: step 7" in plot, plot.count("<polyline")) == (True, 2)
    assert elsewhere.json("status", verdict["run_id"])["record"] in html.unescape(
        artifacts["reprise-record"]["data"]
    )

    def alarms():
        wanted = {"filter": {"event": {"name": ["prefect.automation.triggered"]}}}
        return [
            event["resource"]["prefect.resource.name"]
            for event in deployed.request("POST", "/events/filter", wanted)["events"]
        ]

    wait_for(lambda: "A rerun diverged, or could not be verified" in alarms(), "the automation")


def test_one_bit_in_one_weight(verdict_of, monkeypatch, original, elsewhere, s3):
    monkeypatch.setenv("PLANT", "bit")
    verdict = verdict_of()

    assert place(verdict) == (0, 5, 1, "model/last.weight")
    assert 0 < verdict["first_divergence"]["size"] < 1e-7
    options = ["--credentials", s3.credentials, "--tolerance", "1e-4"]
    assert elsewhere.json("compare", original.record, verdict["run_dir"], *options)["verdict"] == "close"


@pytest.mark.long
def test_a_changed_data_file(elsewhere, project):
    (project / "data/rank-1.txt").write_text("1 2 3 0 5 6 7 8 9 1 2 3")
    verdict = elsewhere.rerun("--locate", "--steps", "5", code=3)

    assert place(verdict) == (0, 3, 1, "loss")
    assert verdict["changes"] == ["input data: other content of the same size"]
    assert (
        verdict["located"]["text"] == "today's machine agrees with itself, so the cause is among the changes"
    )


def test_a_package_version(verdict_of, tmp_path, monkeypatch):
    monkeypatch.setenv(
        "PYTHONPATH", install_scaling(tmp_path / "newer", "1.1", "1.5 if step >= 4 and rank else 1.0")
    )
    verdict = verdict_of()

    assert place(verdict) == (0, 4, 1, "scale")
    assert verdict["first_divergence"]["size"] == 0.5
    assert verdict["changes"] == ["package scaling: 1.0 -> 1.1"]


def test_another_thread_count(verdict_of):
    verdict = verdict_of("job.env.OMP_NUM_THREADS=2", "job.env.MKL_DYNAMIC=FALSE")

    assert place(verdict) == (0, 9, 1, "long_sum")
    assert "threads: 1 -> 2" in verdict["changes"]


def test_a_window_from_a_stored_checkpoint(verdict_of, elsewhere):
    verdict = verdict_of(from_step=4, steps=3)

    assert verdict["verdict"] == "identical"
    assert verdict["covered"].startswith("only a part of the run, and no files: steps 4 to 6 of")
    assert [row["step"] for row in Run(verdict["run_dir"]).metrics()] == [4, 5, 6]
    assert not list(Path(verdict["run_dir"], "results").iterdir())
    assert "has checkpoints at [4, 8, 12]" in json.dumps(elsewhere.rerun("--from-step", "5", code=2))


@pytest.mark.long
def test_with_no_flow_the_jobs_themselves_compare_replay_and_locate(
    original, slurm, elsewhere, s3, project, monkeypatch
):
    monkeypatch.setenv("PLANT", "generator")
    options = ["job.scheduler.mode=slurm", "--locate", "--detach", "--credentials", s3.credentials]
    elsewhere.reprise("rerun", original.record, *options)
    end_flow(rerun := Run.appearing_in(project / "runs"))
    wait_for(lambda: rerun.folder.verdict_file.exists() and not slurm.queue(), "the verdict")

    assert read_json(rerun.folder.verdict_file)["located"]["module"] == "model.noise"
    assert {"verdict.json", "manifest.json"} <= s3.listing(rerun.folder.facts.record).keys()
