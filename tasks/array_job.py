"""What a job of the `sbatch` launcher runs: a supervisor. The last job also publishes, in case no flow is alive."""

import sys

from prefect_reprise.tasks.publish import finish_record
from rank_runtime.record.folder import REDUCER
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.supervisor.backlog import Backlog
from rank_runtime.supervisor.main import supervise


def main(run_folder: str, submission: str) -> int:
    """Returns 0 if the job's element has succeeded, which is what the reducer's `afterok` dependency goes by."""
    ledger, allocation = supervise(run_folder, submission)
    run = ledger.run
    (element,) = allocation.elements or [REDUCER]
    # The cheap questions come first, or every member of a large array would read the whole ledger.
    is_last = (
        run.facts.record
        and ledger.load_element(element).is_final
        and Backlog(ledger, allocation, run.elements).may_be_over()
    )
    if is_last and Ledger(run).run_state().is_final:
        finish_record(run)
    return 0 if ledger.state(element) is State.SUCCEEDED else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
