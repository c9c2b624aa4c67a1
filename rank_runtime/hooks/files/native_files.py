"""Hooks for the libraries that open files in C++ or Rust, where Python's audit hook does not see it."""

import os
import posix
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from rank_runtime.hooks.files import calls
from rank_runtime.outputs.journal import Kind


class _Opener(NamedTuple):
    """A function that takes a path."""

    name: str
    position: int
    keyword: str
    redirect: Callable[[Any], Any]


def _to_write(path: Any, kind: Kind, *, follows: bool = True) -> Any:
    own = calls.to_write(path, kind, follows=follows)
    calls.add_to_trail(calls.ACTS[kind], own, follows=follows)
    return own


def _to_update(path: Any) -> Any:
    """SQLite also takes names that are no path, and opens a file that it may not write to for reading."""
    is_path = not isinstance(path, str) or not path.startswith((":memory:", "file:"))
    if not is_path or not calls.absolute(path):
        return path
    is_read_only = os.path.exists(path) and not os.access(path, os.W_OK)
    return calls.to_read(path) if is_read_only else _to_write(path, Kind.UPDATED)


def _to_rename_onto(path: Any) -> Any:
    """safetensors replaces a link. Its older versions write through one, which must not lead to the original."""
    own = _to_write(path, Kind.REPLACED, follows=False)
    if own is not path and os.path.islink(path):
        with suppress(FileNotFoundError):
            posix.unlink(own)
    return own


_to_replace = partial(_to_write, kind=Kind.REPLACED)
_OPENERS = {
    "torch": (
        _Opener("_C.PyTorchFileWriter.__init__", 0, "", _to_replace),
        _Opener("_C.PyTorchFileReader.__init__", 0, "", calls.to_read),
        _Opener("_C.ScriptModule.save", 0, "filename", _to_replace),
        _Opener("_C.ScriptFunction.save", 0, "filename", _to_replace),
        _Opener("_C.import_ir_module", 1, "", calls.to_read),
        _Opener("_C._autograd._ProfilerResult.save", 0, "", _to_replace),
        _Opener("_C._distributed_c10d.FileStore.__init__", 0, "file_name", _to_update),
        _Opener("UntypedStorage.from_file", 0, "filename", calls.to_read),
    ),
    "safetensors": (
        _Opener("serialize_file", 1, "filename", _to_rename_onto),
        _Opener("safe_open", 0, "filename", calls.to_read),
    ),
    "tokenizers": (
        _Opener("Tokenizer.save", 0, "path", _to_replace),
        _Opener("Tokenizer.from_file", 0, "path", calls.to_read),
    ),
    "sqlite3": (
        _Opener("connect", 0, "database", _to_update),
        _Opener("dbapi2.connect", 0, "database", _to_update),
    ),
    "pyarrow": (_Opener("memory_map", 0, "path", calls.to_read),),
    "wandb": (_Opener("init", 2, "dir", calls.to_change),),
}


def _call(opener: _Opener, function: Callable[..., Any], _: object, arguments: Any, options: Any) -> Any:
    if opener.keyword in options:
        options = options | {opener.keyword: _redirected(opener, options[opener.keyword])}
    elif (at := opener.position) < len(arguments):
        arguments = (*arguments[:at], _redirected(opener, arguments[at]), *arguments[at + 1 :])
    return function(*arguments, **options)


def _redirected(opener: _Opener, path: Any) -> Any:
    try:
        return opener.redirect(path)
    except OSError:
        # The library has its own error for a missing folder. The disk may have one that the run must not find.
        overlay = calls.view and calls.view.overlay
        return f"{overlay.copies}-missing/{os.fsdecode(path).replace('..', '')}" if overlay else path


def _wrap(module: ModuleType) -> None:
    for opener in _OPENERS[module.__name__]:
        with suppress(AttributeError):  # Another version may lack it.
            wrapt.wrap_function_wrapper(module, opener.name, partial(_call, opener))


@cache
def install() -> None:
    """Wrap each library's functions as soon as it is imported, before anybody takes them by name."""
    for name in _OPENERS:
        wrapt.register_post_import_hook(_wrap, name)
