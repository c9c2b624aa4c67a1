"""The audit hook, which Python calls before each of its own writes, whoever holds the function."""

import errno
import os
import posix
import tempfile
from collections.abc import Callable
from typing import Any

from rank_runtime.fence.places import CACHE_VARIABLES, caches
from rank_runtime.fence.refusals import explain
from rank_runtime.fence.view import View, kind_of_open
from rank_runtime.fence.walk import Entry, os_error
from rank_runtime.hooks.files import calls
from rank_runtime.outputs.journal import OUTSIDE, Kind
from rank_runtime.record.folder import RunFolder
from rank_runtime.secrets import redact


class WriteRefused(PermissionError):
    """A write of a fenced run has bypassed the stand-ins, and would have changed what is not the run's."""


class Auditor:
    """Records the writes that go to the disk as they are. In a fenced run it refuses those."""

    def __init__(self, view: View, run: RunFolder) -> None:
        self._view, self._run = view, run
        self._own_copies = (f"{view.overlay.copies}/",) if view.overlay else ()
        self.handlers: dict[str, Callable[..., None]] = {
            "open": self._open,
            "os.mkdir": lambda path, _mode, dir_fd: self._write(Kind.UPDATED, path, dir_fd, is_new=True),
            "os.symlink": lambda _target, path, dir_fd: self._write(Kind.UPDATED, path, dir_fd, is_new=True),
            "os.link": lambda _old, path, _, dir_fd: self._write(Kind.UPDATED, path, dir_fd, is_new=True),
            "os.truncate": lambda path, _length: self._write(Kind.UPDATED, path, follows=True),
            **dict.fromkeys(["os.remove", "os.rmdir"], lambda path, fd: self._write(Kind.REMOVED, path, fd)),
            "os.rename": self._rename,
            **dict.fromkeys(["tempfile.mkstemp", "tempfile.mkdtemp"], self._temporary),
            **dict.fromkeys(["fcntl.flock", "fcntl.lockf"], self._lock),
        }
        if view.overlay:
            self.handlers |= dict.fromkeys(["subprocess.Popen", "os.system", "os.posix_spawn"], self._start)
            # The kernel's fence does not stop these.
            self.handlers |= dict.fromkeys(["os.chmod", "os.chown", "os.utime"], self._change)
        else:
            self.handlers["os.putenv"] = self._set_variable

    def _open(self, path: Any, _mode: object, flags: int) -> None:
        is_own_copy = isinstance(path, str) and path.startswith(self._own_copies) and ".." not in path
        if not is_own_copy and (kind := kind_of_open(flags)):
            self._write(kind, path, follows=True, is_new=bool(flags & os.O_EXCL))

    def _write(
        self, kind: Kind, path: Any, dir_fd: int | None = None, *, follows: bool = False, is_new: bool = False
    ) -> None:
        if not (entry := calls.on_disk(path, dir_fd, follows=follows)) or (is_new and entry.found):
            return
        if kind is not Kind.REMOVED and entry.found and not entry.is_file:  # A folder, a pipe or a device.
            return
        self._refuse_if_fenced(entry)
        if (name := self._view.places.name_of(entry.place)) and not self._view.journal.has(kind, name):
            is_allowed = posix.access(entry.place if entry.is_file else os.path.dirname(entry.place), os.W_OK)
            if is_allowed or kind is Kind.REMOVED:
                self._view.record(kind, entry)

    def _rename(self, old: Any, new: Any, old_dir_fd: int, new_dir_fd: int) -> None:
        if (source := calls.on_disk(old, old_dir_fd)) and (target := calls.on_disk(new, new_dir_fd)):
            self._refuse_if_fenced(source)
            self._refuse_if_fenced(target)
            self._view.record_rename(source, target)

    def _change(self, path: Any, *rest: Any) -> None:
        path = calls.path_of_descriptor(path) if isinstance(path, int) else path
        if (entry := calls.on_disk(path, rest[-1])) and entry.found:
            self._refuse_if_fenced(entry)

    def _refuse_if_fenced(self, entry: Entry) -> None:
        if self._view.overlay and self._view.overlay.covers(entry.place):
            if not self._view.places.name_of(entry.place):  # Bytecode, which Python does without.
                raise os_error(errno.EACCES, entry.place)
            self._view.journal.add(Kind.REFUSED, OUTSIDE + entry.place)
            raise WriteRefused(errno.EACCES, explain(entry.place))

    def _temporary(self, path: Any) -> None:
        text = os.fsdecode(path)
        entry = calls.on_disk(text) if os.path.dirname(text) in (tempfile.tempdir, "/tmp") else None
        if entry and (name := self._view.places.name_of(entry.place)):
            self._view.journal.add(Kind.TEMPORARY, name)

    def _start(self, program: Any, *_: Any) -> None:
        words = (
            word for word in os.fsdecode(program).split() if "=" not in word
        )  # As in `TOKEN=... command`.
        self._view.journal.add(Kind.STARTED, redact(os.path.basename(next(words, "sh"))))

    def _set_variable(self, name: bytes, value: bytes) -> None:
        """A script may choose its libraries' caches by itself. A run that is made from this one then shares them."""
        if (variable := os.fsdecode(name)) in CACHE_VARIABLES:
            places = self._view.places
            for place in set(caches(self._run, {**os.environ, variable: os.fsdecode(value)})) - {
                *places.shared
            }:
                places.share([place])
                self._view.journal.add(Kind.CACHE, place)

    def _lock(self, descriptor: int, *_: Any) -> None:
        """A lock file is opened like an output, but only locks others out if all elements have the same one."""
        if self._view.owners and (
            shared := self._view.shared_in_place_of(calls.path_of_descriptor(descriptor))
        ):
            other = posix.open(shared, os.O_RDWR | os.O_CREAT, 0o666)
            os.dup2(other, descriptor, inheritable=os.get_inheritable(descriptor))
            posix.close(other)
