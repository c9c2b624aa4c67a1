"""A run on ranks that torchrun, srun or mpirun has started. Rank 0 is its supervisor, and there is no flow."""

import os
import sys
from contextlib import redirect_stdout

from prefect_reprise.tasks.config.inline_secrets import load_inline_secrets
from prefect_reprise.tasks.pipeline import carry_out
from prefect_reprise.tasks.schedulers.reaper import reap
from rank_runtime.backoff import Backoff
from rank_runtime.config.elements import Stage
from rank_runtime.record.entries import Allocation, Ended, Submitted
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, PartialLedger, State
from rank_runtime.record.pid_files import keep_pid_file
from rank_runtime.supervisor.backends import Backend
from rank_runtime.supervisor.supervisor import Supervisor


def run_without_flow(run: RunFolder, backend: Backend) -> None:
    """Train, reduce and publish in this process. It is on a compute node, which may have no way to Prefect."""
    load_inline_secrets(run)
    ledger = Ledger(run)
    # A supervisor that died on another host takes a while to show it.
    backoff = Backoff(1, 15)
    while ledger.open_claims() and reap(ledger):
        backoff.sleep()
    carry_out(run, lambda _run, stage: _supervise(ledger, backend, stage))


def _supervise(ledger: Ledger, backend: Backend, stage: Stage) -> None:
    if not ledger.tally(stage)[State.PENDING]:
        return
    while True:
        allocation = Allocation(number=ledger.next_allocation, generation=ledger.generation, stage=stage)
        if ledger.add(allocation):
            break
    keep_pid_file(ledger.run.supervisor_pid_file(allocation.number))
    ledger.add(Submitted(allocation=allocation.number, job_id=str(os.getpid())))
    with redirect_stdout(sys.stderr):
        Supervisor(
            PartialLedger(ledger.run, allocation.number, allocation.number), allocation, backend
        ).serve()
    ledger.refresh()
    ledger.add(Ended(allocation=allocation.number, generation=ledger.generation, state="COMPLETED"))
