"""Starting a rank's trail, and adding to it each write that Python's audit hook sees."""

import os
import posix
import sys
from collections.abc import Callable
from typing import Any

from rank_runtime.config.elements import REDUCER
from rank_runtime.fence.view import kind_of_open
from rank_runtime.fence.walk import Entry, look_up_on_disk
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
        trail.made = {path for path, size in plan.sizes.items() if size is None}
        if plan.hides:
            calls.view.hiding = Hidden(plan, trail)
            file_functions.install()
    if plan or attempt.element == REDUCER:
        trail.keep()
    sys.addaudithook(lambda event, arguments: event in _HANDLERS and _HANDLERS[event](*arguments))


def _open(path: Any, _mode: object, flags: int) -> None:
    if kind := kind_of_open(flags):
        calls.add_to_trail(Act.REPLACED if flags & os.O_EXCL else calls.ACTS[kind], path, follows=True)


def _truncate(path: Any, _length: int) -> None:
    if calls.trail and (entry := calls.on_disk(path, follows=True)):
        calls.trail.before_loss(entry.place)


def _remove(path: Any, dir_fd: int | None) -> None:
    if calls.trail and (entry := calls.on_disk(path, dir_fd)):
        _note_removal(calls.trail, entry)


def _note_removal(trail: Trail, entry: Entry) -> None:
    trail.before_loss(entry.place, is_unlinked=True)
    if entry.found and entry.place not in trail.made:  # A later file of that name stands for the user's.
        trail.add(Act.FOLDER if entry.is_folder else Act.REPLACED, entry.place)


def _rename(old: Any, new: Any, old_dir_fd: int | None, new_dir_fd: int | None) -> None:
    if (
        calls.trail
        and (source := calls.on_disk(old, old_dir_fd))
        and (target := calls.on_disk(new, new_dir_fd))
    ):
        _note_rename(calls.trail, source, target)


def _note_rename(trail: Trail, source: Entry, target: Entry) -> None:
    if source.found and not trail.is_paused and (trail.covers(source.place) or trail.covers(target.place)):
        trail.before_loss(target.place, is_unlinked=True)
        # What the run has not made is the user's under its new name too.
        act = Act.FOLDER if source.is_folder else Act.REPLACED
        trail.add(act if source.place in trail.made else Act.UPDATED, target.place)
        _note_removal(trail, source)
        for name in posix.listdir(source.path) if source.is_folder else ():
            _note_rename(trail, look_up_on_disk(source, name), look_up_on_disk(target, name))


_HANDLERS: dict[str, Callable[..., object]] = {
    "open": _open,
    "os.mkdir": lambda path, _mode, dir_fd: calls.add_to_trail(Act.FOLDER, path, dir_fd),
    "os.symlink": lambda _target, path, dir_fd: calls.add_to_trail(Act.REPLACED, path, dir_fd),
    "os.truncate": _truncate,
    "os.remove": _remove,
    "os.rename": _rename,
}
