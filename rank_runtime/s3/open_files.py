"""Finding the files that the user's code may still be writing. Reprise writes its own atomically."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from rank_runtime.record.contents import name_in_record
from rank_runtime.record.files import only_grows
from rank_runtime.record.folder import RunFolder

MIN_UNCHANGED_S = 10
"""How long a file must be unchanged. A writer on another node shows only in the modification time."""


def being_written(run: RunFolder, paths: Iterable[Path], quiet_s: float) -> set[Path]:
    """Return the user's files in `paths` that are open for writing here, or changed in the last `quiet_s`."""
    user_files = {path for path in paths if is_user_file(run, path) and not only_grows(path)}
    open_files = _open_for_writing() if user_files else set()
    found = {path for path in user_files if os.path.realpath(path) in open_files}
    for path in user_files - found if quiet_s else ():
        with suppress(FileNotFoundError):
            if abs(time.time() - path.stat().st_mtime) < quiet_s:
                found.add(path)
    return found


def is_user_file(run: RunFolder, path: Path) -> bool:
    top, *below = name_in_record(run, path).split("/")
    return top in ("work", "results", "dump", "outside", "kept") or (top, *below[1:2]) == (
        "checkpoints",
        "runner",
    )


def _open_for_writing() -> set[str]:
    found: set[str] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.uids().real == os.getuid():
                found |= {file.path for file in process.open_files() if file.mode != "r"}
    return found
