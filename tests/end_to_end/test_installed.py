"""The package as others get it, run on a project of their own."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from rank_runtime.record.files import write_atomically
from tests.support.user import REPOSITORY, Run, Shell
from tests.support.without_prefect import write_files

pytestmark = pytest.mark.slow
IDENTITY = {"NAME": "test", "EMAIL": "test@example.invalid"}
PROJECT = {
    "tasks/work.py": """
        import flows, rank_runtime as rt

        class Runner:
            def run(self):
                (rt.context().results_dir / "seen.json").write_text(f'["{flows.WHOSE}", "{rt.__file__}"]')
    """,
    "flows/__init__.py": "WHOSE = 'theirs'",
    "config.yaml": "{job: {scheduler: {mode: auto}}, runner: {_target_: tasks.work.Runner}}",
}


def call(*argv, **options):
    subprocess.run([str(each) for each in argv], check=True, **options)


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in ("flows", "tasks", "rank_runtime", "prefect_reprise", "hydra_plugins"):
        shutil.copytree(
            REPOSITORY / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, copy)
    return copy


def build_wheel(source):
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", cwd=source)
    return next(source.glob("dist/*.whl"))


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
    bin_folder = install(build_wheel(source), tmp_path)
    project = tmp_path / "my project"
    run = Run(
        Shell(project, shell.env | {"PYTHONPATH": str(project)}, bin_folder, shell.host).json(
            "run", "config.yaml"
        )["run_dir"]
    )

    assert run.folder.facts.launcher == "dask"
    assert_ran_as_installed(run, tmp_path)


def tutorial_steps():
    """Each command of the tutorial, with the lines that it shows below it."""
    blocks = re.findall(r"```console\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text(), re.DOTALL)
    return [
        step.splitlines() for block in blocks for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]
    ]


@pytest.mark.long
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("way", ["a wheel, on Slurm", "a git URL, with no Slurm"])
def test_the_tutorial_from(way, source, tmp_path, request):
    env = {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in IDENTITY.items()}
    if "wheel" in way:
        bin_folder = install(build_wheel(source), tmp_path)
        env |= request.getfixturevalue("slurm").env
    else:
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "release"]):
            call("git", *arguments, cwd=source, env=os.environ | env)
        bin_folder = install(f"git+file://{source}", tmp_path)
    # The borrowed libraries have brought no commands along.
    write_atomically(
        bin_folder / "prefect", f'#!/bin/sh\nexec {bin_folder}/python -P -m prefect "$@"\n', 0o755
    )
    env |= {"REPRISE_HOME": str(tmp_path / "home"), "PREFECT_HOME": str(tmp_path / "prefect")}
    env["PATH"] = f"{bin_folder}:{os.defpath}"
    (project := tmp_path / "my-project").mkdir()
    shell = Shell(
        project, env, bin_folder, request.getfixturevalue("services").host if "wheel" in way else None
    )
    try:
        for command, *lines in tutorial_steps():
            done = shell.call("/bin/bash", "-c", command, code=int(command.endswith("# fails")))
            for line in lines:
                pattern = ".*".join(map(re.escape, line.split("...")))
                assert re.search(f"^{pattern}", done.stdout, re.MULTILINE), (
                    f"{command}: {line}\n{done.stdout}"
                )
    finally:
        shell.reprise("down")

    assert Run.appearing_in(project / "runs").folder.facts.launcher == ("dask" if "wheel" in way else "local")
    assert "PREFECT_API_AUTH_STRING" not in (tmp_path / "prefect/profiles.toml").read_text()
