"""Ranks in an environment that has only torch, and in a container."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from prefect_reprise.tasks.containers import enter
from rank_runtime.config.schema import Container
from rank_runtime.errors import BadInput
from rank_runtime.record.files import read_yaml
from rank_runtime.record.pid_files import local_process
from tests.conftest import require
from tests.support.environments import APPTAINER, build_image, only_torch
from tests.support.faulty import history
from tests.support.repositories import uv
from tests.support.user import Run
from tests.support.waiting import wait_for
from tests.support.without_prefect import (
    carry_out,
    prepare,
    prepare_rerun,
    verdict_on,
    write_files,
    write_project,
)

SOURCE = """
import subprocess

class Runner:
    def __init__(self, hold=None, out=None):
        self.hold, self.out = hold, out

    def run(self):
        import pydantic, wrapt
        rt.track(model=(model := torch.nn.Linear(2, 2)))
        for step in rt.steps(10**6 if self.hold else 4):
            model.weight.data += torch.randn(2, 2)
            if self.hold and not os.path.exists(self.hold):
                rt.stop()
            time.sleep(0.1 * bool(self.hold))
        if self.out:
            Path(self.out).write_text("model")
        child = subprocess.check_output(["python", "-c", "import sys, rank_runtime.record.rows; print(sys.prefix)"])
        mark = os.path.exists("/opt/mark") and Path("/opt/mark").read_text()
        report(seen=[pydantic.__version__, wrapt.__version__], child=child.decode(), mark=mark)
"""


def listing(folder):
    return sorted(os.listdir(folder))


@pytest.mark.slow
def test_what_ranks_need_is_brought_and_the_users_own_versions_stay_theirs(project, tmp_path):
    packages = only_torch(environment := tmp_path / "my env")
    for name in ("pydantic", "wrapt", "omegaconf"):
        write_files(
            packages, {f"{name}.py": "__version__ = '1.0'", f"{name}-1.0.dist-info/METADATA": f"Name: {name}"}
        )
    before = listing(packages)
    write_project(project, SOURCE, scheduler={"environment": str(environment)})
    run = carry_out(prepare(project))
    report = read_yaml(run.folder.cluster_env(0, 0))

    assert run.result("0-0.json") == {"seen": ["1.0", "1.0"], "child": f"{environment}\n", "mark": False}
    assert (report["is_warm"], report["packages"]["pydantic"], "xxhash" in report["packages"]) == (
        True,
        "1.0",
        False,
    )
    assert [name for name in listing(packages) if name != "__pycache__"] == before
    assert verdict_on(carry_out(prepare_rerun(run, "job.scheduler.warm=false"))).answer == "identical"


def test_an_environment_without_torch_is_refused(project, tmp_path):
    uv("venv", "--python", sys.executable, tmp_path / "empty")
    write_project(project, SOURCE, scheduler={"environment": str(tmp_path / "empty")})
    with pytest.raises(BadInput, match="has no torch"):
        prepare(project)


def test_pyxis_gets_its_options(tmp_path):
    container = Container(image="/i.sqsh", runtime="pyxis", mounts=["/data", "/a:/b:ro"])
    assert enter(container, [tmp_path, tmp_path.parent]).srun_options == [
        "--container-image=/i.sqsh",
        "--no-container-remap-root",
        f"--container-mounts={tmp_path.parent}:{tmp_path.parent},/data:/data,/a:/b:ro",
    ]
    (odd := tmp_path / "a,b").mkdir()
    with pytest.raises(BadInput, match="comma"):
        enter(container, [odd])


@pytest.mark.parametrize(
    ("container", "message"),
    [
        ({"image": "docker://torch"}, "name a file"),
        ({"image": "config.yaml", "runtime": "pyxis"}, "part of srun"),
        ({"image": "config.yaml", "mounts": ["data"]}, "absolute path"),
        ({"imag": "x"}, "Did you mean job.scheduler.container.image"),
    ],
)
def test_a_bad_container_is_refused(project, container, message):
    write_project(project, SOURCE, scheduler={"container": container})
    with pytest.raises(BadInput, match=message):
        prepare(project)


@pytest.fixture
def in_container(tmp_path, monkeypatch, own_torch):
    require(None if APPTAINER else "Apptainer is not installed")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(APPTAINER).parent}")
    # Where only root may use FUSE, the ordinary user's Apptainer unpacks the image.
    monkeypatch.setenv("APPTAINER_UNSQUASH", str(int(not os.stat("/dev/fuse").st_mode & 0o002)))
    image, mounts = build_image(tmp_path / "image")
    return {"environment": "/opt/env", "container": {"image": str(image), "mounts": mounts}}


@pytest.mark.long
def test_ranks_in_apptainer_are_preempted_and_resume(slurm, shell, in_container, tmp_path):
    (hold := tmp_path / "hold").touch()
    write_project(shell.cwd, SOURCE, scheduler={"mode": "slurm", "launcher": "sbatch", **in_container})
    run = Run(shell.json("run", "config.yaml", f"+runner.hold={hold}", "--detach")["run_dir"])
    run.wait_for_step(2)
    urgent = slurm.occupy("urgent")
    assert run.wait_for_outcome().made_progress
    slurm.call("scancel", urgent)
    wait_for(lambda: run.proofs() == ["exact"], "the proof", every_s=1)
    hold.unlink()
    wait_for(lambda: run.ledger.run_state().is_final and not run.flows(), "the end")

    assert [each[1:] for each in history(run)] == [("preemption", "requeue"), ("none", "finish")]
    assert (run.result("0-0.json")["mark"], read_yaml(run.folder.cluster_env(0, 0))["is_warm"]) == (
        "inside",
        True,
    )


@pytest.mark.long
def test_a_rerun_in_apptainer_is_fenced_and_names_another_image(slurm, shell, in_container, tmp_path):
    write_project(shell.cwd, SOURCE, scheduler={"mode": "slurm", **in_container})
    findings = {each["name"]: each["state"] for each in shell.json("doctor", "config.yaml")["checks"]}
    assert findings["interpreter"] == "ok"
    run = Run(shell.json("run", "config.yaml", f"+runner.out={tmp_path}/model")["run_dir"])
    written = (tmp_path / "model").stat().st_mtime_ns
    with open(in_container["container"]["image"], "ab") as image:
        image.write(b"\0")
    verdict = shell.json("rerun", run.root)

    assert (verdict["verdict"], (tmp_path / "model").stat().st_mtime_ns) == ("identical", written)
    assert [each.partition(":")[0] for each in verdict["changes"]] == ["container image's digest"]


@pytest.mark.slow
def test_in_a_mounted_image_a_signal_to_the_task_alone_reaches_the_rank(
    project, in_container, tmp_path, monkeypatch
):
    """That is what Slurm sends where it tracks a step by its cgroup."""
    monkeypatch.setenv("APPTAINER_UNSQUASH", "0")
    monkeypatch.setenv("APPTAINER_USERNS", "1")
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "home"))
    (hold := tmp_path / "hold").touch()
    write_project(project, SOURCE, scheduler=in_container)
    run = prepare(project, f"+runner.hold={hold}")
    with ThreadPoolExecutor() as pool:
        ending = pool.submit(carry_out, run)
        try:
            for attempt, number in enumerate((signal.SIGUSR2, signal.SIGTERM)):
                run.wait_for_step(1, attempt=attempt)
                run.wait_for_step(run.heartbeat().first_step + 6)
                (task,) = local_process(run.folder.supervisor_pid_file(0)).children()
                assert any("squashfuse" in each.name() for each in task.children(recursive=True))
                task.send_signal(number)
                assert run.wait_for_outcome(attempt).made_progress
        finally:
            hold.unlink()
        assert ending.result().result("0-0.json")["mark"] == "inside"
