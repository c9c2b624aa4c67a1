"""A run on ranks that torchrun, srun or mpirun has started. Rank 0 is its supervisor, and there is no flow."""

import os
import sys
import time
from contextlib import redirect_stdout

from rank_runtime.record.entries import Allocation, Ended, Submitted
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, PartialLedger, State
from rank_runtime.record.presence import announce
from rank_runtime.supervisor.sites import Site
from rank_runtime.supervisor.supervisor import Supervisor
from tasks.config.typed_secrets import load_typed_secrets
from tasks.launchers.reaper import reap
from tasks.outside.outputs import note_outputs
from tasks.publish import open_record, publish, store_may_fail


def carry_out(run: RunFolder, site: Site) -> None:
    load_typed_secrets(run)
    ledger = Ledger(run)
    # A supervisor that died on another host takes a while to show it.
    while ledger.open_claims() and reap(ledger):
        time.sleep(1)
    if run.facts.record:
        with store_may_fail(run):
            open_record(run)
    for for_reducer in (False, True):
        if ledger.tally(for_reducer=for_reducer)[State.PENDING] and (
            ledger.array_has_succeeded or not for_reducer
        ):
            _supervise(ledger, site, for_reducer)
    note_outputs(run)
    if run.facts.record:
        with store_may_fail(run):
            publish(run)


def _supervise(ledger: Ledger, site: Site, for_reducer: bool) -> None:
    while True:
        allocation = Allocation(
            number=ledger.next_allocation, generation=ledger.generation, for_reducer=for_reducer
        )
        if ledger.add(allocation):
            break
    announce(ledger.run.supervisor_presence(allocation.number))
    ledger.add(Submitted(allocation=allocation.number, job_id=str(os.getpid())))
    with redirect_stdout(sys.stderr):
        Supervisor(PartialLedger(ledger.run, allocation.number, allocation.number), allocation, site).serve()
    ledger.refresh()
    ledger.add(Ended(allocation=allocation.number, generation=ledger.generation, state="COMPLETED"))
