"""A run on ranks that torchrun, srun or mpirun has started. Rank 0 is its supervisor, and there is no flow."""

import os
import sys
import time
from contextlib import redirect_stdout

from prefect_reprise.tasks.config.typed_secrets import load_typed_secrets
from prefect_reprise.tasks.launch.reaper import reap
from prefect_reprise.tasks.outputs.outputs import record_outputs
from prefect_reprise.tasks.publish import open_record, publish, warn_on_store_error
from rank_runtime.record.entries import Allocation, Ended, Submitted
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, PartialLedger, State
from rank_runtime.record.pid_files import keep_pid_file
from rank_runtime.supervisor.backends import Backend
from rank_runtime.supervisor.supervisor import Supervisor


def carry_out(run: RunFolder, backend: Backend) -> None:
    load_typed_secrets(run)
    ledger = Ledger(run)
    # A supervisor that died on another host takes a while to show it.
    while ledger.open_claims() and reap(ledger):
        time.sleep(1)
    if run.facts.record:
        with warn_on_store_error(run):
            open_record(run)
    for for_reducer in (False, True):
        if ledger.tally(for_reducer=for_reducer)[State.PENDING] and (
            ledger.array_has_succeeded or not for_reducer
        ):
            _supervise(ledger, backend, for_reducer)
    record_outputs(run)
    if run.facts.record:
        with warn_on_store_error(run):
            publish(run)


def _supervise(ledger: Ledger, backend: Backend, for_reducer: bool) -> None:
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
