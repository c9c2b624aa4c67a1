"""Restarting a plain script: finding the files that it has saved, and deciding whether it resumes from them."""

import glob
from contextlib import suppress
from pathlib import Path

from rank_runtime.config.elements import element_label
from rank_runtime.config.script import Script
from rank_runtime.outputs import contents, dump
from rank_runtime.record.entries import Claim, Seen
from rank_runtime.record.files import WEIGHT_SUFFIXES, files_under, only_grows
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.notes import add_note, was_seen


def _saves_by_itself(run: RunFolder, script: Script) -> bool:
    return bool(script.signal or was_seen(run, Seen.OWN_CHECKPOINT))


def written_files(run: RunFolder, element: int) -> list[Path]:
    """Return the files that the script has written and could resume from, which are all but its logs."""
    return [path for path in (*contents.outputs(run, element), *dump.files(run)) if not only_grows(path)]


def _saved_files(run: RunFolder, element: int, script: Script) -> list[Path]:
    """Return the files that match `script.resume_if` and were written during this run."""
    start = run.code_of(element) / run.facts.start_folder
    matches = glob.glob(script.resume_if, root_dir=start, recursive=True) if script.resume_if else []
    files = [
        file
        for name in matches
        for file in ([start / name] if (start / name).is_file() else files_under(start / name))
    ]

    def is_from_this_run(path: Path) -> bool:
        if path.resolve().is_relative_to(run.work(element)):
            return not contents.is_from_snapshot(run, element, path.resolve())
        return path.exists() and path.stat().st_mtime > run.facts.created

    return list(filter(is_from_this_run, files))


def prepare_restart(run: RunFolder, claim: Claim, script: Script) -> bool:
    """Return True if the script has saved files to resume from, so that it gets `resume_args`.

    If it has no way to resume, its working folder is moved aside, so that starting over overwrites nothing.
    """
    element, work = claim.element, run.work(claim.element)
    if claim.attempt == 0 or not work.exists():
        return False
    if _saved_files(run, element, script):
        return True
    if was_seen(run, Seen.SECOND_TRAINING, element, claim.attempt - 1):
        checkpoints = run.checkpoints(element)
        for step in checkpoints.steps():
            checkpoints.at(step).rename(work / checkpoints.at(step).name)
    if not (
        _saves_by_itself(run, script)
        or run.checkpoints(element).steps()
        or run.facts.is_live
        or run.facts.fork
    ):
        kept = work.rename(work.with_name(f"before-attempt-{claim.attempt:03}"))
        why = (
            f"there is no {script.resume_if}"
            if script.resume_if
            else "it has no resume_if, signal or checkpoint to go on from"
        )
        text = f"{element_label(element)} starts over, since {why}. What it had written is kept in {kept}."
        add_note(run, f"starts-over-{element}-{claim.attempt}", text)
    return False


def resume_point(run: RunFolder, claim: Claim, script: Script) -> str:
    """Return a string that changes whenever the script saves something, and is empty until it has."""
    saved = _saved_files(run, claim.element, script)
    if _saves_by_itself(run, script) and not saved:
        written = written_files(run, claim.element)
        # Any file could be its state. But unless it reads one back, only those that are named like weights count.
        has_resumed = run.attempt(*claim.key).has_resumed.exists()
        saved = [path for path in written if has_resumed or not WEIGHT_SUFFIXES.isdisjoint(path.suffixes)]
        if written and not saved and claim.attempt and script.signal:
            text = (
                f"{element_label(claim.element)} names script.signal, but it has written no checkpoint, and has read "
                "none of its earlier files. If it does save, name those files in script.resume_if."
            )
            add_note(run, f"never-saves-{claim.element}", text)
    with suppress(FileNotFoundError, ValueError):
        return f"script-{max(path.stat().st_mtime_ns for path in saved)}"
    return ""
