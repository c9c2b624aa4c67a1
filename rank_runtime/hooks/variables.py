"""Noting which environment variables the project's own code reads, for a resume on another machine."""

import os
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

from rank_runtime.outputs.journal import Journal, Kind
from rank_runtime.outputs.variables import as_recorded, belongs_to_the_run

_ON_THE_WAY = {"os", "collections.abc", "_collections_abc"}


def install(journal: Journal, code_folder: str) -> None:
    """`code_folder` is where the element's copy of the project lies."""
    at_start, kind = dict(os.environ), type(os.environ)
    get, iterate = kind.__getitem__, kind.__iter__
    noted: set[str] = set()
    has_listed = False

    def asking_code() -> CodeType | None:
        """Return the caller, if it is the project's code."""
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") in _ON_THE_WAY:
            frame = frame.f_back
        return frame.f_code if frame.f_code.co_filename.startswith(code_folder) else None

    def get_and_note(environ: Any, name: Any) -> Any:
        if torch.compiler.is_compiling():  # It cannot trace the rest.
            return get(environ, name)
        code = (
            asking_code() if environ is os.environ and isinstance(name, str) and name not in noted else None
        )
        # Code that copies or prints all variables has not asked for this one, unless it spells the name out.
        if code and (not has_listed or name in code.co_consts):
            noted.add(name)
            if belongs_to_the_run(name, (value := at_start.get(name)) or ""):
                journal.add(Kind.READ_VARIABLE, name if value is None else f"{name}={as_recorded(value)}")
        return get(environ, name)

    def list_and_note(environ: Any) -> Iterator[Any]:
        nonlocal has_listed
        has_listed = has_listed or (not torch.compiler.is_compiling() and asking_code() is not None)
        return iterate(environ)

    kind.__getitem__, kind.__iter__ = get_and_note, list_and_note  # type: ignore[method-assign]
