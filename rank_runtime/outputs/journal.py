"""An element's journal: what its code has done to files that it does not have to itself, noted beforehand.

A file has one name in the journal and on S3, wherever it lies now: its path within the run folder, such as
`results/model.pt`, or `outside/` and its absolute path.
"""

import json
import posix
import socket
import time
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from rank_runtime.record.files import names_in
from rank_runtime.record.folder import RunFolder

OUTSIDE = "outside"


class Kind(StrEnum):
    """What an event says about its name."""

    REPLACED = "replaced"
    """It was made, or written anew."""
    APPENDED = "appended"
    UPDATED = "updated"
    """It was opened for writing with its content, which may not have changed."""
    REMOVED = "removed"
    TEMPORARY = "temporary"
    """It and all below it belong to the folder for temporary files."""
    REFUSED = "refused"
    """The fence has stopped a write there."""
    SET_ASIDE = "set aside"
    """The name is where another element's file was copied to, to make way."""
    CACHE = "cache"
    """The code has pointed a library's cache there."""
    STARTED = "started"
    """The name is that of a program, whose own writes are not seen."""
    NO_KERNEL_FENCE = "no kernel fence"
    """The name says where."""
    READ_VARIABLE = "read variable"
    """The name is `NAME=value`, or `NAME` if the variable was not set."""


WRITES = frozenset({Kind.REPLACED, Kind.APPENDED, Kind.UPDATED})


class Event(NamedTuple):
    """One line of a journal."""

    time: float
    kind: Kind
    name: str
    before: list[int] | None
    """The size, modification time and inode of what was there: empty for a folder, and None for nothing."""


def place_of(name: str) -> str | None:
    """Return the absolute path that a name stands for, or None if it lies in the run folder."""
    return name.removeprefix(OUTSIDE) if name.startswith(f"{OUTSIDE}/") else None


class Journal:
    """Appends to an element's journal. The processes of a host share a file, since NFS cannot append from two."""

    def __init__(self, run: RunFolder, element: int) -> None:
        self._path = run.writes(element) / f"{socket.gethostname()}.jsonl"
        self._descriptor: int | None = None
        self._noted: set[tuple[Kind, str]] = set()

    def has(self, kind: Kind, name: str) -> bool:
        """Whether this process has added such an event."""
        return (kind, name) in self._noted

    def add(self, kind: Kind, name: str, before: list[int] | None = None) -> None:
        """Add the event, unless this process has. A full disk must not fail a write that goes to another."""
        if self.has(kind, name):
            return
        with suppress(OSError):
            if self._descriptor is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                flags = posix.O_WRONLY | posix.O_APPEND | posix.O_CREAT
                self._descriptor = posix.open(self._path, flags, 0o666)
                posix.write(self._descriptor, b"\n")  # A killed process may have left half a line.
            posix.write(self._descriptor, json.dumps([time.time(), kind, name, before]).encode() + b"\n")
            self._noted.add((kind, name))

    def close(self) -> None:
        if self._descriptor is not None:
            posix.close(self._descriptor)
            self._descriptor = None


def read_events(run: RunFolder, *elements: int) -> list[Event]:
    """Return the events of all attempts of these elements, oldest first."""
    events = []
    for folder in map(run.writes, elements):
        for file in (name for name in names_in(folder) if name.endswith(".jsonl")):
            for line in (folder / file).read_bytes().splitlines():
                with suppress(ValueError):
                    at, kind, name, before = json.loads(line)
                    events.append(Event(at, Kind(kind), name, before))
    return sorted(events, key=lambda event: event.time)


def names_of(kind: Kind, events: list[Event]) -> list[str]:
    return list(dict.fromkeys(event.name for event in events if event.kind is kind))


def by_name(events: list[Event]) -> dict[str, list[Event]]:
    """Group the writes and removals by their file, leaving out temporary files."""
    temporary = set(names_of(Kind.TEMPORARY, events))
    groups: dict[str, list[Event]] = {}
    for event in events:
        if (event.kind in WRITES or event.kind is Kind.REMOVED) and not is_within(event.name, temporary):
            groups.setdefault(event.name, []).append(event)
    return groups


def is_within(name: str, folders: set[str]) -> bool:
    """Whether `name` is one of `folders`, or lies below one."""
    while name and name not in folders:
        name = name.rpartition("/")[0]
    return bool(name)
