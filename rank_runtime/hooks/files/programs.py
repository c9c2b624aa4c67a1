"""Telling the programs that a rank starts where its own copies are. They see the disk as it is."""

import os
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import wrapt

from rank_runtime.hooks.files import calls

_ABSOLUTE_PATH = re.compile(r"""(?<![^\s='"<>])/[^\s'";|&<>()*?]+""")
_MAX_POINTERS = 10_000


def _own_path(path: str) -> str:
    """Return where a program finds what the rank finds at `path`."""
    with suppress(OSError):
        if not (view := calls.view) or not view.redirects_reads or not (found := calls.resolve(path)):
            return path
        (parent, entry), end = found, "/" * path.endswith("/")
        if not view.overlay or not view.overlay.covers(entry.place) or view.is_kept(entry.path):
            return path if entry.is_direct else entry.path + end
        if entry.is_folder and entry.has_own and entry.path == entry.place:
            if not entry.place or len(view.overlay.candidates(entry)) > _MAX_POINTERS:
                return path
            view.overlay.fill_with_pointers(entry)
        elif entry.path != entry.place or parent.path != parent.place:
            view.overlay.own_path(entry)
        else:
            return path
        return view.overlay.copies + entry.place + end
    return path


def _with_own_paths(command: Any) -> Any:
    if isinstance(command, list | tuple):
        return list(map(_with_own_paths, command))
    if not isinstance(command, str | os.PathLike) or not isinstance(text := os.fspath(command), str):
        return command
    if text.startswith("/") and (own := _own_path(text)) != text:  # It may hold spaces.
        return own
    return _ABSOLUTE_PATH.sub(lambda match: _own_path(match[0]), text)


def _start(start: Callable[..., Any], _: object, arguments: Any, options: Any) -> Any:
    redirected: dict[str, Callable[[Any], Any]] = {
        "args": _with_own_paths,
        "command": _with_own_paths,
        "cwd": calls.to_read,
    }
    options = {key: redirected[key](value) if key in redirected else value for key, value in options.items()}
    return start(*map(_with_own_paths, arguments[:1]), *arguments[1:], **options)


def install() -> None:
    wrapt.wrap_function_wrapper(subprocess.Popen, "__init__", _start)
    wrapt.wrap_function_wrapper(os, "system", _start)
