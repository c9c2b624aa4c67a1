"""Launching into a stool dump folder that already has files. Nothing is ever deleted."""

from collections.abc import Callable
from pathlib import Path

from prefect_reprise.tasks.compat.stool import StoolRequest
from prefect_reprise.tasks.find import add_to_index, known_runs
from prefect_reprise.tasks.schedulers.slurm import scheduler_of
from prefect_reprise.tasks.status.summary import has_live_flow
from rank_runtime.errors import BadInput
from rank_runtime.outputs import dump
from rank_runtime.record.files import files_under
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger


def prepare_dump_folder(request: StoolRequest, confirm: Callable[[str], bool]) -> Path | None:
    """Refuse, reuse or move aside the dump folder, as the options say. Return where it was moved, if it was."""
    folder, options = request.folder, request.options
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file. Choose another name or dump_dir.")
    if not any(files_under(folder)):
        return None
    if not (options.override or options.force_override or options.dirs_exists_ok):
        raise BadInput(
            f"{folder} exists. Add dirs_exists_ok=true to go on in it, or override=true to move it aside."
        )
    refuse_if_in_use(folder)
    if not (options.override or options.force_override):
        return None
    if not options.force_override and not confirm(f"Move {folder} aside?"):
        raise BadInput(f"override=true was not confirmed, so {folder} stays and nothing was started.")
    refuse_if_in_use(folder)  # A job may have started while the question was open.
    real, runs = folder.resolve(), _runs_below(folder)
    moved = dump.set_aside(folder)
    for run in runs:
        add_to_index(RunFolder(moved.resolve() / run.root.relative_to(real)))
    return moved


def _runs_below(folder: Path) -> list[RunFolder]:
    """Return all runs inside `folder`, including those that were launched into a subfolder, such as evaluations."""
    return [run for run in known_runs(folder / dump.RUNS) if run.root.is_relative_to(folder.resolve())]


def refuse_if_in_use(folder: Path, *, except_by: RunFolder | None = None) -> None:
    """Raise BadInput if a run inside `folder` is still live.

    `resume` passes its run as `except_by`. Then only the other runs of the same dump folder count.
    """
    for run in _runs_below(folder):
        if except_by and (run.root == except_by.root or run.root.parent != except_by.root.parent):
            continue
        ledger = Ledger(run)
        jobs = scheduler_of(run).describe(ledger.unended_allocations()).values()
        if any(not job.is_final for job in jobs) or (has_live_flow(run) and not ledger.run_state().is_final):
            raise BadInput(
                f"{folder} has a live job. Stop it with `reprise cancel {run.facts.run_id}`, or wait."
            )
