"""Ending a rank without Python's own shutdown, which is slow at best and may wait for ever."""

import atexit
import ctypes
import gc
import io
import os
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader
from types import GeneratorType
from typing import NoReturn

from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import is_superseded
from rank_runtime.supervisor.fork_server import is_warm

_TIME_TO_TIDY_S = 5
_SIGNS_OF_A_PROFILER = ("LD_PRELOAD", "CUDA_INJECTION64_PATH")


def _has_work_left(thing: object) -> bool:
    kind = type(thing)
    if kind is GeneratorType:
        return thing.gi_frame is not None  # type: ignore[attr-defined]
    if not any("__del__" in vars(base) for base in kind.__mro__):
        return False
    return not (kind.__module__ == io.FileIO.__module__ and getattr(thing, "closed", False))


def _has_loaded_native_code(preloaded: Collection[str]) -> bool:
    new = (
        name
        for name in sys.modules.keys() - preloaded
        if name.partition(".")[0] not in sys.stdlib_module_names
    )
    return any(
        isinstance(getattr(sys.modules[name], "__loader__", None), ExtensionFileLoader) for name in new
    )


def _flush_open_files() -> None:
    for _ in range(2):  # A wrapper flushes into a file that may have come before it.
        for thing in gc.get_objects():
            if issubclass(type(thing), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
                with suppress(OSError, ValueError):
                    thing.flush()


def leave_now(*, has_succeeded: bool) -> NoReturn:
    """An orderly exit would wait for collectives that never end, or for an upload that there is no time for."""

    def tidy() -> None:
        _flush_open_files()
        if has_succeeded:
            atexit._run_exitfuncs()

    tidying = threading.Thread(target=tidy, daemon=True)
    tidying.start()
    tidying.join(_TIME_TO_TIDY_S)
    os._exit(not has_succeeded)


def leave_if_superseded(run: RunFolder, element: int, attempt: int) -> None:
    """Before a write. A rank that was frozen may wake sooner than its supervisor, and beside a newer attempt."""
    if is_superseded(run, element, attempt):
        os._exit(1)


def leave_early_if_harmless(preloaded: Collection[str]) -> None:
    """Spares a warm rank the half second of unloading torch.

    Returns if an orderly exit could still do something: close a file, or let a native library flush.
    """
    has_threads = any(
        not each.daemon and each is not threading.main_thread() for each in threading.enumerate()
    )
    is_watched = any(name in os.environ for name in _SIGNS_OF_A_PROFILER)
    if not is_warm() or has_threads or is_watched or _has_loaded_native_code(preloaded):
        return
    # What was preloaded is frozen, and so not among these.
    if any(map(_has_work_left, gc.get_objects())):
        return
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL(None).fflush(None)
    os._exit(0)
