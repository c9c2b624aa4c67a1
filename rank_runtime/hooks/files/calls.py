"""What the hooks share: the rank's view of the disk, and the way from a call's argument to it."""

import errno
import os
import posix
from contextlib import suppress
from typing import Any

from rank_runtime.fence.view import View, kind_of_open
from rank_runtime.fence.walk import Entry, look_up_on_disk, os_error, walk
from rank_runtime.outputs.journal import Kind
from rank_runtime.rewind.trail import Act, Trail

view: View | None = None
"""None until the process is a rank. The hooks are installed earlier, and do nothing until then."""
trail: Trail | None = None
"""None in any process but the rank itself."""
ACTS = {Kind.REPLACED: Act.REPLACED, Kind.APPENDED: Act.APPENDED, Kind.UPDATED: Act.UPDATED}


def absolute(path: Any, dir_fd: int | None = None) -> str | None:
    """Return a call's path with the folder at which it starts, or None if the argument is no path."""
    if not isinstance(path, str | bytes | os.PathLike) or not (text := os.fsdecode(path)) or "\0" in text:
        return None
    if text.startswith("/"):
        return text
    return f"{posix.getcwd() if dir_fd is None or dir_fd < 0 else path_of_descriptor(dir_fd)}/{text}"


def path_of_descriptor(descriptor: int) -> str:
    return posix.readlink(f"/proc/self/fd/{descriptor}")


def resolve(path: Any, dir_fd: int | None = None, *, follows: bool = True) -> tuple[Entry, Entry] | None:
    """Return the parent and the entry of a call's path, or None if there is no view or no path."""
    return view.resolve(text, follows=follows) if view and (text := absolute(path, dir_fd)) else None


def argument_for(given: Any, entry: Entry, path: str) -> Any:
    """Return what to pass in place of `given`, so that the call comes to `path`."""
    if entry.is_direct and path == entry.place:
        return given
    return os.fsencode(path) if isinstance(given, bytes) else path or "/"


def to_read(path: Any, dir_fd: int | None = None, *, follows: bool = True) -> Any:
    """Return the argument with which to read `path`."""
    if not view or not view.redirects_reads or not (found := resolve(path, dir_fd, follows=follows)):
        return path
    return argument_for(path, found[1], found[1].path)


def to_write(path: Any, kind: Kind, dir_fd: int | None = None, *, follows: bool = True) -> Any:
    """Record a write to `path`, and return the argument with which to carry it out."""
    if not view or not (found := resolve(path, dir_fd, follows=follows)):
        return path
    return argument_for(path, found[1], view.path_to_write(*found, kind))


def on_disk(path: Any, dir_fd: int | None = None, *, follows: bool = False) -> Entry | None:
    """Return what a call comes to, below any view. It is None for a path at which the call will fail by itself."""
    with suppress(OSError):
        if text := absolute(path, dir_fd):
            return walk(text, look_up_on_disk, follows=follows)[1]
    return None


def add_to_trail(act: Act, path: Any, dir_fd: int | None = None, *, follows: bool = False) -> None:
    """Note a write that is about to reach the disk."""
    if trail and not trail.is_paused and (entry := on_disk(path, dir_fd, follows=follows)):
        if act is Act.REPLACED:
            trail.before_loss(entry.place)
        if not entry.found or entry.is_folder == (act is Act.FOLDER):
            trail.add(act, entry.place)


def to_open(path: Any, flags: int, dir_fd: int | None = None) -> Any:
    """Return the argument with which to open `path`."""
    follows = not flags & (os.O_NOFOLLOW | os.O_EXCL)
    if not (kind := kind_of_open(flags)):
        return to_read(path, dir_fd, follows=follows)
    if flags & os.O_TMPFILE == os.O_TMPFILE:
        return to_change(path, dir_fd)
    if flags & os.O_EXCL and (found := resolve(path, dir_fd, follows=False)) and found[1].found:
        raise os_error(errno.EEXIST)
    return to_write(path, kind, dir_fd, follows=follows)


def to_change(path: Any, dir_fd: int | None = None, *, follows: bool = True) -> Any:
    """Return the argument with which to change the mode, the owner or the times of `path`."""
    if not view or not (found := resolve(path, dir_fd, follows=follows)):
        return path
    if not found[1].found:
        raise os_error(errno.ENOENT)
    return argument_for(path, found[1], view.path_to_change(found[1]))
