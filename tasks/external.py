"""A run on ranks that torchrun, srun or mpirun has started. Rank 0 is its supervisor, and there is no flow."""

import os
import sys
from contextlib import redirect_stdout

from prefect_reprise.tasks.config.inline_secrets import load_inline_secrets
from prefect_reprise.tasks.launch.reaper import reap
from prefect_reprise.tasks.publish import begin_record, finish_record
from prefect_reprise.tasks.regression.check import check_regression
from rank_runtime.backoff import Backoff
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
    begin_record(run)
    _supervise(ledger, backend, for_reducer=False)
    if ledger.array_has_succeeded:
        _supervise(ledger, backend, for_reducer=True)
    check_regression(run)
    finish_record(run)


def _supervise(ledger: Ledger, backend: Backend, *, for_reducer: bool) -> None:
    if not ledger.tally(for_reducer=for_reducer)[State.PENDING]:
        return
    while True:
        allocation = Allocation(
            number=ledger.next_allocation, generation=ledger.generation, for_reducer=for_reducer
        )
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
