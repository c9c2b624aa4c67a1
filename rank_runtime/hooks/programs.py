"""Telling the programs that a fenced rank starts where its own copies are. They see the disk as it is."""

import os
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import wrapt

from rank_runtime.hooks import calls

_ABSOLUTE_PATH = re.compile(r"""(?<![^\s='"<>])/[^\s'";|&<>()*?]+""")


def _own_path(path: str) -> str:
    """Return the run's copy of `path`, if only the run has that file or its folder."""
    with suppress(OSError):
        if (found := calls.resolve(path)) and calls.view and calls.view.overlay:
            parent, entry = found
            if entry.path != entry.place and not entry.found:
                calls.view.path_to_change(parent)
            if entry.path != entry.place or parent.path != parent.place:
                return calls.view.overlay.copies + entry.place + "/" * path.endswith("/")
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
