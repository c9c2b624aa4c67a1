"""The finishing job: one CPU on a node, for the steps that would read too much for a login node."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prefect_reprise.tasks.models.report import report_of
from prefect_reprise.tasks.pipeline import Step
from prefect_reprise.tasks.records import is_needed_to_compare
from prefect_reprise.tasks.schedulers import bad_nodes
from prefect_reprise.tasks.schedulers.dask_worker import worker_name
from prefect_reprise.tasks.schedulers.reaper import reap
from prefect_reprise.tasks.schedulers.scheduler import Scheduler
from prefect_reprise.tasks.verify.reruns import is_compared
from rank_runtime.backoff import Backoff
from rank_runtime.config.elements import Stage
from rank_runtime.errors import RepriseError
from rank_runtime.fence.walk import status_of
from rank_runtime.outputs import contents
from rank_runtime.record.binding import current_job_config
from rank_runtime.record.entries import Allocation, Ended, Retired, Submitted
from rank_runtime.record.files import files_under
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.notes import add_note
from rank_runtime.s3.receipts import synced_digest
from rank_runtime.slurm.commands import SlurmError
from rank_runtime.slurm.reasons import fix_for_pending

_MAX_BYTES_TO_COMPARE = 256 << 20
_MAX_BYTES_TO_STREAM = 4 << 30
_MEM_MB = 2048
_QUEUE_TIMEOUT_S = 3600
_EXIT_TIMEOUT_S = 30
_CACHE_TIMEOUT_S = 65  # By default, NFS trusts what it knows of a folder for up to a minute.


def _sizes_to_read(step: Step, run: RunFolder) -> list[int]:
    """The size of each of the run's files that the step has yet to read."""
    paths: Iterable[Path] = ()
    if step is Step.COMPARE and not is_compared(run):
        paths = (
            path
            for path in contents.all_files(run)
            if is_needed_to_compare(contents.name_in_record(run, path))
        )
    elif step is Step.CHECK and not ((report := report_of(run)) and not report.problem):
        paths = (path for name in ("metrics", "fingerprints") for path in files_under(run.root / name))
    elif step is Step.PUBLISH and run.facts.record:
        paths = (path for path in contents.all_files(run) if not synced_digest(run, path))
    return [found.st_size for path in paths if (found := status_of(str(path)))]


def has_much_to_read(step: Step, run: RunFolder) -> bool:
    """A comparison takes more time for each byte, so it has the lower limit."""
    return sum(_sizes_to_read(step, run)) > (
        _MAX_BYTES_TO_COMPARE if step is Step.COMPARE else _MAX_BYTES_TO_STREAM
    )


def wait_until_seen(step: Step, run: RunFolder) -> None:
    """Wait for this host to see the work of a node. NFS remembers for a while that a file was missing."""
    deadline = time.monotonic() + _CACHE_TIMEOUT_S
    while has_much_to_read(step, run) and time.monotonic() < deadline:
        time.sleep(1)


@contextmanager
def finishing_job(scheduler: Scheduler, has_worker: Callable[[str], bool]) -> Iterator[str | None]:
    """Queue the job, and yield the name of its Dask worker. The job ends with the block.

    It yields None if Slurm does not run the job, or if that has found no way to the flow and done the steps itself.
    """
    ledger = Ledger(scheduler.run)
    allocation = Allocation(
        number=ledger.next_allocation,
        generation=ledger.generation,
        stage=Stage.FINISH,
        mem_mb=_MEM_MB,
    )
    if not ledger.add(allocation):  # Another flow serves the run too.
        yield None
        return
    try:
        yield _start(scheduler, ledger, allocation, has_worker)
    finally:
        _stop(scheduler, ledger, allocation.number)


def _start(
    scheduler: Scheduler, ledger: Ledger, allocation: Allocation, has_worker: Callable[[str], bool]
) -> str | None:
    run, number = ledger.run, allocation.number
    try:
        job_id = scheduler.submit(allocation, current_job_config(ledger), bad_nodes.to_avoid(ledger))
    except RepriseError as error:
        ledger.add(Ended(allocation=number, generation=ledger.generation, state="REJECTED"))
        add_note(
            run, "no-finishing-job", f"Slurm has refused a job for the last steps, so they run here: {error}"
        )
        return None
    ledger.add(Submitted(allocation=number, job_id=job_id))
    add_note(
        run, f"finishing-{number}", f"There is much to read, which is left to job {job_id}.", is_warning=False
    )
    polls, restart = Backoff(1, 60, share=0.25), 0
    while not has_worker(name := worker_name(number, restart)):
        time.sleep(0.2)
        if not polls.is_due():
            continue
        with suppress(SlurmError):
            if not (job := reap(ledger).get(number)) or ledger.is_cancelled:
                return None
            restart, is_overdue = job.restart_count, time.time() - allocation.time > _QUEUE_TIMEOUT_S
            if job.state == "PENDING" and (is_overdue or fix_for_pending(job.reason, None)):
                text = f"Slurm job {job_id} does not start ({job.reason}), so the last steps run here."
                add_note(run, "no-finishing-job", text)
                return None
    return name


def _stop(scheduler: Scheduler, ledger: Ledger, number: int) -> None:
    """A job that runs leaves by itself, once its worker has told Prefect all."""
    ledger.add(Retired(allocation=number))
    deadline, backoff = time.monotonic() + _EXIT_TIMEOUT_S, Backoff(0.5, 5)
    with suppress(SlurmError):
        while (job := reap(ledger).get(number)) and job.state == "RUNNING" and time.monotonic() < deadline:
            backoff.sleep()
        scheduler.cancel({number: job} if job else {})
