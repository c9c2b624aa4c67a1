"""Resolving a path one name at a time, as the kernel does, and copying files without the hooked functions."""

import errno
import os
import posix
import stat
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

_MAX_LINKS = 40


class Entry(NamedTuple):
    """What the user's code finds at a place."""

    place: str
    path: str
    found: os.stat_result | None
    """None if there is nothing."""
    shows_place: bool = True
    """False once the run has removed it or a folder above it, and for what the run's original has made."""
    has_own: bool = False
    """True if the run has a copy. A folder's copy has only what the run wrote there."""
    is_direct: bool = True
    """True if the kernel would come to `path` by the name that the code gave."""
    hidden: str | None = None
    """The path of what an earlier attempt has left there, and this one does not see."""

    @property
    def is_folder(self) -> bool:
        return self.found is not None and stat.S_ISDIR(self.found.st_mode)

    @property
    def is_link(self) -> bool:
        return self.found is not None and stat.S_ISLNK(self.found.st_mode)

    @property
    def is_file(self) -> bool:
        return self.found is not None and stat.S_ISREG(self.found.st_mode)

    @property
    def version(self) -> list[int] | None:
        """The value for an event's `before`."""
        if self.found is None:
            return None
        return [] if self.is_folder else [self.found.st_size, self.found.st_mtime_ns, self.found.st_ino]


ROOT = Entry("", "", posix.stat("/"), has_own=True)
"""Its place is empty, so that a child's is always its parent's, a slash and its name."""


def os_error(number: int, path: object = None) -> OSError:
    return OSError(number, os.strerror(number), path)


def status_of(path: str) -> os.stat_result | None:
    try:
        return posix.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def look_up_on_disk(parent: Entry, name: str) -> Entry:
    place = f"{parent.place}/{name}"
    return Entry(place, place, status_of(place))


def walk(path: str, look_up: Callable[[Entry, str], Entry], *, follows: bool) -> tuple[Entry, Entry]:
    """Return the folder in which an absolute path ends, and its entry. `follows` is about a link at the end."""
    trail, pending, num_links, is_direct = [ROOT], path.rstrip("/").split("/")[::-1], 0, True
    while pending:
        name = pending.pop()
        if not trail[-1].is_folder:
            raise os_error(errno.ENOTDIR if trail[-1].found else errno.ENOENT, path)
        if name == "..":
            trail = trail[:-1] or trail
        elif name == "proc" and len(trail) == 1:  # Its links lead to pipes and sockets, which have no path.
            place = "/".join(["/proc", *reversed(pending)])
            return ROOT, Entry(place, place, ROOT.found, is_direct=is_direct)
        elif name not in ("", "."):
            entry = look_up(trail[-1], name)
            is_direct &= entry.path == entry.place
            if entry.is_link and (follows or pending):
                if (num_links := num_links + 1) > _MAX_LINKS:
                    raise os_error(errno.ELOOP, path)
                target = posix.readlink(entry.path)
                trail = trail[:1] if target.startswith("/") else trail
                pending += reversed(target.rstrip("/").split("/"))
            else:
                trail.append(entry)
    return trail[-2:][0], trail[-1] if is_direct else trail[-1]._replace(is_direct=False)


def make_folders(root: str, place: str) -> None:
    """Make the folder `root + place`. No level is open to more people than the folder that it stands for."""
    if status_of(root + place):
        return
    parent, _, _ = (place or root).rpartition("/")
    make_folders(*((root, parent) if place else (parent, "")))
    model = status_of(place) if place else None
    with suppress(FileExistsError):
        posix.mkdir(root + place, model.st_mode & 0o777 | 0o700 if model else 0o777)


def copy_once(source: str, target: str, drafts: str, size: int | None = None) -> None:
    """Copy a link, or a file's first `size` bytes, unless `target` exists. Several processes may try at once."""
    found = posix.lstat(source)
    if stat.S_ISLNK(found.st_mode):
        with suppress(FileExistsError):
            posix.symlink(posix.readlink(source), target)
        return
    make_folders(drafts, "")
    draft = f"{drafts}/{uuid.uuid4().hex}"
    copy = posix.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        if left := found.st_size if size is None else size:
            original = posix.open(source, os.O_RDONLY)
            try:
                while left and (sent := posix.sendfile(copy, original, None, left)):
                    left -= sent
            finally:
                posix.close(original)
        posix.fsync(copy)  # NFS would otherwise set the time again when it writes.
        posix.chmod(draft, found.st_mode & 0o777)
        posix.utime(draft, ns=(found.st_atime_ns, found.st_mtime_ns))
        with suppress(FileExistsError):
            posix.link(draft, target)
    finally:
        posix.close(copy)
        posix.unlink(draft)


def copy_over(source: str, target: str) -> None:
    """Replace `target` with a copy of `source`, at once."""
    folder = target.rpartition("/")[0]
    copy_once(source, draft := f"{folder}/{uuid.uuid4().hex}", folder)
    posix.rename(draft, target)
