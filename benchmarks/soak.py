"""Each kind of script is killed or preempted at random moments, and must equal an unbroken run of it.

    python -m benchmarks.soak [--faults 1000] [--seed 0] [--ranks 2]

It runs on this machine, with no Slurm, so that a fault is cheap. `benchmarks.chaos` has the cluster's faults.
"""

import argparse
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.record.ledger import State
from tests.conftest import LOOPBACK_ONLY
from tests.support.user import PROJECTS, Run
from tests.support.waiting import wait_for
from tests.support.without_prefect import carry_out, prepare, warnings_of

# Each script, and what to preload for it. Every requeue imports that again, which is most of the soak's time.
SCRIPTS = {
    "with_rt.py": "",
    "with_plain_loop.py": "",
    "with_lightning.py": "lightning.pytorch",
    "with_transformers.py": "transformers.trainer",
}
SIGNALS = {signal.SIGKILL: 6, signal.SIGSEGV: 1, signal.SIGTERM: 2, signal.SIGUSR2: 1}
STEPS_AN_EPOCH = 6
STEP_S = 0.05


def strike(run: Run, choices: random.Random, num_faults: int, num_ranks: int) -> Counter[str]:
    """Signal a random rank in each attempt, wherever it is: in a step, a validation or a checkpoint."""
    # Before its first checkpoint a script starts over, and warns of that.
    struck, furthest = Counter[str](), STEPS_AN_EPOCH
    for attempt in range(num_faults):
        # Beyond the last fault's step, since a crash that repeats at one step rightly ends the run.
        step = furthest + choices.randrange(2, 5)
        wait_for(lambda: has_reached(run, attempt, step), f"step {step}", 120, 0.01)  # noqa: B023
        time.sleep(choices.uniform(0, STEP_S))
        (number,) = choices.choices(list(SIGNALS), list(SIGNALS.values()))
        os.kill(run.heartbeat(choices.randrange(num_ranks), attempt=attempt).pid, number)
        wait_for(lambda: run.folder.attempt(0, attempt + 1).config.exists(), "a restart", 120, 0.01)  # noqa: B023
        furthest = run.heartbeat(attempt=attempt).step or 0
        struck[number.name] += 1
    return struck


def has_reached(run: Run, attempt: int, step: int) -> bool:
    heartbeat = run.heartbeat(attempt=attempt)
    # A resumed attempt must also have taken a step of its own.
    return bool(heartbeat.num_beats) and (heartbeat.step or 0) >= max(step, heartbeat.first_step + 1)


def soak(project: Path, script: str, num_faults: int, num_ranks: int, seed: int) -> str:
    num_epochs = 2 * num_faults + 5

    def start(pause_s: float) -> Run:
        (project.parent / "pause").write_text(str(pause_s))
        arguments = [f"--epochs={num_epochs}", f"--steps={STEPS_AN_EPOCH * num_epochs}", "--variant=soak"]
        overrides = [
            f"script.file={script}",
            f"job.scheduler.ranks_per_node={num_ranks}",
            f"job.scheduler.preload=[{SCRIPTS[script]}]",
        ]
        return prepare(project, *overrides, script_args=arguments)

    os.environ["SOAK_PAUSE_FILE"] = str(project.parent / "pause")
    hurt = start(STEP_S)
    with ThreadPoolExecutor() as pool:
        training = pool.submit(carry_out, hurt)
        try:
            struck = strike(hurt, random.Random(seed), num_faults, num_ranks)
        finally:
            (project.parent / "pause").write_text("0")
        training.result()
    verdict = compare(Record(carry_out(start(0)).folder), Record(hurt.folder))
    assert hurt.ledger.run_state() is State.SUCCEEDED and len(hurt.outcomes()) == num_faults + 1
    assert verdict.answer == "identical", verdict.reason
    assert not warnings_of(hurt), warnings_of(hurt)
    proofs = Counter(map(str, hurt.proofs()))
    return (
        f"{script}: {verdict.answer} after {dict(struck)}. Proofs: {dict(proofs)}. Compared {verdict.covered}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--scripts", nargs="+", default=SCRIPTS, choices=SCRIPTS)
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Working in {folder}, which is kept if anything goes wrong.", flush=True)
    os.environ.update(LOOPBACK_ONLY, REPRISE_HOME=str(folder / "home"))
    project = shutil.copytree(PROJECTS / "trainers", folder / "project")
    (project / "config.yaml").write_text(
        "job: {recovery: {checkpoint_every_steps: 3, max_restarts: 99999}}\nscript: {file: common.py}"
    )
    for script in arguments.scripts:
        num_faults = -(-arguments.faults // len(arguments.scripts))
        print(soak(project, script, num_faults, arguments.ranks, arguments.seed), flush=True)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
