"""`python -m benchmarks.public [NAME...]` prints the table of docs/how-to/plain-loop.md.

It fetches the scripts and their packages into PUBLIC_FOLDER, which is by default in the temporary folder.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.public.programs import COMMITS, PACKAGES, PROGRAMS, Program
from prefect_reprise.tasks.status.summary import describe_failure
from rank_runtime.record.files import to_yaml
from tests.support.user import REPOSITORY
from tests.support.without_prefect import carry_out, prepare, warnings_of

FOLDER = Path(os.environ.get("PUBLIC_FOLDER") or Path(tempfile.gettempdir(), "reprise-public"))


def fetch(repository: str) -> Path:
    if not (folder := FOLDER / repository).exists():
        (unfinished := folder.with_suffix(".part")).mkdir(parents=True, exist_ok=True)
        url = f"https://github.com/{repository}"
        for command in (
            ["init"],
            ["fetch", "--depth=1", url, COMMITS[repository]],
            ["checkout", "FETCH_HEAD"],
        ):
            subprocess.run(["git", command[0], "--quiet", *command[1:]], cwd=unfinished, check=True)
        unfinished.rename(folder)
    return folder


def install_packages() -> None:
    """They go beside the scripts, and what this environment has is not fetched again."""
    if not (target := FOLDER / "packages").exists():
        constraints = f"--constraint={REPOSITORY / 'constraints.txt'}"
        pip = [sys.executable, "-m", "pip", "install", "--quiet", constraints, f"--prefix={target}"]
        subprocess.run([*pip, *PACKAGES], check=True)
    found = next(target.glob("lib/python*/site-packages"))
    os.environ["PYTHONPATH"] = f"{Path(__file__).with_name('probe')}:{found}"
    sys.path.append(str(found))


def last_weights(log: str) -> list[str]:
    return re.findall(r"^weights: (\w+)$", log, re.MULTILINE)[-1:]


def try_out(program: Program) -> str:
    shutil.rmtree(trial := FOLDER / "trials" / program.name, ignore_errors=True)
    shutil.copytree(
        fetch(program.repository), trial / "run", ignore=shutil.ignore_patterns(".git"), symlinks=True
    )
    (project, plain), words = (
        (trial / name / program.folder for name in ("run", "plain")),
        shlex.split(program.command),
    )
    if program.add_data:
        program.add_data(project)
    os.environ["NANOCHAT_BASE_DIR"] = "cache"
    if program.before:
        subprocess.run(
            [sys.executable, *shlex.split(program.before)], cwd=project, check=True, capture_output=True
        )
    shutil.copytree(trial / "run", trial / "plain", symlinks=True)
    with (trial / "plain.log").open("w") as log:
        subprocess.run([sys.executable, *words], cwd=plain, stdout=log, stderr=log, check=True)
    script = (
        {"module": words[1], "args": words[2:]} if words[0] == "-m" else {"file": words[0], "args": words[1:]}
    )
    job = {
        "run_dir": str(trial / "runs"),
        "scheduler": {"mode": "local"},
        "recovery": {"checkpoint_every_steps": 4},
        "env": {"PUBLIC_FAULTS": program.faults},
    }
    (project / "trial.yaml").write_text(to_yaml({"job": job, "script": script}))
    for command in (["init", "--quiet"], ["add", "--all", "--force"]):
        subprocess.run(["git", *command], cwd=trial / "run", check=True)
    run = carry_out(prepare(project, *program.overrides, config="trial.yaml"), expect=None)
    print(warnings_of(run), *run.restarts(), sep="\n", file=sys.stderr)
    if run.ledger.run_state() != "succeeded":
        print(describe_failure(run.ledger), file=sys.stderr)
        return f"| {program.name} | stopped | {', '.join(map(str, run.proofs()))} |"
    wanted, found = (
        last_weights((trial / "plain.log").read_text()),
        last_weights(run.log(attempt=len(run.restarts()))),
    )
    assert wanted, f"{program.name} has made no step"
    return f"| {program.name} | {'the same' if found == wanted else 'OTHERS'} | {', '.join(map(str, run.proofs()))} |"


def main(names: list[str]) -> None:
    install_packages()
    os.environ.update(OMP_NUM_THREADS="1", PYTHONHASHSEED="0", WANDB_MODE="offline", TORCHDYNAMO_DISABLE="1")
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # MACE's version of e3nn needs it.
    print("| script | weights, beside those under `python` | proofs |\n| --- | --- | --- |")
    for program in (each for each in PROGRAMS if not names or any(name in each.name for name in names)):
        try:
            print(try_out(program), flush=True)
        except subprocess.CalledProcessError as error:
            print(f"| {program.name} | it fails under `python` | |", flush=True)
            print(error, file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
