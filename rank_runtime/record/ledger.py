"""The state of a run: a folder of files that are created once and never change.

Creation is exclusive, so the ledger is also the only lock. A reader with a stale view can lose a race for an
entry, but can never start an attempt, an allocation or a generation twice.
"""

import json
import os
from collections import defaultdict
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

from rank_runtime.record.entries import (
    Action,
    Allocation,
    Cancel,
    Claim,
    Ended,
    Entry,
    Halt,
    Note,
    Outcome,
    Resume,
    Retired,
)
from rank_runtime.record.files import read_json, write_once
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.secrets import redact

E = TypeVar("E", bound=Entry)
_KINDS = {kind.__name__.lower(): kind for kind in Entry.__subclasses__()}


class State(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self not in (State.PENDING, State.RUNNING)


class Ledger:
    """One reader's view, as of its last `refresh`. Each thread needs its own."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._seen: set[str] = set()
        self._tables: dict[type[Entry], dict[tuple[Any, ...], Any]] = defaultdict(dict)
        self._num_attempts: dict[int, int] = {}
        self.refresh()

    def refresh(self) -> bool:
        """Read what is new, and say whether there was anything."""
        new = set(os.listdir(self.run.ledger)) - self._seen
        entries = [(name, _KINDS[kind]) for name in new if (kind := name.partition(".")[0]) in _KINDS]
        loaded = [(name, kind(**read_json(self.run.ledger / name))) for name, kind in entries]
        for name, entry in sorted(loaded, key=lambda pair: pair[1].time):
            self._remember(name, entry)
        return bool(loaded)

    def add(self, entry: Entry) -> bool:
        """Record `entry`, unless one with its key exists. Either way, the one that stands is read."""
        path = _path(self.run, type(entry), entry.key)
        is_ours = write_once(path, json.dumps(asdict(entry)))
        self._remember(path.name, entry if is_ours else type(entry)(**read_json(path)))
        return is_ours

    def get(self, kind: type[E], *key: object) -> E | None:
        return self._tables[kind].get(key)

    def all(self, kind: type[E]) -> list[E]:
        return list(self._tables[kind].values())

    def _remember(self, name: str, entry: Entry) -> None:
        self._seen.add(name)
        self._tables[type(entry)][entry.key] = entry
        if isinstance(entry, Claim):
            self._num_attempts[entry.element] = max(self.num_attempts(entry.element), entry.attempt + 1)

    @property
    def generation(self) -> int:
        return len(self._tables[Resume])

    @property
    def is_cancelled(self) -> bool:
        return self.get(Cancel, self.generation) is not None

    @property
    def halt(self) -> Halt | None:
        return self.get(Halt, self.generation)

    def was_cancelled_since(self, generation: int) -> bool:
        """Looks at the folder itself, and costs the same however large the ledger is."""
        while not _path(self.run, Cancel, (generation,)).exists():
            generation += 1
            if not _path(self.run, Resume, (generation,)).exists():
                return False
        return True

    def num_attempts(self, element: int) -> int:
        return self._num_attempts.get(element, 0)

    def last_claim(self, element: int) -> Claim | None:
        return self.get(Claim, element, self.num_attempts(element) - 1)

    def outcomes(self, element: int) -> list[Outcome]:
        found = (self.get(Outcome, element, attempt) for attempt in range(self.num_attempts(element)))
        return [outcome for outcome in found if outcome]

    def open_claims(self) -> list[Claim]:
        return [self._tables[Claim][key] for key in self._tables[Claim].keys() - self._tables[Outcome].keys()]

    def unended_allocations(self) -> list[Allocation]:
        return [each for each in self.all(Allocation) if not self.get(Ended, each.number)]

    def working_allocations(self) -> list[Allocation]:
        """Those that are queued or running, and still take work."""
        return [each for each in self.unended_allocations() if not self.get(Retired, each.number)]

    def state(self, element: int) -> State:
        num_attempts = self.num_attempts(element)
        outcome = self.get(Outcome, element, num_attempts - 1)
        if num_attempts and not outcome:
            return State.RUNNING
        if outcome and outcome.action is Action.FINISH:
            return State.SUCCEEDED
        if outcome and outcome.action is Action.FAIL and outcome.generation >= self.generation:
            return State.FAILED
        return State.CANCELLED if self.is_cancelled else State.PENDING

    def run_state(self) -> State:
        states = {self.state(element) for element in self.run.elements_and_reducer}
        if states == {State.SUCCEEDED}:
            return State.SUCCEEDED
        if State.RUNNING in states:
            return State.RUNNING
        if self.is_cancelled:
            return State.CANCELLED
        array_is_over = all(self.state(element).is_final for element in self.run.elements)
        if (State.FAILED in states and array_is_over) or (self.halt and not self.working_allocations()):
            return State.FAILED
        return State.RUNNING if self._num_attempts else State.PENDING


def _path(run: RunFolder, kind: type[Entry], key: tuple[Any, ...]) -> Path:
    return run.ledger / ".".join([kind.__name__.lower(), *map(str, key), "json"])


def leave_note(run: RunFolder, topic: str, text: str, *, is_warning: bool = True) -> None:
    """Tell the user, once per topic. It never raises: the news may well be that the disk is full."""
    note = Note(topic=topic, text=redact(text), is_warning=is_warning)
    try:
        write_once(_path(run, Note, note.key), json.dumps(asdict(note)))
    except OSError:
        print(note.text, flush=True)
