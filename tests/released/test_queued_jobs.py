"""Batch scripts that commit 9ce27ac has queued name modules that have moved since."""

import subprocess
import sys

import pytest

from rank_runtime.record.entries import Allocation
from tests.support.without_prefect import prepare, write_project


@pytest.mark.slow
def test_their_commands_still_run(project):
    write_project(project, "class Runner:\n def run(self): report(done=True)")
    run = prepare(project)
    run.ledger.add(Allocation(number=0, generation=0, for_reducer=False, elements=[0]))

    for module in ("tasks.launchers.dask_worker", "tasks.launchers.array_job"):
        command = [sys.executable, "-P", "-m", "prefect_reprise", module, run.root, "0"]
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
    assert run.result("0-0.json") == {"done": True}
