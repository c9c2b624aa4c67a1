"""`python -m prefect_reprise.tasks.batch_job RUN_FOLDER ALLOCATION`

This is what each of a run's Slurm jobs runs: a supervisor and then, unless a flow does it, the run's next step. So a
run ends without any process on a login node. Most jobs have no next step, and import nothing for it.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

from prefect_reprise.tasks.schedulers import bad_nodes
from prefect_reprise.tasks.schedulers.dask_worker import worker_beside
from rank_runtime.backoff import Backoff
from rank_runtime.config.elements import REDUCER, Stage
from rank_runtime.config.schema import job_of
from rank_runtime.errors import RepriseError
from rank_runtime.record.entries import Allocation, Retired
from rank_runtime.record.files import digest_of
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import PartialLedger, State
from rank_runtime.record.notes import add_note
from rank_runtime.record.pid_files import is_alive, is_alive_now
from rank_runtime.slurm import commands
from rank_runtime.supervisor.backlog import Backlog
from rank_runtime.supervisor.main import open_allocation, supervise


def main(run_folder: str, submission: str) -> int:
    """Returns the job's exit code, which is what a reducer's `afterok` dependency goes by."""
    began = time.time()
    ledger, allocation = open_allocation(run_folder, submission)
    run = ledger.run
    if allocation.stage is Stage.FINISH:
        _serve_as_finishing_job(ledger, allocation)
        return 0
    if _has_landed_on_a_bad_node(allocation):
        has_left_work = ledger.add(Retired(allocation=allocation.number))
    else:
        if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and (
            run.config["job"]["inputs"] or job_of(run.config).scheduler.container
        ):
            _warn_of_changed_inputs(run)
        with (
            worker_beside(run, allocation) if run.facts.launcher == "dask" else nullcontext(),
            _queueing_evaluations(run),
        ):
            has_left_work = supervise(ledger, allocation).has_left_work
    bad_nodes.remember(ledger, since=began)

    ledger.refresh()
    run.refresh()
    has_left_work |= bool(run.additions or run.evaluations)  # One may have come since its last look.
    # The cheap questions come first, or every job of a large run would read the whole ledger.
    has_next_step = (
        has_left_work or Backlog(ledger, allocation, _elements_beside(ledger, allocation)).may_be_over()
    )
    retired = ledger.get(Retired, allocation.number)
    is_to_be_requeued = not (retired or ledger.is_cancelled)
    if has_next_step and not is_to_be_requeued:
        _finish_unless_a_flow_does(run, retired.time if retired else math.inf)
    if not (elements := [REDUCER] if allocation.stage is Stage.REDUCER else allocation.elements):
        return 0
    return 0 if ledger.load_element(elements[0]) is State.SUCCEEDED else 1


def _finish_unless_a_flow_does(run: RunFolder, retired_at: float) -> None:
    # The replays of `--locate` are a step of the rerun in whose folder they lie.
    whole = run if run.facts.part.trace_from is None else RunFolder(run.root.parents[1])
    whole = RunFolder(run.root.parent) if run.facts.evaluates else whole
    if not any(map(is_alive_now, whole.flow_pid_files())):
        from prefect_reprise.tasks.pipeline import finish

        finish(whole, retired_at=retired_at)


@contextmanager
def _queueing_evaluations(run: RunFolder) -> Iterator[None]:
    """While no flow is alive, a job that trains queues the jobs that evaluate."""
    is_over = threading.Event()

    def watch(evaluations: RunFolder) -> None:
        backoff, num_queued = Backoff(1, 30), 0
        while not is_over.wait(backoff.pause_s):
            with suppress(RepriseError, OSError):
                evaluations.refresh()
                if (count := len(evaluations.additions)) > num_queued and not any(
                    map(is_alive_now, run.flow_pid_files())
                ):
                    from prefect_reprise.tasks.pipeline import queue_missing_jobs

                    queue_missing_jobs(evaluations, Stage.ARRAY)
                    num_queued = count

    if run.evaluations:
        threading.Thread(target=watch, args=(run.evaluations,), daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _serve_as_finishing_job(ledger: PartialLedger, allocation: Allocation) -> None:
    """Run the flow's tasks until it retires this job. If the worker ends first, the flow is gone or out of reach."""
    from prefect_reprise.tasks.pipeline import finish

    with worker_beside(ledger.run, allocation) as worker:
        while (
            not ledger.get(Retired, allocation.number)
            and worker.poll() is None
            and any(map(is_alive, ledger.run.flow_pid_files()))
        ):
            time.sleep(0.5)
            ledger.refresh()
    ledger.refresh()
    if not ledger.get(Retired, allocation.number):
        finish(ledger.run)
        ledger.add(Retired(allocation=allocation.number))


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


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:3]))
    except RepriseError as error:
        sys.exit(str(error))
