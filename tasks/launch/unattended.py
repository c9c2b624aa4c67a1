"""Queueing a run's jobs where there is no flow: from a job that ends, or from a scheduled one."""

import math
import time

from prefect_reprise.tasks.launch.factory import scaler_for
from prefect_reprise.tasks.launch.launchers import SlurmLauncher
from rank_runtime.record.entries import Retired, Started
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger

_TIMEOUT_S = 120  # The caller may be holding GPUs.


def queue_missing_jobs(run: RunFolder, retired_at: float = math.inf) -> None:
    """Submit what the array needs or, once that has succeeded, the reducer. It waits briefly if Slurm puts it off.

    A caller that is one of the run's jobs says when it has retired.
    """
    scaler = scaler_for(SlurmLauncher(run, for_reducer=Ledger(run).array_has_succeeded))
    deadline = time.monotonic() + _TIMEOUT_S
    for _ in scaler.submit_and_poll():
        if (
            not scaler.is_waiting_to_submit
            or _has_later_job(scaler.ledger, retired_at)
            or time.monotonic() > deadline
        ):
            return


def _has_later_job(ledger: Ledger, retired_at: float) -> bool:
    """Whether another job will try again when it ends. This one then leaves, since it takes up room in the queue."""
    for each in ledger.unended_allocations():
        retired = ledger.get(Retired, each.number)
        is_later = not retired or (retired.time > retired_at and ledger.get(Started, each.number, 0))
        if is_later and ledger.job_id(each.number) and not each.for_reducer:
            return True
    return False
