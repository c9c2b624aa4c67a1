"""Making way for a launch in a dump folder that exists. Nothing is ever deleted."""

from collections.abc import Callable
from pathlib import Path

from rank_runtime.errors import BadInput
from rank_runtime.record import dump
from rank_runtime.record.files import files_under
from rank_runtime.record.ledger import Ledger
from tasks.config.stool import StoolRequest
from tasks.launchers.jobs import job_statuses
from tasks.report.status import has_live_flow
from tasks.runs import runs_in


def make_way(request: StoolRequest, confirm: Callable[[str], bool]) -> Path | None:
    """Returns where the old folder was moved."""
    folder, keys = request.folder, request.keys
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file. Choose another name or dump_dir.")
    if not any(files_under(folder)):
        return None
    if not (keys.override or keys.dirs_exists_ok):
        raise BadInput(
            f"{folder} exists. Add dirs_exists_ok=true to go on in it, or override=true to move it aside."
        )
    _refuse_if_in_use(folder)
    if not keys.override:
        return None
    if not confirm(f"Move {folder} aside?"):
        raise BadInput(f"override=true was not confirmed, so {folder} stays and nothing was started.")
    _refuse_if_in_use(folder)
    return dump.set_aside(folder)


def _refuse_if_in_use(folder: Path) -> None:
    for run in runs_in(folder / dump.RUNS):
        ledger = Ledger(run)
        jobs = job_statuses(run, ledger.unended_allocations()).values()
        if any(not job.is_final for job in jobs) or (has_live_flow(run) and not ledger.run_state().is_final):
            raise BadInput(
                f"{folder} has a live job. Stop it with `reprise cancel {run.facts.run_id}`, or wait."
            )
