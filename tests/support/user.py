"""Reprise as its user meets it: commands in a shell, and what they leave in a run folder."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from prefect_reprise.tasks.status.summary import summarize
from rank_runtime.record.entries import Outcome, Submitted
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.heartbeat import Heartbeat, read_heartbeat
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.pid_files import local_process
from rank_runtime.record.rows import read_rows
from tests.support import shared_torch
from tests.support.waiting import wait_for

REPOSITORY = Path(__file__).parents[2]
PROJECTS = REPOSITORY / "tests" / "projects"


class Shell:
    def __init__(self, cwd, env, bin_folder=None, host=None):
        """On a `host`, its commands are those of an ordinary user."""
        self.cwd, self.env, self.host = cwd, env, host
        self.bin_folder = bin_folder or Path(sys.executable).parent

    def with_(self, cwd=None, **env):
        return Shell(cwd or self.cwd, self.env | env, self.bin_folder, self.host)

    def with_own_torch(self):
        return self.with_(**{shared_torch.VARIABLE: ""})

    def on(self, host):
        return Shell(self.cwd, self.with_own_torch().env, self.bin_folder, host)

    @property
    def prefix(self):
        return self.host.as_user(self.cwd, os.environ | self.env) if self.host else []

    def start(self, program, *arguments, under=(), stdin=subprocess.DEVNULL):
        return subprocess.Popen(
            [*self.prefix, *under, self.bin_folder / program, *map(str, arguments)],
            cwd=self.cwd,
            env=os.environ | self.env,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(
                signal.SIGINT, signal.SIG_DFL
            ),  # A background job inherits SIG_IGN.
        )

    def call(self, program, *arguments, code=0, **options):
        return finish(self.start(program, *arguments, **options), code)

    def reprise(self, *arguments, **options):
        return self.call("reprise", *arguments, **options)

    def json(self, *arguments, **options):
        return json.loads(self.reprise(*arguments, "--json", **options).stdout)


def finish(process, code=0):
    out, err = process.communicate()
    assert process.returncode == code, f"exit code {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


class Run:
    def __init__(self, folder):
        self.folder = RunFolder(Path(folder))
        self.root = self.folder.root

    @classmethod
    def appearing_in(cls, run_dir):
        return cls(wait_for(lambda: next(run_dir.glob("*/run.json"), None), "a run folder").parent)

    @property
    def ledger(self):
        return Ledger(self.folder)

    def heartbeat(self, rank=0, element=0, attempt=None):
        attempt = self.ledger.num_attempts(element) - 1 if attempt is None else attempt
        return read_heartbeat(self.folder.attempt(element, max(0, attempt)).heartbeat(rank)) or Heartbeat()

    def wait_for_step(self, step, element=0, attempt=None):
        def is_there():
            assert self.ledger.run_state() != "failed", self.outcomes(element) or self.ledger.halt
            return (self.heartbeat(0, element, attempt).step or 0) >= step

        wait_for(is_there, f"step {step}")

    def restarts(self, element=0):
        return next(row for row in summarize(self.ledger).rows if row.element == element).restarts

    def proofs(self, element=0):
        return [each.proof for each in self.restarts(element)]

    def outcomes(self, element=0):
        return self.ledger.outcomes(element)

    def wait_for_outcome(self, attempt=0, element=0):
        return wait_for(lambda: self.ledger.get(Outcome, element, attempt), f"the end of attempt {attempt}")

    def job_ids(self):
        return [each.job_id for each in sorted(self.ledger.all(Submitted), key=lambda each: each.allocation)]

    def flows(self):
        return {process for path in self.folder.flow_pid_files() if (process := local_process(path))}

    def metrics(self, rank=0, element=0):
        return list(read_rows(self.folder.metrics(element, rank)))

    def result(self, name):
        return json.loads((self.folder.results / name).read_text())

    def log(self, rank=0, element=0, attempt=0):
        text = self.folder.attempt(element, attempt).log(rank).read_text()
        return re.sub(
            r"\[Gloo\] Rank \d+ is connected.*\n", "", text
        )  # Torch 2.9 prints that for each group.
