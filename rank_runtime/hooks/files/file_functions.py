"""Stand-ins for `open` and the file functions of `os`, which lead each call through the rank's view.

Only fenced runs, sweeps and resumed scripts have them all. A run that merely records gets by with the audit hook.
"""

import gc
import io
import os
import posix
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from types import FunctionType
from typing import Any, Self

from rank_runtime.fence.view import View
from rank_runtime.fence.walk import Entry
from rank_runtime.hooks.files import calls
from rank_runtime.outputs.journal import Kind

Call = Callable[..., Any]
_FLAGS_OF_MODE = {"w": os.O_TRUNC, "a": os.O_APPEND | os.O_CREAT, "x": os.O_EXCL | os.O_CREAT, "+": os.O_RDWR}


class _StandIn:
    """It is an object and no function, since a built-in function does not become a method in a class."""

    __slots__ = ("_call", "_through_view")

    def __init__(self, call: Call, through_view: Call) -> None:
        self._call, self._through_view = call, through_view

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if not (view := calls.view) or not (
            view.overlay or view.owners or view.hiding or self._is_unaudited(options)
        ):
            return self._call(*arguments, **options)
        try:
            return self._through_view(self._call, *arguments, **options)
        except OSError as error:
            if error.errno and arguments and isinstance(arguments[0], str | bytes | os.PathLike):
                error.filename = os.fspath(arguments[0])
            raise

    def _is_unaudited(self, options: dict[str, Any]) -> bool:
        return self._call is posix.open and options.get("dir_fd") is not None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    # `shutil` looks for the functions in sets such as `os.supports_dir_fd`.
    def __eq__(self, other: object) -> bool:
        return other is self or other is self._call

    def __hash__(self) -> int:
        return hash(self._call)

    def __reduce__(self) -> tuple[Call, tuple[str]]:
        return _by_name, (self._call.__name__ if self._call is not _open_file else "",)


_open_file = io.open


def _by_name(name: str) -> Any:
    return getattr(os, name) if name else io.open


def _view() -> View:
    assert calls.view is not None
    return calls.view


def _follows(call: Call, options: dict[str, Any]) -> bool:
    return call.__name__ not in ("lstat", "readlink", "lchown") and options.get("follow_symlinks", True)


def _read(call: Call, path: Any = None, *rest: Any, **options: Any) -> Any:
    return call(calls.to_read(path, options.get("dir_fd"), follows=_follows(call, options)), *rest, **options)


def _access(call: Call, *arguments: Any, **options: Any) -> Any:
    with suppress(OSError):
        return _read(call, *arguments, **options)
    return False


def _change(call: Call, path: Any, *rest: Any, **options: Any) -> Any:
    return call(
        calls.to_change(path, options.get("dir_fd"), follows=_follows(call, options)), *rest, **options
    )


def _truncate(call: Call, path: Any, length: int) -> Any:
    return call(calls.to_write(path, Kind.UPDATED if length else Kind.REPLACED), length)


def _os_open(call: Call, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
    return call(calls.to_open(path, flags, dir_fd), flags, mode, dir_fd=dir_fd)


def _open(call: Call, file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
    flags = sum(_FLAGS_OF_MODE.get(letter, 0) for letter in set(mode))
    opened = call(path := calls.to_open(file, flags), mode, *rest, **options)
    if path is not file:
        buffer: Any = getattr(opened, "buffer", opened)
        getattr(buffer, "raw", buffer).name = os.fspath(file)
    return opened


def _make(call: Call, path: Any, *rest: Any, dir_fd: int | None = None, **options: Any) -> Any:
    if not (found := calls.resolve(path, dir_fd, follows=False)):
        return call(path, *rest, dir_fd=dir_fd, **options)
    if call is posix.mkdir:
        return _view().make_folder(found[1], lambda own: call(own, *rest, **options))
    return _view().make(*found, lambda own: call(own, *rest, **options))


def _symlink(call: Call, src: Any, dst: Any, target_is_directory: bool = False, **options: Any) -> Any:
    return _make(lambda own, **more: call(src, own, **more), dst, **options)


def _link(
    call: Call, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **options: Any
) -> Any:
    # A second name of the original's file would let the run write to it.
    own = calls.to_change(src, src_dir_fd, follows=False)
    return _make(lambda path, **_: call(own, path, src_dir_fd=src_dir_fd, **options), dst, dir_fd=dst_dir_fd)


def _remove(call: Call, path: Any, *, dir_fd: int | None = None) -> Any:
    if not (found := calls.resolve(path, dir_fd, follows=False)):
        return call(path, dir_fd=dir_fd)
    return _view().remove(found[1], as_folder=call is posix.rmdir)


def _rename(call: Call, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> Any:
    source, target = (
        calls.resolve(src, src_dir_fd, follows=False),
        calls.resolve(dst, dst_dir_fd, follows=False),
    )
    if not source or not target:
        return call(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
    return _view().rename(source[1], *target)


def _listing(path: Any) -> tuple[Entry | None, dict[str, Entry] | None]:
    named = calls.path_of_descriptor(path) if isinstance(path, int) else "." if path is None else path
    found = calls.resolve(named) if _view().redirects_reads else None
    return (found[1], _view().listing(found[1])) if found else (None, None)


def _listdir(call: Call, path: Any = None) -> Any:
    if (listing := _listing(path)[1]) is None:
        return call(calls.to_read(path))
    return list(map(os.fsencode, listing) if isinstance(path, bytes) else listing)


def _scandir(call: Call, path: Any = None) -> Any:
    folder, listing = _listing(path)
    if listing is None and (not folder or folder.is_direct or isinstance(path, int)):
        return call(path)
    names = _listdir(posix.listdir, path)
    start = "" if isinstance(path, int) else "." if path is None else os.fspath(path)
    assert folder is not None
    return _Scan(_DirEntry(name, os.path.join(start, name), folder.place) for name in names)


class _Scan:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator["_DirEntry"]) -> None:
        self._entries = entries

    def __iter__(self) -> Self:
        return self

    __enter__ = __iter__

    def __next__(self) -> "_DirEntry":
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


class _DirEntry:
    """Stands for `os.DirEntry`, which cannot be made from Python."""

    def __init__(self, name: Any, path: Any, folder: str) -> None:
        self.name, self.path, self._place = name, path, f"{folder}/{os.fsdecode(name)}"

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._place, follow_symlinks=follow_symlinks)

    def _is(self, test: Callable[[int], bool], follow_symlinks: bool) -> bool:
        with suppress(OSError):
            return test(self.stat(follow_symlinks=follow_symlinks).st_mode)
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


_OF_OS: dict[Call, tuple[str, ...]] = {
    _read: ("stat", "lstat", "readlink", "chdir", "statvfs", "listxattr", "getxattr"),
    _access: ("access",),
    _change: ("chmod", "chown", "lchown", "utime", "setxattr", "removexattr"),
    _truncate: ("truncate",),
    _os_open: ("open",),
    _make: ("mkdir", "mkfifo"),
    _symlink: ("symlink",),
    _link: ("link",),
    _remove: ("remove", "unlink", "rmdir"),
    _rename: ("rename", "replace"),
    _listdir: ("listdir",),
    _scandir: ("scandir",),
}


def install_for_recording() -> None:
    """The audit hook is not told at which folder a path of `os.open` starts."""
    os.open = _StandIn(posix.open, _os_open)


@cache
def install() -> None:
    """Replace the functions wherever they are held: `tarfile` has its own name for `open`, as has numpy."""
    pairs = [(_open_file, _open), *((getattr(posix, name), call) for call in _OF_OS for name in _OF_OS[call])]
    stand_ins = {id(call): _StandIn(call, through_view) for call, through_view in pairs}
    untouched = {id(vars(sys.modules[name])) for name in ("posix", "_io", __name__)}
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()  # The collector does not look at what a warm rank has inherited.
    holders = gc.get_referrers(*(call for call, _ in pairs))
    for holder in holders:
        if type(holder) is dict and id(holder) not in untouched:
            holder.update(
                {key: stand_ins[id(value)] for key, value in holder.items() if id(value) in stand_ins}
            )
        elif type(holder) is staticmethod:
            holder.__init__(stand_ins.get(id(holder.__func__), holder.__func__))  # type: ignore[misc]
    for holder in gc.get_referrers(*(each for each in holders if type(each) is tuple)):
        if type(holder) is FunctionType and holder.__defaults__:
            holder.__defaults__ = tuple(stand_ins.get(id(value), value) for value in holder.__defaults__)
    if was_frozen:
        gc.freeze()
