"""`python -m rank_runtime.supervisor RUN_FOLDER ALLOCATION [COMPANION COMMAND...]`

The companion is the Dask worker. Training never depends on it, and it never outlives the supervisor.
"""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from rank_runtime.record.entries import Allocation
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.presence import announce
from rank_runtime.supervisor.sites import SlurmJob, Workstation
from rank_runtime.supervisor.supervisor import Supervisor

_TIME_TO_FINISH_REPORTS_S = 20


def main(run_folder: str, number: str, *companion_command: str) -> None:
    run = RunFolder(Path(run_folder))
    ledger = Ledger(run)
    allocation = ledger.get(Allocation, int(number))
    assert allocation is not None
    if run.facts.mode == "local":
        announce(run.supervisor_presence(allocation.number))
    supervisor = Supervisor(ledger, allocation, Workstation() if run.facts.mode == "local" else SlurmJob())
    companion = subprocess.Popen(companion_command, stdin=subprocess.PIPE) if companion_command else None
    try:
        if supervisor.serve() and companion:
            with suppress(subprocess.TimeoutExpired):
                companion.wait(_TIME_TO_FINISH_REPORTS_S)
    finally:
        if companion:
            companion.kill()  # A Dask worker that gets TERM while it closes often hangs.


if __name__ == "__main__":
    main(*sys.argv[1:])
