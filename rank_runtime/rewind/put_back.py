"""Putting an element's files back as they were at a checkpoint, or before the run.

It never changes the copies that it reads, so if it is killed it can be done again.
"""

import os
import posix
import shutil
import stat
import uuid
from contextlib import suppress
from pathlib import Path

from rank_runtime.fence.walk import copy_over, make_folders, status_of
from rank_runtime.record.checkpoints import CheckpointFolder
from rank_runtime.rewind.plan import Plan, mark
from rank_runtime.rewind.trail import MAX_COPIED_BYTES, Version, copy_path, end_digest, read_versions

_CHUNK_BYTES = 1 << 30


def put_back(plan: Plan, checkpoints: CheckpointFolder, step: int | None) -> list[str]:
    """Return a phrase for each file that is not as it was. With no `step`, it goes back to before the run."""
    if (versions := {} if step is None else read_versions(checkpoints, step)) is None:
        return ["the files were not put back, since their list is missing"]
    later = [each for each in checkpoints.steps_with_sequels() if step is not None and each >= step]
    doubts, replaced = [], set(plan.replaced)
    for path in plan.shared:
        if (found := status_of(path)) and (path not in versions or versions[path].size != found.st_size):
            doubts.append(f"{path} may have rows twice, since it is not this run's alone and is not cut")
    for path in sorted(plan.sizes, reverse=True):  # A folder comes after what it holds.
        found, size = status_of(path), plan.sizes[path]
        try:
            if path in versions:
                copies = (copy_path(checkpoints, each, path) for each in later)
                whole = (
                    each
                    for each in copies
                    if (kept := status_of(each)) and kept.st_size >= versions[path].size
                )
                _restore(path, versions[path], next(whole, None), checkpoints)
                if versions[path].end and not status_of(path):
                    doubts.append(f"{path} was there at the checkpoint, and is gone")
            elif found and size is None and plan.discards and _is_untouched(plan, path, found):
                _discard(path, found, checkpoints)
            elif found and stat.S_ISREG(found.st_mode) and path not in replaced:
                _cut(path, size or 0, checkpoints)
        except OSError as error:
            doubts.append(f"{path} could not be put back: {error.strerror}")
    for each in later[1:] if not (doubts or plan.is_partial) else ():
        shutil.rmtree(checkpoints.sequel(each), ignore_errors=True)
    return doubts


def _is_untouched(plan: Plan, path: str, found: os.stat_result) -> bool:
    return stat.S_ISDIR(found.st_mode) or plan.left.get(path) == mark(found)


def _restore(path: str, version: Version, copy: str | None, checkpoints: CheckpointFolder) -> None:
    found = status_of(path)
    if not copy:
        has_grown = found and stat.S_ISREG(found.st_mode) and found.st_size > version.size
        if has_grown and end_digest(path, version.size) == version.end:
            _cut(path, version.size, checkpoints)
        return
    make_folders(os.path.dirname(path), "")
    kept = posix.lstat(copy)
    if not found and kept.st_nlink > 1 and kept.st_size == version.size:
        posix.link(copy, path)
    elif stat.S_ISLNK(kept.st_mode) or not found or not stat.S_ISREG(found.st_mode):
        copy_over(copy, path)
    elif kept.st_size > MAX_COPIED_BYTES and kept.st_size == found.st_size:
        return  # The program's start has made it again.
    else:
        _write_into(path, copy, 0)  # The program may have it open.
    if stat.S_ISREG(kept.st_mode) and kept.st_size > version.size:
        posix.truncate(path, version.size)


def _write_into(target: str, source: str, start: int, mode: int = 0o600) -> None:
    reader, writer = (
        posix.open(source, os.O_RDONLY),
        posix.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode),
    )
    try:
        while sent := posix.sendfile(writer, reader, start, _CHUNK_BYTES):
            start += sent
    finally:
        posix.close(reader)
        posix.close(writer)


def _set_aside(path: str, folder: Path) -> str:
    make_folders(str(folder), "")
    return f"{folder}/{uuid.uuid4().hex[:8]}-{os.path.basename(path)[-100:]}"


def _cut(path: str, size: int, checkpoints: CheckpointFolder) -> None:
    if posix.lstat(path).st_size > size:
        # Outside the run folder, a program that we do not know of may have added rows too. So those are kept for good.
        is_inside = path.startswith(f"{os.path.realpath(checkpoints.root.parents[1])}/")
        _write_into(_set_aside(path, checkpoints.undone if is_inside else checkpoints.cut), path, size)
        posix.truncate(path, size)


def _discard(path: str, found: os.stat_result, checkpoints: CheckpointFolder) -> None:
    if stat.S_ISDIR(found.st_mode):
        with suppress(OSError):  # It holds something else.
            posix.rmdir(path)
    else:
        shutil.move(path, _set_aside(path, checkpoints.undone))
