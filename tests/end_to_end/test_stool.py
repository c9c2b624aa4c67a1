import json
import shutil

import pytest

from prefect_reprise.cli.app import main
from prefect_reprise.tasks.compat.dump_folders import prepare_dump_folder
from prefect_reprise.tasks.compat.stool import StoolRequest
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.config.slurm_site import SlurmSite
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.launch import draft_plan, plan_run
from rank_runtime.errors import BadInput
from rank_runtime.slurm.cluster import Partition
from tests.support.faulty import history
from tests.support.user import PROJECTS, Run, finish
from tests.support.waiting import wait_for
from tests.support.without_prefect import carry_out, prepare_rerun, verdict_on, write_files

SMALL = ["stool", "config=debug.yaml", "nodes=1", "ngpu=1", "ncpu=1", "mem=1G"]


@pytest.fixture(autouse=True)
def stool_project(project):
    shutil.copytree(PROJECTS / "stool", project, dirs_exist_ok=True)


def seen(dump, rank=0):
    return json.loads((dump / f"seen-{rank}.json").read_text())


@pytest.mark.long
def test_a_script_that_requeues_itself(slurm, shell, project):
    dump = project / "dumps/first"
    words = ["stool", "config=debug.yaml", "nodes=2", "ngpu=1", "ncpu=2", "name=first"]
    command = shell.with_(WAIT_FOR_SIGNAL="1").start("reprise", *words)
    run = Run.appearing_in(dump / "runs")
    config = (project / "debug.yaml").read_text()
    (project / "debug.yaml").write_text("name: edited")
    wait_for(lambda: len(list(dump.glob("waiting-*"))) == 2, "both ranks")
    assert (
        "has a live job"
        in shell.reprise(*SMALL, "name=first", "dump_dir=dumps", "override=true", code=2).stderr
    )
    slurm.call("scancel", "--signal=USR2", *run.job_ids())
    finish(command)

    assert [action for _, _, action in history(run)] == ["requeue", "finish"]
    assert slurm.job(*run.job_ids())["Restarts"] == "1"
    assert seen(dump, 1) == {
        "arguments": {"config": f"{dump}/base_config.yaml", "dump_dir": str(dump), "name": "first"},
        "config": config,
        "asset": "a b c\n",
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
        "SLURM_PROCID": "1",
        "OMP_NUM_THREADS": "1",
        "LAUNCH_WITH": "SBATCH",
        "DUMP_DIR": str(dump),
    }
    assert {"--mem=0", "--signal=USR2@120"} <= set((dump / "submit.slurm").read_text().split())
    assert (
        slurm.job(*run.job_ids())["TimeLimit"] == "04:00:00"
    )  # The partition is hidden, so Slurm has chosen.
    assert ((dump / "code").resolve(), (dump / "logs").resolve()) == (run.folder.code, run.folder.logs)


@pytest.mark.long
def test_a_rerun_gets_a_fresh_folder_and_an_override_deletes_nothing(slurm, shell, project, tmp_path):
    dump = project / "dumps/debug"
    first = shell.json(*SMALL)
    written = (dump / "seen-0.json").stat().st_mtime_ns
    verdict = shell.json("rerun", first["run_id"])

    assert (verdict["verdict"], (dump / "seen-0.json").stat().st_mtime_ns) == ("identical", written)
    assert seen(Run(verdict["run_dir"]).folder.dump)["DUMP_DIR"] == f"{verdict['run_dir']}/dump"
    assert "Add dirs_exists_ok=true" in shell.reprise(*SMALL, code=2).stderr
    assert "was not confirmed" in shell.reprise(*SMALL, "override=true", code=2).stderr

    (tmp_path / "answer").write_text("yes\n")
    live = [*SMALL, "override=true", "copy_code=false", "launcher=bash", "stdout=true"]
    with (tmp_path / "answer").open() as answer:
        said = shell.reprise(*live, under=["salloc", "--gpus=1"], stdin=answer).stdout
    (old,) = dump.parent.glob("debug.before-*")
    assert (seen(old), (old / "code/apps").is_dir(), "rank 0 is here" in said) == (seen(dump), True, True)
    assert (dump / "code").resolve() == project
    assert shell.json("status", first["run_id"])["run_dir"].startswith(str(old))
    assert shell.json("rerun", Run.appearing_in(dump / "runs").root, code=4)["verdict"] == "unverifiable"


def test_every_key_reaches_the_batch_script(slurm, shell, project):
    words = "nodes=3 partition=urgent account=a qos=q constraint=x|y exclude=n[1-2] mem=2048 anaconda=default"
    (script,) = shell.json("stool", "config=debug.yaml", *words.split(), "--dry-run")["scripts"]

    options = 'nodes=3 ntasks-per-node=8 gpus-per-node=8 cpus-per-task=16 mem=2048M constraint="x|y"'
    options += ' partition=urgent account=a qos=q exclude="n[1-2]"'
    assert [option for option in options.split() if f"#SBATCH --{option}\n" not in script] == []
    assert not (project / "dumps").exists()


def plan(project, *words):
    return draft_plan(StoolRequest.from_arguments(words, project_dir=str(project)), Site())


def test_a_partition_with_no_limit_gets_fourteen_days(project, monkeypatch):
    unlimited = Partition(
        "learn", is_default=True, max_minutes=0, cpus_per_node=8, mem_mb=1000, has_gpus=False
    )
    monkeypatch.setattr(SlurmSite, "usable_partition", lambda *_: unlimited)

    assert plan(project, "model_conf=debug.yaml", "nodes=1").job.scheduler.slurm.minutes == 14 * 24 * 60


@pytest.mark.slow
def test_linguas_scripts_write_to_dump_dir_itself_and_can_be_rerun(project):
    (project / "lingua").mkdir()
    words = [*SMALL[1:], "dump_dir=out/mine", "job.scheduler.mode=local", "job.env.SLURM_PROCID=0"]
    run = carry_out(
        Run(create_run(plan_run(StoolRequest.from_arguments(words, project_dir=str(project)))).root)
    )
    dump = project / "out/mine"

    assert seen(dump)["arguments"] == {"config": f"{dump}/base_config.yaml", "dump_dir": str(dump)}
    assert verdict_on(carry_out(prepare_rerun(run))).answer == "identical"


def test_blts_own_keys(project, monkeypatch, capsys):
    (project / "stool.yaml").write_text(
        "model_conf: debug.yaml\nnodes: 3\nuse_conda: false\nanaconda: /nowhere"
    )
    from_file = plan(project, "config=stool.yaml", "ngpu=2", "python_command=uv run python")
    assert (from_file.code.request.config, from_file.job.scheduler.world_size) == ("debug.yaml", 6)
    assert from_file.job.scheduler.environment is None
    assert "python_command=uv run python is not run" in from_file.warnings[0]
    named = plan(
        project,
        "model_conf=debug.yaml",
        "nodes=1",
        "python_command=/opt/ml/bin/python",
        "job.device_type=cpu",
    )
    assert (named.job.scheduler.environment, named.warnings) == ("/opt/ml", [])

    monkeypatch.chdir(project)
    assert main(["stool", "model_conf=debug.yaml", "nodes=1", "dry_run=true"]) == 0
    assert "#SBATCH" in capsys.readouterr().out
    assert not (project / "dumps").exists()

    write_files(project, {"dumps/debug/old": "kept"})
    request = StoolRequest.from_arguments(["model_conf=debug.yaml", "nodes=1", "force_override=true"])
    assert (prepare_dump_folder(request, confirm=pytest.fail) / "old").read_text() == "kept"


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("partiton=x", "Did you mean partition?"),
        ("nodes=", "nodes=... is required"),
        ("nodes=two", "nodes=two: Input should be a valid integer"),
        ("time=soon", "time=soon: Give minutes"),
        ("launcher=dask", "'sbatch' or 'bash'"),
        ("name=..", "must lie below dump_dir"),
        ("config=other.yaml", "No such file"),
        ("debug.yaml", "is no KEY=VALUE"),
    ],
)
def test_bad_words_are_refused(project, word, message):
    with pytest.raises(BadInput) as refusal:
        plan(project, "config=debug.yaml", "nodes=1", word)

    assert message in str(refusal.value)
