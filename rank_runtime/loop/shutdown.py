"""Ways to exit a rank without Python's own shutdown, which is slow and can block for ever."""

import atexit
import ctypes
import gc
import io
import os
import socket
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader
from types import GeneratorType
from typing import Any, NoReturn

from rank_runtime.hooks.objects import instances_of
from rank_runtime.supervisor.slots.fork_server import is_warm
from rank_runtime.tracking.heartbeat_writer import COUNTING_THREAD

AGREEMENT_THREAD = "reprise-step-agreement"
_CLEANUP_TIMEOUT_S = 5
_PROFILER_VARIABLES = ("LD_PRELOAD", "CUDA_INJECTION64_PATH")


def _has_objects_to_finalize() -> bool:
    """Return whether an object would run code at shutdown: an unfinished generator, or one with a `__del__`.

    The fork server has called `gc.freeze()`, so this walks only the objects that the rank has made.
    """
    objects = gc.get_objects()
    kinds = {
        kind for kind in set(map(type, objects)) if any("__del__" in vars(base) for base in kind.__mro__)
    }
    return any(map(_is_unfinished, [each for each in objects if type(each) in kinds]))


def _is_unfinished(obj: Any) -> bool:
    if type(obj) is GeneratorType:
        return obj.gi_frame is not None
    if type(obj) is socket.socket:
        return obj.fileno() != -1
    return not (type(obj).__module__ == io.FileIO.__module__ and getattr(obj, "closed", False))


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
    # A text wrapper flushes into its buffer, which the first pass may have visited already.
    for _ in range(2):
        for file in instances_of(io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                file.flush()


def exit_now(*, has_succeeded: bool) -> NoReturn:
    """Flush the open files and exit, within a few seconds. Any thread may call it.

    A normal exit would wait for collectives that never end, or for an upload that there is no time for.
    """

    def clean_up() -> None:
        _flush_open_files()
        if has_succeeded:
            atexit._run_exitfuncs()

    cleanup = threading.Thread(target=clean_up, daemon=True)
    cleanup.start()
    cleanup.join(_CLEANUP_TIMEOUT_S)
    os._exit(not has_succeeded)


def join_threads_in_torch() -> None:
    """If a thread comes back from torch's C++ once Python has begun to shut down, the process aborts."""
    for thread in threading.enumerate():
        if thread.name in (COUNTING_THREAD, AGREEMENT_THREAD):
            thread.join(_CLEANUP_TIMEOUT_S)


def exit_fast_if_safe(preloaded: Collection[str]) -> None:
    """Exit a warm rank that has succeeded without unloading torch, which takes half a second.

    It returns instead if a normal exit could still do something, such as close a file or let a native library flush.
    `preloaded` names the modules that were imported before the rank started.
    """
    has_threads = any(
        not each.daemon and each is not threading.main_thread() for each in threading.enumerate()
    )
    is_profiled = any(name in os.environ for name in _PROFILER_VARIABLES)
    if not is_warm() or has_threads or is_profiled or _has_loaded_native_code(preloaded):
        return
    if _has_objects_to_finalize():
        return
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL(None).fflush(None)
    os._exit(0)
