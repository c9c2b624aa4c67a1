"""`python -m rank_runtime.supervisor.main RUN_FOLDER ALLOCATION` starts a supervisor outside a batch job."""

import os
import sys
from pathlib import Path

from rank_runtime.errors import RepriseError
from rank_runtime.record.binding import current_job_config
from rank_runtime.record.entries import Allocation
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, PartialLedger
from rank_runtime.record.pid_files import keep_pid_file
from rank_runtime.supervisor.backends import Backend, InteractiveJob, SlurmJob
from rank_runtime.supervisor.supervisor import Supervisor


def _backend_of(ledger: Ledger, allocation: Allocation) -> Backend:
    if ledger.run.facts.submits_slurm_jobs:
        return SlurmJob()
    keep_pid_file(ledger.run.supervisor_pid_file(allocation.number))
    if ledger.run.facts.launcher == "bash":
        return InteractiveJob(allocation.lane, current_job_config(ledger).shape(allocation.stage).num_nodes)
    return Backend()


def open_allocation(run_folder: str, submission: str) -> tuple[PartialLedger, Allocation]:
    """Return the allocation that this process is to serve, and its view of the ledger."""
    run = RunFolder(Path(run_folder))
    number = int(submission) + (
        int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)) if run.facts.submits_slurm_jobs else 0
    )
    ledger = PartialLedger(run, int(submission), number)
    return ledger, ledger.allocation(number)


def supervise(ledger: PartialLedger, allocation: Allocation) -> Supervisor:
    """Serve one allocation until its work or its time runs out."""
    supervisor = Supervisor(ledger, allocation, _backend_of(ledger, allocation))
    supervisor.serve()
    return supervisor


def run(arguments: list[str]) -> None:
    """`supervise`, with our own errors as a message and exit code 1."""
    try:
        supervise(*open_allocation(*arguments))
    except RepriseError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    run(sys.argv[1:])
