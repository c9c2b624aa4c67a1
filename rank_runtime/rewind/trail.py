"""What a rank has done to files, and what it keeps so that they can be put back as they were at a checkpoint."""

import json
import os
import posix
import socket
import stat
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from rank_runtime.fence.places import Places
from rank_runtime.fence.walk import copy_once, make_folders, status_of
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.checkpoints import CheckpointFolder
from rank_runtime.record.files import digest_of, names_in, read_json, write_scratch

MAX_COPIED_BYTES = 64 << 20
"""A larger file is not copied before it is written over. The steps that are done again write it again."""
_END_BYTES = 64
_PASSED_OVER = ("/rank_runtime/", "/pathlib", "<frozen os>", "/os.py", "/wrapt/")
_COMPRESSORS = ("/gzip.py", "/bz2.py", "/lzma.py", "/tarfile.py", "/zipfile")
_NOT_OUTPUTS = ("/tempfile.py", "/wandb/", "/multiprocessing/")
"""What this code makes belongs to one attempt."""


class Act(StrEnum):
    """What was done at a path."""

    REPLACED = "replaced"
    APPENDED = "appended"
    UPDATED = "updated"
    """It is changed in place, as a database is. Such a file is never hidden or put back."""
    IN_THREAD = "in a thread"
    """A thread has written it anew. Unless it then grows, as a log does, it may be half written at a checkpoint."""
    FOLDER = "folder"
    LINK = "link"
    """A link of ours, from a name that the time has given to the name that the first attempt had."""
    LOOP = "loop"
    """The attempt has begun a loop of ours. There is no path."""


class Step(NamedTuple):
    """One line of a trail."""

    time: float
    act: Act
    path: str
    size: int | None
    """Of what was there before, or None if nothing was."""
    site: str
    """Stands for the rank and its call stack, if this was done before the loop."""


class Version(NamedTuple):
    """A file at a checkpoint."""

    size: int
    modified: int
    end: str
    """A digest of its last bytes, which tells a file that has grown from one that was written anew."""


def read_trail(checkpoints: CheckpointFolder) -> list[Step]:
    steps = []
    for name in (name for name in names_in(checkpoints.trail) if name.endswith(".jsonl")):
        for line in (checkpoints.trail / name).read_bytes().splitlines():
            with suppress(ValueError):
                at, act, *rest = json.loads(line)
                steps.append(Step(at, Act(act), *rest))
    return sorted(steps, key=lambda step: step.time)


def read_versions(checkpoints: CheckpointFolder, step: int) -> dict[str, Version] | None:
    """Return the files of all ranks at a checkpoint, or None if that was not noted."""
    lists = [read_json(path) for path in checkpoints.sequel(step).glob("files-*.json")]
    pairs = sorted((Version(*version), path) for each in lists for path, version in each.items())
    return {path: version for version, path in pairs} if lists else None


def copy_path(checkpoints: CheckpointFolder, step: int, path: str) -> str:
    """Return where a file is kept that was written over or removed after a checkpoint."""
    return f"{checkpoints.sequel(step)}/{digest_of(os.fsencode(path))}-{os.path.basename(path)[-100:]}"


def end_digest(path: str, size: int) -> str:
    descriptor = posix.open(path, os.O_RDONLY)
    try:
        return digest_of(posix.pread(descriptor, min(size, _END_BYTES), max(0, size - _END_BYTES)))
    finally:
        posix.close(descriptor)


def descriptors_for_writing() -> Iterator[tuple[int, str]]:
    """Yield those of this process, with their paths."""
    for name in posix.listdir("/proc/self/fd"):
        with suppress(OSError):
            if posix.lstat(link := f"/proc/self/fd/{name}").st_mode & stat.S_IWUSR:
                yield int(name), posix.readlink(link)


class Trail:
    """It stays in memory until `keep` is called, since a script that has no loop of ours never needs it."""

    def __init__(self, attempt: Attempt, rank: int, places: Places) -> None:
        run, element = attempt.run, attempt.element
        self.checkpoints, self.rank, self._places = run.checkpoints(element), rank, places
        own = (run.work(element), run.kept(element), run.own_copies)
        self._own = tuple(f"{places.root}/{path.relative_to(run.root)}/" for path in own)
        self.paths: set[str] = set()
        self.made: set[str] = set()
        """The paths at which the run has put something where nothing was, temporary files too."""
        self.streams: set[str] = set()
        """The compressed files and archives that the program's start has opened. They cannot go on from a cut."""
        self.versions: dict[str, Version] = {}
        self.step: int | None = None
        """That of the newest checkpoint, at which the files had their `versions`."""
        self.is_starting, self.has_sites, self.is_paused = True, True, False
        self._pid, self._descriptor = os.getpid(), -1
        self._noted: set[tuple[Act, str]] = set()
        self._unwritten: list[Step] = []
        self._others: tuple[str, ...] = ()

    def covers(self, path: str) -> bool:
        if (
            self.is_paused
            or os.getpid() != self._pid
            or "/__pycache__" in path
            or path.startswith(self._others)
        ):
            return False
        return path.startswith(self._own) or self._places.name_of(path) is not None

    def site(self) -> str | None:
        """Return what stands for the code that is calling, or None if that makes no outputs."""
        lines, frame = [], sys._getframe()
        while frame := frame.f_back:  # type: ignore[assignment]
            file = frame.f_code.co_filename
            if any(part in file for part in _NOT_OUTPUTS):
                return None
            if self.has_sites and not any(part in file for part in _PASSED_OVER):
                lines.append(f"{os.path.basename(file)}:{frame.f_lineno}")
        return digest_of(repr([self.rank, *lines]).encode()) if self.has_sites else ""

    def add(self, act: Act, path: str) -> None:
        """Call it before the act."""
        if (act, path) in self._noted or not (act in (Act.LINK, Act.LOOP) or self.covers(path)):
            return
        if not (found := status_of(path) if path else None):
            self.made.add(path)
        if (site := self.site()) is None:
            self._others += (f"{path}/",) if act is Act.FOLDER and not found else ()
            return
        is_in_background = threading.current_thread() is not threading.main_thread()
        is_stream = self.is_starting and act in (Act.REPLACED, Act.APPENDED) and _is_called_by(_COMPRESSORS)
        self.streams |= {path} if is_stream else set()
        act = Act.UPDATED if is_stream else Act.IN_THREAD if act is Act.REPLACED and is_in_background else act
        self._noted.add((act, path))
        self.paths |= set() if act in (Act.LINK, Act.LOOP) else {path}
        self._unwritten.append(Step(time.time(), act, path, found and found.st_size, site))
        if self._descriptor >= 0:
            self.keep()

    def begin_loop(self) -> None:
        """What the start has written is noted once more if the training writes it too."""
        self.is_starting = self.has_sites = False
        self._noted.clear()
        self.add(Act.LOOP, "")
        self.keep()

    def keep(self) -> None:
        """Write the trail from now on. A full disk must not fail a write that goes to another."""
        with suppress(OSError):
            if self._descriptor < 0:
                make_folders(str(self.checkpoints.trail), "")
                path = self.checkpoints.trail / f"{socket.gethostname()}.jsonl"
                self._descriptor = posix.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            posix.write(
                self._descriptor, "".join(f"\n{json.dumps(step)}" for step in self._unwritten).encode()
            )
            self._unwritten.clear()

    def before_loss(self, path: str, *, is_unlinked: bool = False) -> None:
        """Keep a file that is about to be written over or to lose its name, if the newest checkpoint has known it."""
        found = status_of(path) if path in self.versions and self.covers(path) else None
        if not found or stat.S_ISDIR(found.st_mode) or self.step is None:
            return
        with suppress(OSError):
            if found.st_size > MAX_COPIED_BYTES and is_unlinked:
                posix.link(path, copy_path(self.checkpoints, self.step, path))
            elif found.st_size <= MAX_COPIED_BYTES or self.is_starting:
                self.copy(path)

    def copy(self, path: str) -> None:
        assert self.step is not None
        if not status_of(target := copy_path(self.checkpoints, self.step, path)):
            make_folders(folder := os.path.dirname(target), "")
            copy_once(path, target, folder)

    def note_checkpoint(self, step: int) -> None:
        """Call it with all writers flushed, and before any rank goes on."""
        versions = {}
        for path in self.paths:
            with suppress(OSError):
                found, known = posix.lstat(path), self.versions.get(path)
                if not known or known[:2] != (found.st_size, found.st_mtime_ns):
                    end = end_digest(path, found.st_size) if stat.S_ISREG(found.st_mode) else ""
                    known = Version(found.st_size, found.st_mtime_ns, end)
                versions[path] = known
        self.step, self.versions = step, versions
        with suppress(OSError):
            write_scratch(
                Path(self.checkpoints.sequel(step), f"files-{self.rank:06}.json"), json.dumps(versions)
            )


def _is_called_by(files: tuple[str, ...]) -> bool:
    return any(part in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None) for part in files)


def exclude(checkpoints: CheckpointFolder, paths: list[str]) -> None:
    """Have these files left alone from now on."""
    if paths:
        with (checkpoints.trail / "excluded.jsonl").open("a") as file:
            file.writelines(f"\n{json.dumps(Step(time.time(), Act.UPDATED, path, 0, ''))}" for path in paths)
