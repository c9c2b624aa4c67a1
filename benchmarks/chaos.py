"""One training run of 4 ranks on 2 nodes suffers many random faults, and must equal a run that suffered none.

It is an ordinary user's, on the tests' strict cluster. After each fault, what `reprise status` says is checked too.

    python -m benchmarks.chaos [--faults 100] [--seed 0] [--script with_lightning.py]

It needs what the tests need and the right to mount a small disk, and prints the table of docs/reference/faults.md.
"""

import argparse
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from prefect_reprise.services.server import PrivateServer
from rank_runtime.record.entries import Cause, Ending, Failure, Note
from rank_runtime.record.files import digest_of, read_yaml, write_atomically, write_yaml
from rank_runtime.record.pid_files import local_process
from rank_runtime.supervisor.outcomes import close_claim
from tests.conftest import LOOPBACK_ONLY
from tests.support.faulty import WORLD_SIZE, Trial, assert_same_training
from tests.support.hosts import Host
from tests.support.proxy import flaky_proxy
from tests.support.s3 import S3
from tests.support.slurm import Slurm
from tests.support.user import PROJECTS, Run, Shell, finish
from tests.support.waiting import wait_for

HANG_TIMEOUT_S = 5
STEPS_A_FAULT = 48
STEPS_AN_EPOCH = 30
WRAPPER = """#!/bin/bash
[[ {real} == */sbatch ]] && [[ -e {ctrl_c} ]] && kill -INT "$(cat {ctrl_c})" && rm -f {ctrl_c}
[[ -e {flag} ]] || exec {real} "$@"
{before}
echo "Socket timed out on send/recv operation" >&2
exit 1
"""


class Chaos:
    """Each fault is a method that returns the moment at which it struck."""

    def __init__(self, trial: Trial, slurm: Slurm, s3: S3, choices: random.Random) -> None:
        self.trial, self.slurm, self.s3, self.choices = trial, slurm, s3, choices
        self.run: Run = trial.run
        self.control: Path = trial.control

    def timeline(self) -> list[tuple[float, int, int]]:
        path = self.control / "timeline"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def wait_for_steps(self, count: int) -> None:
        target = len(self.timeline()) + count
        wait_for(lambda: len(self.timeline()) >= target, "more steps")

    def in_a_rank(self, kind: str) -> float:
        fired = self.control / "fired"
        fired.unlink(missing_ok=True)
        write_atomically(self.control / f"order-{self.choices.randrange(WORLD_SIZE)}", kind)
        return float(wait_for(lambda: fired.exists() and fired.read_text(), kind))

    def at_once(self, act: Callable[[], object]) -> float:
        struck = time.time()
        act()
        return struck

    @property
    def job(self) -> str:
        return self.run.job_ids()[-1]

    def resume(self) -> None:
        self.trial.shell.reprise("resume", self.run.root, "--detach")

    def requeue(self) -> float:
        return self.at_once(lambda: self.slurm.call("scontrol", "requeue", self.job))

    def warn_of_time_limit(self) -> float:
        return self.at_once(lambda: self.slurm.call("scancel", "--signal=USR2", self.job))

    def preempt(self) -> float:
        struck, urgent = time.time(), self.slurm.occupy("urgent")
        wait_for(lambda: self.slurm.queue()[urgent] == "RUNNING", "the urgent job")
        self.slurm.call("scancel", urgent)
        return struck

    def signal_during_start_up(self) -> float:
        attempt = self.run.ledger.num_attempts(0)
        self.requeue()
        wait_for(lambda: self.run.ledger.num_attempts(0) > attempt, "the next start")
        slots = wait_for(
            lambda: [each for each in self.slurm.processes(self.job) if "RANK" in each.info["environ"]],
            "slots",
        )
        return self.at_once(lambda: slots[0].send_signal(signal.SIGUSR2))

    def kill_node(self) -> float:
        node = self.choices.choice(
            self.slurm.call("scontrol", "show", "hostnames", self.slurm.job(self.job)["NodeList"]).split()
        )
        struck = self.at_once(lambda: self.slurm.kill_node(node))
        self.slurm.revive_node(node)
        return struck

    def kill_dask_worker(self) -> float:
        def workers() -> list:
            return [
                each
                for each in self.slurm.processes(self.job)
                if "dask_worker" in " ".join(each.cmdline()[:4])
            ]

        if not workers():  # An earlier fault has killed it, and only a new job has a new one.
            self.cancel()
            self.resume()
            self.wait_for_steps(2)
        return self.at_once(workers()[0].kill)

    def end_flows(self, number: int) -> float:
        struck = self.at_once(lambda: [flow.send_signal(number) for flow in self.run.flows()])
        wait_for(lambda: not self.run.flows(), "the flow to end")
        return struck

    def end_flow_and_resume(self, number: int) -> float:
        struck = self.end_flows(number)
        self.resume()
        return struck

    def requeue_without_flow(self) -> float:
        self.end_flows(signal.SIGKILL)
        attempt, struck = self.timeline()[-1][1], self.requeue()
        wait_for(lambda: self.timeline()[-1][1] > attempt, "the next attempt")
        self.resume()
        return struck

    def kill_server(self) -> float:
        (pid_file,) = Path(os.environ["REPRISE_HOME"]).glob("services/*/server.json")
        struck = self.at_once(local_process(pid_file).kill)
        self.wait_for_steps(20)
        self.end_flow_and_resume(signal.SIGKILL)  # The next flow starts the server again.
        return struck

    def cancel(self) -> float:
        struck = self.at_once(lambda: self.trial.shell.reprise("cancel", self.run.root))
        wait_for(lambda: not self.run.flows(), "the flow to end")
        return struck

    def resume_twice(self) -> float:
        struck = self.cancel()
        for each in [
            self.trial.shell.start("reprise", "resume", self.run.root, "--detach") for _ in range(2)
        ]:
            finish(each)
        return struck

    def time_out_sbatch(self) -> float:
        struck = self.cancel()
        (self.control / "break-sbatch").touch()
        self.resume()
        (self.control / "break-sbatch").unlink()
        return struck

    def fail_squeue(self) -> float:
        struck = self.at_once((self.control / "break-squeue").touch)
        self.wait_for_steps(20)
        (self.control / "break-squeue").unlink()
        return struck

    def status(self) -> dict:
        return self.trial.shell.json("status", self.run.root)

    def fill_disk(self) -> float:
        """Training goes on without checkpoints, until a crash ends it."""
        filler = self.run.root.parent / "filler"
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 16))
        self.wait_for_steps(12)
        struck = self.in_a_rank("kill")
        wait_for(lambda: not self.run.flows(), "the flow to end")
        seen = self.status()
        assert (
            seen["state"] == "failed" and f"No space left on device at {self.run.root}" in seen["reason"]
        ), seen
        filler.unlink()
        self.resume()
        return struck

    def answer_503(self) -> float:
        struck, server = self.end_flows(signal.SIGKILL), PrivateServer()
        with flaky_proxy(server.api_url, num_failures=3) as proxy:
            behind = self.trial.shell.with_(
                PREFECT_API_URL=proxy.url, PREFECT_API_AUTH_STRING=server.password
            )
            behind.reprise("resume", self.run.root, "--detach")
            assert not proxy.failures_left and self.status()["has_flow"]
            self.end_flow_and_resume(signal.SIGKILL)
        return struck

    def freeze_supervisor(self) -> float:
        """It is taken for dead, as it would be on a node that does not answer, and then wakes."""
        processes = self.slurm.processes(self.job)
        (supervisor,) = (
            each for each in processes if "prefect_reprise.tasks.batch_job" in each.cmdline()[:4]
        )
        struck, ledger = self.at_once(supervisor.suspend), self.run.ledger
        close_claim(ledger, ledger.open_claims()[0], Ending.LOST, Cause.NONE, Failure("does not answer"))
        supervisor.resume()
        return struck

    def damage_object(self) -> float:
        name = self.choices.choice(["code.tar.gz", "config.yaml", "run.json"])
        url = f"{self.run.folder.facts.record}/{name}"
        whole = self.s3.read(url)
        struck = self.at_once(
            lambda: self.s3.write(url, whole[::-1], Metadata={"xxh3-128": digest_of(whole)})
        )
        assert name in self.trial.shell.json("sync", self.run.root)["repaired"] and self.s3.read(url) == whole
        return struck

    def press_ctrl_c(self) -> float:
        struck = self.cancel()
        assert self.status()["state"] == "cancelled"
        command = self.trial.shell.start("reprise", "resume", self.run.root)
        write_atomically(self.control / "ctrl-c", str(command.pid))
        assert "goes on" in finish(command).stdout
        return struck

    def check_what_is_reported(self) -> None:
        seen = self.status()
        (row,) = seen["elements"]
        assert (seen["state"], row["state"], seen["reason"], seen["has_flow"]) == (
            "running",
            "running",
            None,
            True,
        ), seen
        assert row["attempts"] == self.timeline()[-1][1] + 1, seen
        assert len(row["survived"]) == sum(each.action != "stop" for each in self.run.outcomes()), seen
        assert "inexact" not in [each["proof"] for each in row["restarts"]], seen


# For each fault: how to cause it, whether it ends an attempt, and its weight in the draw.
FAULTS: dict[str, tuple[Callable[[Chaos], float], bool, int]] = {
    "SIGKILL of a rank": (lambda chaos: chaos.in_a_rank("kill"), True, 30),
    "SIGKILL in the middle of a checkpoint": (lambda chaos: chaos.in_a_rank("kill_in_next_save"), True, 20),
    "truncated checkpoint, then SIGKILL": (lambda chaos: chaos.in_a_rank("truncate_and_kill"), True, 15),
    "full disk during a save": (lambda chaos: chaos.in_a_rank("fill_disk_in_next_save"), False, 15),
    "sleeping rank": (lambda chaos: chaos.in_a_rank("sleep"), True, 6),
    "SIGSTOPped rank": (lambda chaos: chaos.in_a_rank("stop"), True, 6),
    "signal to one rank": (lambda chaos: chaos.in_a_rank("warn"), True, 1),
    "signal during start-up": (Chaos.signal_during_start_up, True, 0),
    "preemption": (Chaos.preempt, True, 1),
    "the time limit's warning": (Chaos.warn_of_time_limit, True, 1),
    "`scontrol requeue`": (Chaos.requeue, True, 1),
    "dead node": (Chaos.kill_node, True, 1),
    "killed Dask worker": (Chaos.kill_dask_worker, False, 0),
    "SIGTERM of the flow": (lambda chaos: chaos.end_flow_and_resume(signal.SIGTERM), False, 1),
    "SIGKILL of the flow": (lambda chaos: chaos.end_flow_and_resume(signal.SIGKILL), False, 1),
    "requeue while the flow is dead": (Chaos.requeue_without_flow, True, 0),
    "Prefect server down": (Chaos.kill_server, False, 0),
    "cancel, then two `resume`s at once": (Chaos.resume_twice, True, 0),
    "cancel, then `sbatch` times out on `resume`": (Chaos.time_out_sbatch, True, 0),
    "`squeue` failing": (Chaos.fail_squeue, False, 1),
    "the disk fills, and a rank crashes": (Chaos.fill_disk, True, 1),
    "Prefect answers 503": (Chaos.answer_503, False, 1),
    "frozen supervisor": (Chaos.freeze_supervisor, True, 1),
    "damaged object on S3, then `sync`": (Chaos.damage_object, False, 2),
    "cancel, then Ctrl-C as `resume` runs `sbatch`": (Chaos.press_ctrl_c, True, 1),
}


def measure(chaos: Chaos, name: str) -> tuple[float | None, float | None, int]:
    """Seconds until the fault is recorded, seconds until the next step begins, and steps that were run again."""
    strike, ends_attempt, _ = FAULTS[name]
    _, attempt, _ = chaos.timeline()[-1]
    struck = strike(chaos)
    if not ends_attempt:
        chaos.wait_for_steps(2)
        notes = (
            note.time - struck
            for note in chaos.run.ledger.all(Note)
            if note.time > struck and note.is_warning
        )
        return min(notes, default=None), None, 0
    wait_for(lambda: chaos.timeline()[-1][1] > attempt, "the next attempt")
    last = max(row for row in chaos.timeline() if row[1] == attempt)
    first = min(row for row in chaos.timeline() if row[1] > attempt)
    recorded = min(outcome.time for outcome in chaos.run.outcomes() if outcome.time > struck)
    return recorded - struck, first[0] - struck, last[2] + 1 - first[2]


def start(
    folder: Path, slurm: Slurm, login: Host, num_steps: int, *overrides: str, script: str | None, crawls: bool
) -> Trial:
    trial = Trial(
        Shell(
            folder / "project", slurm.env | {"PATH": f"{folder}/control/bin:{os.environ['PATH']}"}, host=login
        )
    )
    shutil.copy(Path(__file__).with_name("chaos_faults.py"), trial.project)
    for command, before in (("sbatch", f'{shutil.which("sbatch")} "$@"'), ("squeue", "")):
        wrapper = WRAPPER.format(
            flag=trial.control / f"break-{command}",
            real=shutil.which(command),
            before=before,
            ctrl_c=trial.control / "ctrl-c",
        )
        write_atomically(trial.control / "bin" / command, wrapper, mode=0o755)
    if crawls:
        trial.crawl()
    recovery = f"job.recovery={{max_restarts:9999,keep:3,hang_timeout_s:{HANG_TIMEOUT_S}}}"
    work = [
        "runner.faults._target_=chaos_faults.OrderedFaults",
        f"+runner.num_epochs={num_steps // STEPS_AN_EPOCH}",
    ]
    if script:
        shutil.copytree(PROJECTS / "trainers", trial.project, dirs_exist_ok=True)
        job = read_yaml(trial.project / "config.yaml")["job"] | {"env": {"CHAOS_FOLDER": str(trial.control)}}
        arguments = [f"--steps={num_steps}", f"--epochs={num_steps}", "--variant=chaos", "--workers=1"]
        write_yaml(trial.project / "config.yaml", {"job": job, "script": {"file": script, "args": arguments}})
        trial.overrides, work = [], []
    trial.start(*work, recovery, f"job.verify.shared_paths=[{trial.control}]", *overrides, "--detach")
    finish(trial.command)
    return trial


def suffer(
    folder: Path, slurm: Slurm, login: Host, s3: S3, num_faults: int, seed: int, script: str | None
) -> None:
    choices = random.Random(seed)
    weights = [weight for _, _, weight in FAULTS.values()]
    names = [*FAULTS, *choices.choices(list(FAULTS), weights, k=max(0, num_faults - len(FAULTS)))]
    # A script that saves files of its own fails on a full disk, as it would under `python`.
    names = [name for name in names if not (script and "disk" in name)]
    choices.shuffle(names)
    del names[num_faults:]
    num_steps = len(names) * STEPS_A_FAULT // STEPS_AN_EPOCH * STEPS_AN_EPOCH
    hurt = start(folder / "hurt", slurm, login, num_steps, *s3.overrides(), script=script, crawls=True)
    chaos = Chaos(hurt, slurm, s3, choices)
    measured = defaultdict(list)
    furthest = 30
    for number, name in enumerate(names):
        # Beyond the last fault's step, since a fault that repeats at one step rightly ends the run.
        wait_for(lambda past=furthest: chaos.timeline() and chaos.timeline()[-1][2] > past, "progress")
        chaos.wait_for_steps(choices.randrange(1, 5))
        measured[name].append(measure(chaos, name))
        chaos.check_what_is_reported()
        furthest = max(step for _, _, step in chaos.timeline()) + 1
        print(number, name, measured[name][-1], flush=True)
    chaos.trial.hurry()
    clean = start(folder / "clean", slurm, login, num_steps, script=script, crawls=False).run
    wait_for(lambda: not chaos.run.flows() and not clean.flows(), "both runs to end", 900)
    if not script:
        assert_same_training(chaos.run, clean, num_steps=num_steps)
    assert (chaos.status()["state"], chaos.status()["unsynced"]) == ("succeeded", [])
    assert hurt.shell.json("compare", clean.root, chaos.run.root)["verdict"] == "identical"

    print(f"\n{len(names)} faults, {len(chaos.run.outcomes())} attempts, {num_steps} steps: identical\n")
    proofs = Counter(f"{each.proof}: {each.detail}" for each in chaos.run.restarts())
    print(*(f"{count} times {text}" for text, count in proofs.items()), "", sep="\n")
    print("| fault | times | detected, s | next step, s | steps lost |\n" + "| --- " * 5 + "|")
    for name in filter(measured.__contains__, FAULTS):
        detected, resumed, lost = (
            [each for each in column if each is not None] for column in zip(*measured[name], strict=True)
        )
        seconds = [f"{statistics.median(column):.1f}" if column else "-" for column in (detected, resumed)]
        span = f"{min(lost)} to {max(lost)}" if min(lost) < max(lost) else lost[0]
        print(f"| {name} | {len(lost)} | {seconds[0]} | {seconds[1]} | {span} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--script", choices=["with_lightning.py", "with_transformers.py"], help="in place of rt's runner"
    )
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"Working in {folder}, which is kept if anything goes wrong.", flush=True)
    for name in [name for name in os.environ if name.startswith("PREFECT_")]:
        del os.environ[name]
    os.environ.update(
        LOOPBACK_ONLY, REPRISE_HOME=f"{folder}/home/reprise", PREFECT_HOME=f"{folder}/home/prefect"
    )
    disk = folder / "hurt/project/runs"
    for each in (folder / "slurm", folder / "s3", folder / "home", disk):
        each.mkdir(parents=True)
    slurm, s3 = Slurm(folder / "slurm", shared=folder), S3(folder / "s3")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", disk], check=True)
    with ExitStack() as stack:
        login = stack.enter_context(Host(folder))
        stack.callback(Shell(folder / "home", {}, host=login).reprise, "down")
        for server in (slurm, s3):
            stack.callback(server.stop)
            server.start()
        suffer(folder, slurm, login, s3, arguments.faults, arguments.seed, arguments.script)
    subprocess.run(["umount", disk], check=True)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
