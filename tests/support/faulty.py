"""Driving the project in tests/projects/faulty, and comparing its runs."""

import os
import shutil
import signal

import psutil

from rank_runtime.record.files import write_atomically
from tests.support.user import PROJECTS, Run, finish
from tests.support.waiting import wait_for

NUM_STEPS = 60
WORLD_SIZE = 4
CRAWLING = 12


def planned(*faults):
    """An override for faults given as (kind, rank, step) or (kind, rank, step, element)."""
    keys = ("kind", "rank", "step", "element")
    entries = (
        ",".join(f"{key}:{value}" for key, value in zip(keys, fault, strict=False)) for fault in faults
    )
    return "runner.faults.plan=[" + ",".join(f"{{{entry}}}" for entry in entries) + "]"


class Trial:
    def __init__(self, shell):
        self.shell = shell
        self.project = shell.cwd
        shutil.copytree(PROJECTS / "faulty", self.project, dirs_exist_ok=True)
        self.control = self.project.parent / "control"
        self.control.mkdir(exist_ok=True)
        if shell.host:
            shell.host.hand_over(self.project, self.control)
        self.overrides = [f"runner.faults.folder={self.control}"]

    def start(self, *overrides):
        self.command = self.shell.start("reprise", "run", "config.yaml", *self.overrides, *overrides)
        self.run = Run.appearing_in(self.project / "runs")
        return self.run

    def trigger(self, api, *overrides):
        """As a deployment, so that Prefect can retry and cancel it."""
        parameters = {"config": "config.yaml", "overrides": [*self.overrides, *overrides]}
        self.flow_run = api.trigger(**parameters, project_dir=str(self.project))
        self.run = Run.appearing_in(self.project / "runs")
        return self.run

    def wrap(self, command, script):
        """Put a shell script in front of a Slurm command. It finds the real one in $REAL."""
        folder = self.control / "bin"
        folder.mkdir(exist_ok=True)
        (folder / command).write_text(
            f"#!/bin/bash\nREAL={shutil.which(command)}\ncd {self.control}\n{script}\n"
        )
        (folder / command).chmod(0o755)
        self.shell = self.shell.with_(PATH=f"{folder}:{os.environ['PATH']}")

    def crawl(self, step_s=1.5):
        write_atomically(self.control / "crawl", str(step_s))

    def hold_at(self, step):
        write_atomically(self.control / "hold", str(step))

    def assert_it_trains_on(self):
        self.hold_at(step := self.run.heartbeat().step + 2)
        self.run.wait_for_step(step)

    def hurry(self):
        for name in ("crawl", "hold"):
            (self.control / name).unlink(missing_ok=True)

    def finish(self, code=0):
        self.hurry()
        return finish(self.command, code)

    def has_fired(self, number=0):
        return (self.control / f"fired-{number}").exists()


def assert_same_training(run, clean, element=0, world_size=WORLD_SIZE, num_steps=NUM_STEPS):
    import torch

    assert run.ledger.run_state() == "succeeded"
    for rank in range(world_size):
        metrics = run.metrics(rank, element)
        assert [row["step"] for row in metrics] == list(range(num_steps))
        assert metrics == clean.metrics(rank)
        assert (
            run.folder.fingerprints(element, rank).read_text()
            == clean.folder.fingerprints(0, rank).read_text()
        )
        weights = torch.load(run.folder.results / f"model-{element}-{rank}.pt")
        torch.testing.assert_close(
            weights, torch.load(clean.folder.results / f"model-0-{rank}.pt"), rtol=0, atol=0
        )


def history(run, element=0):
    return [(outcome.ending, outcome.cause, outcome.action) for outcome in run.outcomes(element)]


def end_flow(run, number=signal.SIGKILL):
    (flow,) = run.flows()
    flow.send_signal(number)
    wait_for(lambda: not flow.is_running() or flow.status() == psutil.STATUS_ZOMBIE, "the flow to end")
