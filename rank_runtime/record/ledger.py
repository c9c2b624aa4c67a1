"""The state of a run: a folder of files that are created once and never change.

Creation is exclusive, so the ledger is also the only lock. A reader with a stale view can lose a race for an
entry, but can never start an attempt, an allocation or a generation twice.
"""

import json
import os
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

from rank_runtime.config.elements import REDUCER, Stage
from rank_runtime.errors import RepriseError
from rank_runtime.record import space
from rank_runtime.record.entries import (
    Action,
    Allocation,
    Cancel,
    Claim,
    Ended,
    Entry,
    Halt,
    Outcome,
    Resume,
    Retired,
    Skip,
    Started,
    Submitted,
)
from rank_runtime.record.files import names_in, read_json, write_once
from rank_runtime.record.folder import RunFolder, RunFolderGone

E = TypeVar("E", bound=Entry)
_KINDS = {kind.__name__.lower(): kind for kind in Entry.__subclasses__()}
_SHARDED: dict[type[Entry], str] = {
    **dict.fromkeys([Claim, Outcome], "elements"),
    **dict.fromkeys([Started, Retired, Ended], "allocations"),
}
_SHARD_SIZE = 256
DONE, FAILED = "done", "failed"
_MARKER_PREFIXES = {Action.FINISH: DONE, Action.FAIL: FAILED}
"""An element's final outcome gets a hard link with this prefix, so that a listing shows which are over."""


class State(StrEnum):
    """The state of an element, or of the whole run."""

    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self not in (State.PENDING, State.RUNNING)


class Ledger:
    """One reader's view of the ledger, as of its last `refresh`. Each thread needs its own.

    Entries about elements and allocations are in subfolders, called shards. A shard whose elements or
    allocations have all finished is not listed again, so a refresh costs the same at the end of a large run
    as at its start.
    """

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._seen: set[str] = set()
        self._tables: dict[type[Entry], dict[tuple[Any, ...], Any]] = defaultdict(dict)
        self._num_attempts: dict[int, int] = {}
        self._unfinished: set[int] = set()
        self._unended: dict[int, Allocation] = {}
        self._claims_of: dict[int, list[Claim]] = defaultdict(list)
        self._finished_by_shard: dict[str, set[int]] = defaultdict(set)
        self._closed_shards: set[str] = set()
        self.skipped: set[int] = set()
        """The elements that were cancelled one by one."""
        self.next_allocation = self._num_additions = 0
        self.refresh()

    def refresh(self) -> bool:
        """Read the new entries, and return whether there were any."""
        # A listing can miss files that are created during it, so a finished shard is listed one last time.
        full = {shard for shard, finished in self._finished_by_shard.items() if len(finished) == _SHARD_SIZE}
        if not (names := self._list()) and self.run.is_gone:
            raise RunFolderGone(self.run.root)
        self.run.refresh()  # After the listing, so that each claim's element is known.
        num_before, self._num_additions = self._num_additions, len(self.run.additions)
        new = {
            name: _KINDS.get(name.rpartition("/")[2].partition(".")[0]) for name in set(names) - self._seen
        }
        found = {name: self._read(kind, name) for name, kind in new.items() if kind}
        loaded = [(name, entry) for name, entry in found.items() if entry]
        for name, entry in sorted(loaded, key=lambda pair: pair[1].time):
            self._index(name, entry)
        if len(loaded) == len(found):
            self._closed_shards = full
        return bool(loaded) or num_before < self._num_additions

    def _list(self) -> list[str]:
        names = names_in(self.run.ledger)
        for shard in [name for name in names if "." not in name and name not in self._closed_shards]:
            names += (f"{shard}/{name}" for name in names_in(self.run.ledger / shard))
        return names

    def _read(self, kind: type[Entry], name: str) -> Entry | None:
        """Return None for an entry that is listed, while this host still remembers that it did not exist."""
        with suppress(FileNotFoundError):
            return kind.from_json(read_json(self.run.ledger / name))
        return None

    def add(self, entry: Entry) -> bool:
        """Write `entry`, and return True unless one with its key already exists. `get` then returns the stored one."""
        name, entry = name_of(type(entry), entry.key), entry.redacted()
        path = self.run.ledger / name
        was_created = name not in self._seen and self._write(path, entry)
        if name not in self._seen:
            self._index(name, entry if was_created else entry.from_json(read_json(path)))
        if was_created and isinstance(entry, Outcome) and entry.action in _MARKER_PREFIXES:
            with suppress(OSError):  # The marker is only an optimisation.
                os.link(
                    path,
                    path.with_name(f"{_MARKER_PREFIXES[entry.action]}.{entry.element}.{entry.generation}"),
                )
        return was_created

    def _write(self, path: Path, entry: Entry, *, has_reserve: bool = True) -> bool:
        if self.run.is_gone:
            raise RunFolderGone(self.run.root)
        try:
            return write_once(path, json.dumps(asdict(entry)))
        except OSError as error:
            if not space.is_out_of_space(error):
                raise
            reason = space.describe_no_space(self.run, error.errno)
        if not has_reserve:
            raise RepriseError(reason)
        self.halt_for_space(reason)
        return self._write(path, entry, has_reserve=False)

    def halt_for_space(self, reason: str) -> None:
        """Record a `Halt` for a full disk, in the space that the run has reserved for that."""
        space.release_reserve(self.run)
        halt = Halt(generation=self.generation, reason=reason, is_out_of_space=True)
        self._write(self.run.ledger / name_of(Halt, halt.key), halt, has_reserve=False)
        self.refresh()

    def get(self, kind: type[E], *key: object) -> E | None:
        return self._tables[kind].get(key)

    def all(self, kind: type[E]) -> list[E]:
        return list(self._tables[kind].values())

    def count(self, kind: type[Entry]) -> int:
        return len(self._tables[kind])

    def _index(self, name: str, entry: Entry) -> None:
        self._seen.add(name)
        self._tables[type(entry)][entry.key] = entry
        match entry:
            case Allocation():
                for member in entry.members():
                    self._tables[Allocation][member.key] = member
                    self.next_allocation = max(self.next_allocation, member.number + 1)
                    if not self.get(Ended, member.number):
                        self._unended[member.number] = member
            case Ended():
                self._unended.pop(entry.allocation, None)
                self._finished_by_shard[shard_of(Ended, entry.allocation)].add(entry.allocation)
            case Skip():
                self._update_skipped([entry.element])
            case Resume():
                self._update_skipped(entry.revived)
            case Claim():
                self._num_attempts[entry.element] = max(self.num_attempts(entry.element), entry.attempt + 1)
                self._claims_of[entry.allocation].append(entry)
        if isinstance(entry, Claim | Outcome) and self.num_attempts(entry.element):
            self._unfinished.add(entry.element)
            if self.state(entry.element) is State.SUCCEEDED:
                self._unfinished.remove(entry.element)
                self._finished_by_shard[shard_of(Claim, entry.element)].add(entry.element)

    def _update_skipped(self, elements: list[int]) -> None:
        for element in elements:
            revived_in = max(
                (each.generation for each in self.all(Resume) if element in each.revived), default=0
            )
            is_skipped = any(self.get(Skip, element, each) for each in range(revived_in, self.generation + 2))
            (self.skipped.add if is_skipped else self.skipped.discard)(element)

    @property
    def generation(self) -> int:
        """How many times the run has been resumed."""
        return len(self._tables[Resume])

    @property
    def is_cancelled(self) -> bool:
        return self.get(Cancel, self.generation) is not None

    @property
    def halt(self) -> Halt | None:
        return self.get(Halt, self.generation)

    def was_cancelled_since(self, generation: int) -> bool:
        """True if `generation` or a later one was cancelled. It lists the files, so it needs no `refresh`."""
        names = names_in(self.run.ledger)
        while name_of(Cancel, (generation,)) not in names:
            generation += 1
            if name_of(Resume, (generation,)) not in names:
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
        last = filter(None, map(self.last_claim, sorted(self._unfinished)))
        return [claim for claim in last if not self.get(Outcome, *claim.key)]

    def claims_of(self, allocation: int) -> list[Claim]:
        return self._claims_of[allocation]

    def allocation(self, number: int) -> Allocation:
        allocation: Allocation = self._tables[Allocation][number,]
        return allocation

    def job_id(self, number: int) -> str | None:
        allocation = self.get(Allocation, number)
        if not allocation or not (submitted := self.get(Submitted, allocation.submission)):
            return None
        return submitted.job_id + ("" if allocation.array_index is None else f"_{allocation.array_index}")

    def unended_allocations(self, stage: Stage | None = None) -> list[Allocation]:
        return [each for each in self._unended.values() if stage in (None, each.stage)]

    def working_allocations(self, stage: Stage | None = None) -> list[Allocation]:
        """Return the allocations that are queued or running, and still take work."""
        return [each for each in self.unended_allocations(stage) if not self.get(Retired, each.number)]

    def state(self, element: int) -> State:
        num_attempts = self.num_attempts(element)
        outcome = self.get(Outcome, element, num_attempts - 1)
        if num_attempts and not outcome:
            return State.RUNNING
        claim = self.last_claim(element) if element == REDUCER else None
        if claim and claim.num_additions < len(self.run.additions):
            outcome = None
        if outcome and outcome.action is Action.FINISH:
            return State.SUCCEEDED
        if element in self.skipped:
            return State.CANCELLED
        if outcome and outcome.action is Action.FAIL and outcome.generation >= self.generation:
            return State.FAILED
        return State.CANCELLED if self.is_cancelled else State.PENDING

    def tally(self, stage: Stage = Stage.ARRAY) -> Counter[State]:
        """Count the elements in each state, without visiting those that have succeeded or not begun."""
        if stage is Stage.REDUCER:
            return Counter([self.state(REDUCER)] if self.run.facts.has_reducer else [])
        tally = Counter(map(self.state, self._unfinished - {REDUCER}))
        num_begun = len(self._num_attempts) - (REDUCER in self._num_attempts)
        tally[State.SUCCEEDED] = num_begun - tally.total()
        num_skipped = len(self.skipped - self._num_attempts.keys())
        tally[State.CANCELLED] += num_skipped
        num_waiting = len(self.run.elements) - num_begun - num_skipped
        tally[State.CANCELLED if self.is_cancelled else State.PENDING] += num_waiting
        return +tally

    @property
    def array_has_succeeded(self) -> bool:
        return set(self.tally()) == {State.SUCCEEDED}

    def run_state(self) -> State:
        """Return the state of the whole run. Every view of the run repeats this answer."""
        array_states = set(self.tally())
        states = array_states | set(self.tally(Stage.REDUCER))
        if states == {State.SUCCEEDED}:
            return State.SUCCEEDED
        if State.RUNNING in states:
            return State.RUNNING
        if self.is_cancelled:
            return State.CANCELLED
        array_is_over = all(state.is_final for state in array_states)
        is_halted = self.halt and all(each.stage is Stage.FINISH for each in self.working_allocations())
        if (State.FAILED in states and array_is_over) or is_halted:
            return State.FAILED
        if State.CANCELLED in array_states and array_is_over:
            return State.CANCELLED
        return State.RUNNING if self._num_attempts else State.PENDING


class PartialLedger(Ledger):
    """A supervisor's view: the entries about the whole run, its own allocation and the elements that it loads.

    It reads no other entries and lists at most three folders, so its cost hardly grows with the run.
    """

    def __init__(self, run: RunFolder, submission: int, number: int) -> None:
        self._submission, self._number = submission, number
        self._element: int | None = None
        self._listings: dict[str, set[str]] = {}
        super().__init__(run)

    def load_element(self, element: int) -> State:
        """Read the element's entries and return its state. `refresh` follows it until another is loaded."""
        self._element = element
        self.refresh()
        return self.state(element)

    def refresh(self) -> bool:
        num_seen, self._listings = len(self._seen), {}
        while self._load(Resume, self.generation + 1):
            pass
        for kinds, number in (
            ((Allocation, Submitted), self._submission),
            ((Retired, Ended), self._number),
            ((Cancel, Halt), self.generation),
        ):
            for kind in kinds:
                self._load(kind, number)
        for name in self._listings[""]:
            if name.startswith("skip."):
                self._load(Skip, *map(int, name.split(".")[1:3]))
        restart = self.count(Started)
        while self._load(Started, self._number, restart):
            restart += 1
        if (element := self._element) is not None:
            attempt = max(0, self.num_attempts(element) - 1)
            while self._load(Claim, element, attempt) and self._load(Outcome, element, attempt):
                attempt += 1
        return len(self._seen) > num_seen

    def _load(self, kind: type[Entry], *key: int) -> bool:
        if (name := name_of(kind, key)) not in self._seen:
            shard, _, file = name.rpartition("/")
            if self._is_listed(shard, file) and (entry := self._read(kind, name)):
                self._index(name, entry)
        return name in self._seen

    def _is_listed(self, shard: str, name: str) -> bool:
        if shard and not self._is_listed("", shard):
            return False
        if shard not in self._listings:
            self._listings[shard] = set(names_in(self.run.ledger / shard))
        return name in self._listings[shard]


def shard_of(kind: type[Entry], number: int) -> str:
    """Return the subfolder for entries of `kind` about the element or allocation `number`."""
    return f"{_SHARDED[kind]}-{number // _SHARD_SIZE:03}" if number >= 0 else "reducer"


def name_of(kind: type[Entry], key: tuple[Any, ...]) -> str:
    name = ".".join([kind.__name__.lower(), *map(str, key), "json"])
    return f"{shard_of(kind, key[0])}/{name}" if kind in _SHARDED else name


def is_superseded(run: RunFolder, element: int, attempt: int) -> bool:
    """True if the attempt must stop writing, because its claim is closed or the run folder is gone.

    The claim of a live attempt is closed if it was declared lost, as when its node was frozen. Every rank asks
    this often, so a cached answer must do. It has expired by the time that a frozen node wakes.
    """
    return run.is_gone or os.path.exists(run.ledger / name_of(Outcome, (element, attempt)))


def read_entry(run: RunFolder, kind: type[E], *key: object) -> E | None:
    """Read one entry without listing the ledger. On NFS, one that another host has just made may not show yet."""
    with suppress(FileNotFoundError):
        return kind.from_json(read_json(run.ledger / name_of(kind, key)))
    return None


def time_of(run: RunFolder, kind: type[Entry], *key: object) -> float:
    """Return when an entry was written, by the clock of the file server, or 0 if it was not."""
    with suppress(FileNotFoundError):
        return (run.ledger / name_of(kind, key)).stat().st_mtime
    return 0
