"""Ending a warm rank that has succeeded. Python takes half a second to unload torch, which nobody needs."""

import atexit
import ctypes
import gc
import io
import os
import sys
import threading
from collections.abc import Collection
from importlib.machinery import ExtensionFileLoader
from types import GeneratorType

from rank_runtime.supervisor.warmth import is_warm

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


def leave_early_if_harmless(preloaded: Collection[str]) -> None:
    """Returns if an orderly exit could still do something: close a file, or let a native library flush."""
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
