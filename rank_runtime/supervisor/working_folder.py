"""An element's working folder: its own copy of the snapshot, with the inputs linked in."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from rank_runtime.config.paths import remap_paths
from rank_runtime.record.contents import is_from_snapshot
from rank_runtime.record.files import files_under
from rank_runtime.record.folder import RunFolder
from rank_runtime.secrets import is_secret_file


def prepare(run: RunFolder, element: int) -> Path:
    """Create the working folder if it is missing, and return the folder in which the element's ranks start."""
    work = run.work(element)
    if not work.exists():
        # A copy, not links: scripts overwrite files that came with the project, such as their last output.
        draft = work.with_name(f"draft-{uuid.uuid4().hex}")
        shutil.copytree(run.code, draft, symlinks=True)
        draft.rename(work)
    if run.git.is_dir():
        with suppress(FileExistsError):
            (work / ".git").symlink_to(os.path.relpath(run.git, work))
    for place, target in run.facts.input_links.items():
        link = Path(os.path.normpath(work / place))
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(remap_paths(target, run.facts.redirects))
    start = run.code_of(element) / run.facts.start_folder
    start.mkdir(parents=True, exist_ok=True)
    return start


def remove_snapshot_copy(run: RunFolder, element: int) -> None:
    """Delete the unchanged copies of the snapshot's files once the element has finished. Its outputs stay."""
    work = run.work(element)
    if (work / ".git").is_symlink():
        (work / ".git").unlink()
    for path in files_under(work):
        with suppress(OSError):
            # Links to secret files go too, or a copy of the run folder that follows links would hold the keys.
            if is_from_snapshot(run, element, path) or (path.is_symlink() and is_secret_file(path.name)):
                path.unlink()
    for folder, _, _ in os.walk(work, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)
