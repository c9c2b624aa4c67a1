"""Runs that the releases wrote, in their folders and on S3. `record.py` says how they were made."""

import shutil

import pytest
import torch

from prefect_reprise.cli.app import main
from prefect_reprise.tasks.records import Record, open_record
from prefect_reprise.tasks.runs.continuation import plan_continuation
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.origin import Origin
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.environment import numerics_variables
from rank_runtime.record.versions import Behaviour
from tests.released.stored import HERE, JOB, WHOLE_RUN, assert_holds, verdict_of_rerun
from tests.support.user import Run
from tests.support.without_prefect import carry_out, fork

pytestmark = pytest.mark.parametrize("version", [1, 2, 3], ids="format {}".format)


def test_status_history_and_compare_answer_as_the_release_did(answers, ask, project, monkeypatch):
    monkeypatch.setenv("REPRISE_HOME", str(project / "home"))  # Or the history would have other tests' runs.
    for name, released in answers["status"].items():
        # An archive rounds the times by which a file is known to be on S3.
        assert_holds(ask("status", name) | {"unsynced": []}, released)
    assert [answers["status"][f"{name}-run"]["state"] for name in ("finished", "cancelled", "sweep")] == [
        "succeeded",
        "cancelled",
        "succeeded",
    ]
    assert_holds(ask("history"), answers["history"])
    assert_holds(ask("compare", "script-run", answers["rerun"]["run_id"]), answers["compare"])
    diverged = ask("compare", "finished-run", "script-run", code=3)
    assert_holds(diverged, answers["compare, diverged"], with_values=False)
    assert set(diverged["changes"]) >= set(answers["compare, diverged"]["changes"])
    assert ask("compare", "finished-run", "cancelled-run", code=4)["verdict"] == "unverifiable"


def test_logs(answers, capsys):
    assert main(["logs", "sweep-run", "--element", "1", "--rank", "2"]) == 0
    steps = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert steps == [f"step {step}" for step in range(12)]
    assert main(["logs", "script-run"]) == 0
    assert capsys.readouterr().out == "drew 5\n"


def test_the_other_commands_keep_their_keys(answers, ask, project):
    shutil.copytree(HERE / "project", project, dirs_exist_ok=True)
    for name, arguments, code in (
        ("dry run", ["run", "train.yaml", "--dry-run"], 0),
        ("cancel", ["cancel", "cancelled-run"], 0),
        ("refusal", ["status", "nothing"], 2),
        ("init", ["init"], 0),
    ):
        assert_holds(ask(*arguments, code=code), answers[name], with_values=False)


def test_the_bucket_alone_gives_status_history_and_verdicts(answers, bucket, ask, project):
    assert_holds(ask("sync", "finished-run"), answers["sync"])
    shutil.rmtree(project / "runs")

    for name in ("finished-run", "cancelled-run", "sweep-run"):
        status, released = ask("status", f"{JOB}/job_runs/{name}"), answers["status"][name]
        assert_holds(status, {key: released[key] for key in ("state", "elements", "reducer")})
    entries = [entry | {"etag": None} for entry in ask("history", JOB)["runs"]]
    assert_holds(entries, [entry | {"etag": None} for entry in answers["history on S3"]["runs"]])
    script = answers["status"]["script-run"]["record"]
    assert_holds(ask("compare", script, answers["rerun"]["record"]), answers["compare"])
    assert verdict_of_rerun(script).answer == "identical"


def test_a_cancelled_run_resumes_to_the_bits_of_the_finished_one(answers, bucket, shell, ask):
    assert Run("runs/cancelled-run").folder.checkpoints(0).steps()[-1] == 6
    resumed = shell.json("resume", "cancelled-run")

    assert_holds(resumed, answers["run"], with_values=False)
    assert Run(resumed["run_dir"]).log(attempt=1).splitlines()[-6:] == [f"step {n}" for n in range(6, 12)]
    assert Run(resumed["run_dir"]).heartbeat().first_step == 6
    verdict = ask("compare", "finished-run", "cancelled-run")
    assert (verdict["verdict"], verdict["covered"]) == ("identical", WHOLE_RUN)


@pytest.mark.long
def test_a_cancelled_run_resumes_from_its_address(bucket, project, tmp_path):
    shutil.rmtree(project / "runs")
    run = carry_out(Run(create_run(plan_continuation(Origin(f"{JOB}/job_runs/cancelled-run"))).root))

    assert run.heartbeat().first_step == 6
    finished = open_record(f"{JOB}/job_runs/finished-run", tmp_path / "fetched", None)
    assert compare(finished, Record(run.folder)).answer == "identical"


@pytest.mark.long
def test_a_finished_run_is_identical_from_its_address(answers, bucket, shell, project, version):
    shutil.rmtree(project / "runs")
    verdict = shell.json("rerun", f"{JOB}/job_runs/finished-run")

    assert_holds(verdict, answers["rerun"], with_values=False)
    assert (verdict["verdict"], verdict["covered"]) == ("identical", WHOLE_RUN)
    # The machine may set variables that the release's did not, such as OPENBLAS_CORETYPE. Only those may differ.
    changed = (change for change in verdict["changes"] if change.startswith(("config", "variable")))
    names = {change.partition(":")[0].split()[-1].removeprefix("job.env.") for change in changed}
    assert names <= numerics_variables().keys()
    rerun = Run(verdict["run_dir"]).folder
    assert (rerun.facts.runtime_version, rerun.config["job"]["fill_uninitialized_memory"]) == (
        version,
        version == 1,
    )


@pytest.mark.slow
def test_a_sweep_over_ddps_options_keeps_its_bits(answers):
    verdict = verdict_of_rerun("sweep-run", "job.scheduler.mode=local")

    assert verdict.answer == "identical"
    assert verdict.covered.startswith("the whole run: steps 0 to 11 of 3 element(s)")


def test_rank_0s_file_loads_as_the_manual_said(answers):
    checkpoint = Run("runs/finished-run").folder.checkpoints(0).at(12)
    tracked = torch.load(checkpoint / "rank-000000.pt", weights_only=True)["tracked"]

    torch.testing.assert_close(tracked["model"], torch.load("runs/finished-run/results/model-0.pt"))


@pytest.mark.slow
def test_a_fork_of_the_cancelled_run_has_the_bits_of_the_finished_one(answers):
    run = fork("cancelled-run", "job.store.url=null")

    verdict = compare(Record(Run("runs/finished-run").folder), Record(run.folder))
    assert (verdict.answer, "steps 6 to 11" in verdict.covered) == ("identical", True)
    assert (run.folder.facts.behaviour, run.folder.config["job"]["fill_uninitialized_memory"]) == (
        Behaviour(),
        False,
    )
