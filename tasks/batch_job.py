"""`python -m prefect_reprise.tasks.batch_job RUN_FOLDER ALLOCATION [COMPANION COMMAND...]`

This is what each of a run's Slurm jobs runs: a supervisor and then, unless a flow does it, the run's next step. So a
run ends without any process on a login node. Most jobs have no next step, and import nothing for it.
"""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from prefect_reprise.tasks import bad_nodes
from rank_runtime.errors import RepriseError
from rank_runtime.record.entries import Allocation, Retired
from rank_runtime.record.files import digest_of
from rank_runtime.record.folder import REDUCER, RunFolder
from rank_runtime.record.ledger import Ledger, PartialLedger, State, add_note
from rank_runtime.record.pid_files import is_alive_now
from rank_runtime.slurm import commands
from rank_runtime.supervisor.backlog import Backlog
from rank_runtime.supervisor.main import open_allocation, supervise


def main(run_folder: str, submission: str, *companion_command: str) -> int:
    """Returns the job's exit code, which is what a reducer's `afterok` dependency goes by."""
    began = time.time()
    ledger, allocation = open_allocation(run_folder, submission)
    if _has_landed_on_a_bad_node(allocation):
        has_left_work = ledger.add(Retired(allocation=allocation.number))
    else:
        if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and ledger.run.config["job"]["inputs"]:
            _warn_of_changed_inputs(ledger.run)
        has_left_work = supervise(ledger, allocation, companion_command).has_left_work
    bad_nodes.remember(ledger, since=began)
    ledger.refresh()
    # The cheap questions come first, or every job of a large run would read the whole ledger.
    has_next_step = (
        has_left_work or Backlog(ledger, allocation, _elements_beside(ledger, allocation)).may_be_over()
    )
    retired = ledger.get(Retired, allocation.number)
    is_to_be_requeued = not (retired or ledger.is_cancelled)
    if has_next_step and not is_to_be_requeued and not any(map(is_alive_now, ledger.run.flow_pid_files())):
        _take_next_step(ledger.run, retired)
    if not (elements := [REDUCER] if allocation.for_reducer else allocation.elements):
        return 0
    return 0 if ledger.load_element(elements[0]) is State.SUCCEEDED else 1


def _warn_of_changed_inputs(run: RunFolder) -> None:
    """Nobody is there to ask after a requeue, and only the user stops training."""
    from prefect_reprise.tasks.inputs import changed_inputs

    with suppress(OSError):
        for name in changed_inputs(run):
            text = f"The input {name} changed while the run waited in the queue, so it has trained on both versions."
            add_note(run, f"input-{digest_of(os.fsencode(name))}", text)


def _has_landed_on_a_bad_node(allocation: Allocation) -> bool:
    """True if one of its nodes was found to be bad after the job was submitted, and so could not be excluded."""
    found = {name for name, node in bad_nodes.remembered().items() if node.time > allocation.time}
    try:
        return bool(found and found.intersection(commands.host_names(os.environ["SLURM_JOB_NODELIST"])))
    except commands.SlurmError:
        return False


def _elements_beside(ledger: PartialLedger, allocation: Allocation) -> Sequence[int]:
    """The elements of this job's array, after which there may be room in the queue for the next array; or else all."""
    if allocation.array_index is None:
        return ledger.run.elements
    return [element for member in ledger.all(Allocation) for element in member.elements or ()]


def _take_next_step(run: RunFolder, retired: Retired | None) -> None:
    """Queue the jobs that the run still needs. If it is over, judge it and finish the record."""
    from prefect_reprise.tasks.launch.unattended import queue_missing_jobs
    from prefect_reprise.tasks.publish import finish_record
    from prefect_reprise.tasks.regression.check import check_regression
    from prefect_reprise.tasks.verify.report import compare_rerun, store_verdict

    if retired:
        queue_missing_jobs(run, retired.time)
    ledger = Ledger(run)
    if ledger.run_state().is_final:
        if run.facts.rerun and not run.facts.rerun.replay and not ledger.is_cancelled:
            store_verdict(run, compare_rerun(run))
        check_regression(run)
        finish_record(run)


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except RepriseError as error:
        sys.exit(str(error))
