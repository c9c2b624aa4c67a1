"""Starting a rank's trail, and adding to it each write that Python's audit hook sees."""

import os
import posix
import stat
import sys
from collections.abc import Callable
from typing import Any

from rank_runtime.config.elements import REDUCER
from rank_runtime.fence.view import kind_of_open
from rank_runtime.fence.walk import status_of
from rank_runtime.hooks.files import calls, file_functions
from rank_runtime.record.attempt import Attempt
from rank_runtime.rewind.hidden import Hidden
from rank_runtime.rewind.plan import read_plan
from rank_runtime.rewind.trail import Act, Trail, read_versions


def install(attempt: Attempt) -> None:
    """Call it after `watch_writes`."""
    assert calls.view is not None
    trail = calls.trail = Trail(attempt, int(os.environ["RANK"]), calls.view.places)
    if (plan := read_plan(attempt)) and plan.step is not None:
        trail.step, trail.versions = plan.step, read_versions(trail.checkpoints, plan.step) or {}
        if plan.hides:
            calls.view.hiding = Hidden(plan, trail)
            file_functions.install()
    if plan or attempt.element == REDUCER:
        trail.keep()
    sys.addaudithook(lambda event, arguments: event in _HANDLERS and _HANDLERS[event](*arguments))


def _open(path: Any, _mode: object, flags: int) -> None:
    if kind := kind_of_open(flags):
        calls.add_to_trail(Act.REPLACED if flags & os.O_EXCL else calls.ACTS[kind], path, follows=True)


def _rename(old: Any, new: Any, old_dir_fd: int | None, new_dir_fd: int | None) -> None:
    if (source := calls.add_to_trail(None, old, old_dir_fd)) and (found := status_of(source)):
        is_folder = stat.S_ISDIR(found.st_mode)
        if (
            target := calls.add_to_trail(Act.FOLDER if is_folder else Act.REPLACED, new, new_dir_fd)
        ) and is_folder:
            _add_contents(source, target)


def _add_contents(source: str, target: str) -> None:
    assert calls.trail is not None
    for entry in posix.scandir(source):
        is_folder = entry.is_dir(follow_symlinks=False)
        calls.trail.before_loss(entry.path)
        calls.trail.add(Act.FOLDER if is_folder else Act.REPLACED, f"{target}/{entry.name}")
        if is_folder:
            _add_contents(entry.path, f"{target}/{entry.name}")


_HANDLERS: dict[str, Callable[..., object]] = {
    "open": _open,
    "os.mkdir": lambda path, _mode, dir_fd: calls.add_to_trail(Act.FOLDER, path, dir_fd),
    "os.symlink": lambda _target, path, dir_fd: calls.add_to_trail(Act.REPLACED, path, dir_fd),
    "os.truncate": lambda path, _length: calls.add_to_trail(None, path, follows=True),
    "os.remove": lambda path, dir_fd: calls.add_to_trail(None, path, dir_fd),
    "os.rename": _rename,
}
