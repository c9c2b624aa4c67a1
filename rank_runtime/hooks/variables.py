"""Noting which environment variables the project's own code reads, for a resume on another machine."""

import os
import sys
from collections.abc import Iterator
from typing import Any

from rank_runtime.record.journal import Journal, Kind
from rank_runtime.record.variables import as_recorded, belongs_to_the_run

_ON_THE_WAY = {"os", "collections.abc", "_collections_abc"}


def install(journal: Journal, code_folder: str) -> None:
    """`code_folder` is where the element's copy of the project lies."""
    at_start, kind = dict(os.environ), type(os.environ)
    get, iterate = kind.__getitem__, kind.__iter__
    noted: set[str] = set()
    being_listed: set[str] = set()

    def get_and_note(environ: Any, name: Any) -> Any:
        if environ is os.environ and isinstance(name, str) and name not in noted:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in _ON_THE_WAY:
                frame = frame.f_back
            # Code that copies or prints all of them has not asked for this one.
            is_meant = name not in being_listed or name in frame.f_code.co_consts
            being_listed.discard(name)
            if is_meant and frame.f_code.co_filename.startswith(code_folder):
                noted.add(name)
                if belongs_to_the_run(name, (value := at_start.get(name)) or ""):
                    journal.add(Kind.READ_VARIABLE, name if value is None else f"{name}={as_recorded(value)}")
        return get(environ, name)

    def list_and_note(environ: Any) -> Iterator[Any]:
        being_listed.update(names := list(iterate(environ)))
        return iter(names)

    kind.__getitem__, kind.__iter__ = get_and_note, list_and_note  # type: ignore[method-assign]
