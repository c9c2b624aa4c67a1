"""`python app.py -m hydra/launcher=reprise`, as its user runs it."""

import shutil
import subprocess

import pytest
import torch

from rank_runtime.errors import BadInput
from rank_runtime.record.files import read_yaml
from tests.support.user import REPOSITORY, Run
from tests.support.without_prefect import fork, write_files

LAUNCH = ["app.py", "-m", "hydra/launcher=reprise", "hydra.launcher.array_parallelism=1"]
LOCAL = "+hydra.launcher.job.scheduler.mode=local"
STRUCTURED = """
import enum, json, os, sys
from dataclasses import dataclass, field
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import MISSING, OmegaConf

class Kind(enum.Enum):
    small = 1
    large = 2

@dataclass
class Model:
    kind: Kind = Kind.small
    data: Path = Path("data/points.txt")

@dataclass
class Config:
    model: Model = field(default_factory=Model)
    x: int = 0
    unused: str = MISSING
    stamp: str = "${now:%H-%M-%S}"
    token: str = "${oc.env:MY_API_TOKEN}"

ConfigStore.instance().store("config", Config)

@hydra.main(config_name="config", version_base="1.3")
def main(config):
    assert config.x != 2, "two is too many"
    assert config.x != 3 or os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
    model, job = OmegaConf.to_object(config.model), HydraConfig.get().job
    seen = [model.kind.value, Path(hydra.utils.to_absolute_path(model.data)).read_text(), config.stamp, job.num]
    seen += [len(config.token), OmegaConf.is_missing(config, "unused"), hydra.compose("config", ["x=9"]).x]
    Path("seen.json").write_text(json.dumps(seen))

main()
"""
RESUMABLE = """
from pathlib import Path

import hydra, torch
import rank_runtime as rt
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("times", lambda left, right: left * right)

@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config):
    model = torch.nn.Linear(4, 1)
    optimizer = hydra.utils.instantiate(config.optimizer, model.parameters())
    rt.track(model=model, optimizer=optimizer)
    for _ in rt.steps(config.num_steps):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        rt.log(lr=optimizer.param_groups[0]["lr"])
    torch.save(model.state_dict(), Path(HydraConfig.get().runtime.output_dir, "model.pt"))

main()
"""


@pytest.fixture
def app(project):
    shutil.copytree(REPOSITORY / "examples/hydra_app", project, dirs_exist_ok=True)


def runs_in(project):
    return [
        Run(path.parent)
        for path in sorted(project.glob("runs/*/run.json"), key=lambda path: path.stat().st_mtime)
    ]


@pytest.mark.long
def test_a_sweep_on_slurm_keeps_its_keys_and_folders_and_can_be_rerun(app, slurm, shell, project):
    keys = [
        "timeout_min=7",
        "partition=learn",
        "mem_gb=1",
        "cpus_per_task=2",
        "comment=mine",
        "max_num_timeout=3",
    ]
    sweep = ["epochs=2", "optimizer=sgd,adamw", "lr=0.01,0.1"]
    shell.call("python", *LAUNCH, *(f"hydra.launcher.{key}" for key in keys), *sweep)
    (run,), (folder,) = runs_in(project), project.glob("multirun/*/*")
    summary = shell.json("status", run.root)

    (job_id,) = run.job_ids()
    asked = {key: slurm.job(job_id)[key] for key in ("TimeLimit", "Partition", "CPUs/Task", "Comment")}
    assert asked == {"TimeLimit": "00:07:00", "Partition": "learn", "CPUs/Task": "2", "Comment": "mine"}
    assert [(row["label"], row["step"]) for row in summary["elements"]][::3] == [
        ("lr=0.01, optimizer=sgd", 20),
        ("lr=0.1, optimizer=adamw", 20),
    ]
    assert run.folder.config_of(3)["script"]["hydra"]["config"]["optimizer"]["betas"] == [0.9, 0.95]
    assert read_yaml(run.folder.cluster_env(3, 0))["is_warm"]

    shell.call("python", "app.py", "-m", "hydra.sweep.dir=basic", *sweep)
    for name in ("3/.hydra/config.yaml", "3/.hydra/overrides.yaml"):
        assert (folder / name).read_text() == (project / "basic" / name).read_text()
    torch.testing.assert_close(
        *(torch.load(each / "3/model.pt") for each in (folder, project / "basic")), rtol=0, atol=0
    )
    assert (
        f"The loss is {summary['elements'][3]['metrics']['return_value']:.4g}"
        in (folder / "3/app.log").read_text()
    )

    written = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    (project / "conf/optimizer/sgd.yaml").write_text("edited: since")
    verdict = shell.json("rerun", run.root)
    assert (verdict["verdict"], verdict["compared"]["files"]) == ("identical", 4)
    assert written == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.long
def test_optuna_gets_the_return_values(app, shell, project):
    search = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=4",
        "hydra.sweeper.n_jobs=2",
        "lr=interval(0.001,0.1)",
    ]
    shell.call("python", *LAUNCH, LOCAL, *search)
    (folder,) = project.glob("multirun/*/*")

    trials = {
        run.metrics(element=element)[-1]["values"]["return_value"]: run.folder.config_of(element)["script"][
            "hydra"
        ]["config"]["lr"]
        for run in runs_in(project)
        for element in (0, 1)
    }
    best = read_yaml(folder / "optimization_results.yaml")
    assert (float(best["best_value"]), best["best_params"]["lr"]) == min(trials.items())
    assert sorted(path.parent.name for path in folder.glob("*/model.pt")) == ["0", "1", "2", "3"]


def test_structured_configs_ignored_data_a_secret_a_crash_and_a_failure(shell, project):
    write_files(project, {"app.py": STRUCTURED, "data/points.txt": "1 2", ".gitignore": "data/\n"})
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    token = "s3cr3t" * 6
    sweep = ["hydra.job.chdir=true", "hydra.sweep.subdir=x${x}", "model.kind=large", "x=1,2,3"]
    said = shell.with_(MY_API_TOKEN=token).call("python", *LAUNCH, LOCAL, *sweep, code=1)
    (run,), (folder,) = runs_in(project), project.glob("multirun/*/*")

    assert "Error executing job with overrides: ['model.kind=large', 'x=2']" in said.stderr
    assert run.outcomes(1)[-1].failure.message.startswith("AssertionError: two is too many")
    assert [outcome.action for outcome in run.outcomes(2)] == ["restart", "finish"]
    assert (folder / "x3/seen.json").read_text() == f'[2, "1 2", "{folder.name}", 2, 36, true, 9]'
    assert not (run.folder.code / "data").exists()
    assert not any(token.encode() in path.read_bytes() for path in run.root.rglob("*") if path.is_file())


def test_a_fork_takes_the_apps_own_keys_and_leaves_the_sweeps_folder_alone(app, shell, project):
    write_files(project, {"app.py": RESUMABLE})
    shell.call("python", *LAUNCH, LOCAL, "epochs=1")
    (parent,), (weights,) = runs_in(project), project.glob("multirun/*/*/0/model.pt")
    before = weights.read_bytes()

    run = fork(parent, "epochs=2", "lr=0.5")

    assert {row["step"]: row["values"]["lr"] for row in run.metrics()} == dict.fromkeys(range(10, 20), 0.5)
    (own,) = run.folder.outside.rglob("model.pt")
    assert own.read_bytes() != weights.read_bytes() == before
    with pytest.raises(BadInput, match="cannot take another option of the group optimizer"):
        fork(parent, "optimizer=adamw")


def test_a_bad_key_is_refused_before_anything_is_queued(app, shell, project):
    said = shell.call("python", *LAUNCH, "+hydra.launcher.job.recovery.max_restart=1", code=2)

    assert "Did you mean job.recovery.max_restarts?" in said.stderr
    assert not (project / "runs").exists()
