"""Runs whose records are written by hand, for logic that needs no training."""

from rank_runtime.record.entries import Allocation, Cause, Claim, Ending, Failure
from rank_runtime.supervisor.outcomes import close_claim


def end(run, ending=Ending.SUCCEEDED, element=0):
    ledger, claim = run.ledger, Claim(element=element, attempt=0, allocation=0, restart=0)
    ledger.add(Allocation(number=0, generation=0, lane=0))
    ledger.add(claim)
    close_claim(ledger, claim, ending, Cause.NONE, Failure("broke"))
    return run
