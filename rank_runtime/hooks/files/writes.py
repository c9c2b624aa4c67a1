"""Setting a rank up to record its writes and, in a run that is made from another, to keep them in its folder."""

import os
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import wrapt

from rank_runtime.config.elements import REDUCER
from rank_runtime.fence import landlock
from rank_runtime.fence.earlier import Earlier
from rank_runtime.fence.overlay import Overlay
from rank_runtime.fence.owners import Owners
from rank_runtime.fence.places import DEVICES, Places, caches, shared_places
from rank_runtime.fence.temporary import TEMPORARY_VARIABLE
from rank_runtime.fence.view import View
from rank_runtime.hooks.files import calls, file_functions, native_files, programs, s3_clients
from rank_runtime.hooks.files.audit import Auditor
from rank_runtime.outputs.journal import Journal, Kind
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.folder import RunFolder
from rank_runtime.supervisor.scripts import written_files


def watch_writes(run: RunFolder, element: int, shared_paths: list[str], *, is_child: bool = False) -> None:
    """Call it before any thread starts. A child that `multiprocessing` has spawned inherits the kernel's fence."""
    if calls.view:  # A child of a fork server may have inherited all.
        return
    facts, journal = run.facts, Journal(run, element)
    shared, overlay = shared_places(run, shared_paths), None
    if facts.is_fenced:
        earlier = Earlier.load(run)
        usable = _existing_caches(run, earlier)
        places = Places(run, [*shared, *usable], os.environ[TEMPORARY_VARIABLE])
        overlay = Overlay(run, places, earlier)
        tempfile.tempdir = None  # A warm rank has the slot's.
        if not is_child:
            _raise_kernel_fence(places, journal)
        addresses = [facts.record, facts.store_address, *shared_paths]
        s3_clients.install(journal, list(filter(None, addresses)))
    else:
        places = Places(run, [*shared, *caches(run)])
    owners = Owners(run, element, journal) if run.is_sweep and element != REDUCER else None
    native_files.install()
    if overlay or owners:
        file_functions.install()
        programs.install()
    else:
        file_functions.install_for_recording()
    child = _WatchedChild(run, element, shared_paths)
    wrapt.wrap_function_wrapper("multiprocessing.spawn", "get_preparation_data", child.add_to)
    calls.view = View(places, journal, overlay, owners)
    handlers = Auditor(calls.view, run).handlers

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers:
            handlers[event](*arguments)

    sys.addaudithook(on_event)


def _existing_caches(run: RunFolder, earlier: Earlier) -> list[str]:
    """The kernel can only allow what exists. Where the original ran, it has made the default caches that it needs."""
    source = run.facts.made_from or ""
    for folder in caches(run, with_defaults=source.startswith("s3://")):
        with suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    return list(filter(os.path.exists, [*caches(run), *earlier.caches]))


def _raise_kernel_fence(places: Places, journal: Journal) -> None:
    missing = [place for place in places.shared if not os.path.exists(place)]
    folders = [os.path.dirname(place) for place in missing if os.path.splitext(place)[1]]
    for folder in [*folders, *(place for place in missing if not os.path.splitext(place)[1])]:
        with suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    if not landlock.restrict_writes([places.root, *DEVICES, *places.shared, *folders]):
        journal.add(Kind.NO_KERNEL_FENCE, f"on {socket.gethostname()}")
    for folder in folders:
        journal.add(Kind.NO_KERNEL_FENCE, f"in {folder}, where a shared file was to be made")


class _WatchedChild:
    """A process that `multiprocessing` spawns unpickles this before all else, and so gets the hooks too."""

    def __init__(self, run: RunFolder, element: int, shared_paths: list[str]) -> None:
        self._call = partial(watch_writes, RunFolder(run.root), element, shared_paths, is_child=True)

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return self._call, ()

    def add_to(self, get_data: Callable[..., dict[str, Any]], _: object, arguments: Any, options: Any) -> Any:
        return get_data(*arguments, **options) | {"reprise": self}


def mark_if_it_resumes(attempt: Attempt) -> None:
    """Leave a marker once the script reads a file that an earlier attempt wrote, which is a sign of progress."""
    unread = set(map(os.path.realpath, written_files(attempt.run, attempt.element)))

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and unread and isinstance(arguments[0], str | os.PathLike):
            is_read = arguments[2] & os.O_ACCMODE != os.O_WRONLY and not arguments[2] & os.O_TRUNC
            if is_read and os.path.realpath(arguments[0]) in unread:
                unread.clear()
                attempt.folder.has_resumed.touch()

    if unread:
        sys.addaudithook(on_event)
