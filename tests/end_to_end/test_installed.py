"""The package as others get it, run on a project of their own."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.prefect_api import PrefectApi
from tests.support.user import REPOSITORY, Run, Shell
from tests.support.without_prefect import write_files

pytestmark = pytest.mark.slow
PROJECT = {
    "tasks/work.py": """
        import flows, rank_runtime as rt

        class Runner:
            def run(self):
                (rt.context().results_dir / "seen.json").write_text(f'["{flows.WHOSE}", "{rt.__file__}"]')
    """,
    "flows/__init__.py": "WHOSE = 'theirs'",
    "config.yaml": "{job: {scheduler: {mode: auto}}, runner: {_target_: tasks.work.Runner}}",
    "prefect.yaml": """
        deployments:
          - name: nightly
            entrypoint: prefect_reprise.train
            parameters: {config: config.yaml}
            work_pool: {name: reprise}
    """,
}


def call(*argv, **options):
    subprocess.run([str(each) for each in argv], check=True, **options)


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in ("flows", "tasks", "rank_runtime", "prefect_reprise"):
        shutil.copytree(
            REPOSITORY / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, copy)
    return copy


def install(requirement, tmp_path):
    """Into a new environment that borrows this one's libraries, but not its editable install."""
    venv.create(tmp_path / "env")
    (site_packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    call(tmp_path / "env/bin/python", "-m", "pip", "install", *options, requirement)
    write_files(tmp_path / "my project", PROJECT)
    return tmp_path / "env/bin"


def assert_ran_as_installed(run, tmp_path):
    whose, runtime = run.result("seen.json")
    assert whose == "theirs"
    assert runtime.startswith(str(tmp_path / "env"))


def test_from_a_wheel_on_slurm(source, tmp_path, slurm, shell):
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", cwd=source)
    bin_folder = install(*source.glob("dist/*.whl"), tmp_path)
    project = tmp_path / "my project"
    run = Run(
        Shell(project, shell.env | {"PYTHONPATH": str(project)}, bin_folder, shell.host).json(
            "run", "config.yaml"
        )["run_dir"]
    )

    assert run.folder.facts.launcher == "dask"
    assert_ran_as_installed(run, tmp_path)


@pytest.mark.long
def test_from_a_git_url_as_a_deployment_with_no_slurm(source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "release"]):
        call("git", *arguments, cwd=source)
    bin_folder = install(f"git+file://{source}", tmp_path)
    own = {"REPRISE_HOME": str(tmp_path / "home"), "PREFECT_HOME": str(tmp_path / "prefect")}
    shell = Shell(tmp_path / "my project", own, bin_folder)
    try:
        api = PrefectApi(shell.json("up"))
        shell.call("python", "-P", "-m", "prefect", "deployment", "run", "train/nightly")
        (flow_run,) = api.request("POST", "/flow_runs/filter")
        assert api.final_state(flow_run["id"])["type"] == "COMPLETED"
    finally:
        stopped = shell.json("down")["stopped"]

    assert stopped == ["worker", "server"]
    assert api.password not in (tmp_path / "prefect/profiles.toml").read_text()
    run = Run.appearing_in(tmp_path / "my project/runs")
    assert run.folder.facts.launcher == "local"
    assert_ran_as_installed(run, tmp_path)
