"""How the files outside a run's folder looked before it ran, so that a run made from it finds them so again.

Code may refuse to start if its folder exists, or resume from a model that it finds there.
"""

import os
import stat
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from rank_runtime.fence.walk import make_folders, status_of
from rank_runtime.outputs.journal import Kind, by_name, is_within, names_of, place_of, read_events
from rank_runtime.outputs.written import scanned_locations
from rank_runtime.record.files import check_version, read_json, version_of, with_version, write_json
from rank_runtime.record.folder import RunFolder

_PYTHONS = {os.path.realpath(prefix) for prefix in (sys.prefix, sys.base_prefix)}


@dataclass
class Earlier:
    """The content of `earlier.json`: what a fenced run sees other than it is on the disk."""

    hidden: set[str] = field(default_factory=set)
    """The places that the original has made, or written anew."""
    restored: dict[str, tuple[str, int]] = field(default_factory=dict)
    """For a file that it has appended to or moved: the file that now begins with the old content, and its size."""
    folders: set[str] = field(default_factory=set)
    """The folders that it found and wrote to."""
    spans: list[tuple[float, float]] = field(default_factory=list)
    """When originals without a journal ran. A file from such a time is taken for theirs, and hidden."""
    caches: set[str] = field(default_factory=set)
    """The caches that the original's code has chosen by itself."""

    @classmethod
    def load(cls, run: RunFolder) -> Self:
        if not run.earlier_file.exists():
            return cls()
        fields = check_version(read_json(run.earlier_file), run.earlier_file)
        return cls(
            set(fields["hidden"]),
            fields["restored"],
            set(fields["folders"]),
            fields["spans"],
            set(fields["caches"]),
        )

    def add(self, original: RunFolder, end: float) -> None:
        """Undo what `original` has done, which was over at `end`."""
        if original.facts.is_fenced and original.facts.has_journals:  # It has changed nothing.
            inherited = self.load(original)
            self.hidden |= inherited.hidden
            self.restored |= inherited.restored
            self.folders |= inherited.folders
            self.spans += inherited.spans
            self.caches |= inherited.caches
            return
        if not original.ledger.exists():  # S3 only tells when the record was last repaired.
            end = read_json(original.outside_file)["end"] if original.outside_file.exists() else 0
        if not original.facts.has_journals and end:
            self.spans.append((original.facts.created, end))
        for location in scanned_locations(original):
            self.hidden |= {location["stands_for"] + suffix for suffix in location["files"]}
            self.hidden |= {location["stands_for"]} if location["was_absent"] else set()
        events = read_events(original, *original.elements_and_reducer)
        self.caches.update(names_of(Kind.CACHE, events))
        groups = {place: each for name, each in by_name(events).items() if (place := place_of(name))}
        found = {place: now for place in groups if os.path.lexists(place) and (now := status_of(place))}
        # A file keeps its inode and its time when it is moved.
        by_version = {(*version_of(now), now.st_ino): place for place, now in found.items()}
        for place, each in groups.items():
            before, kinds = each[0].before, {event.kind for event in each}
            self.folders.add(os.path.dirname(place))
            if before == []:
                self.folders.add(place)
            elif before and (moved_to := by_version.get(tuple(before))):
                self.restored |= {} if moved_to == place else {place: (moved_to, before[0])}
            elif before and kinds == {Kind.APPENDED}:
                self.restored[place] = (place, before[0])
            elif before is None or not kinds.isdisjoint({Kind.REPLACED, Kind.REMOVED}):
                self.hidden.add(place)

    def reveal(self, place: str, *, with_content: bool = False) -> None:
        """Let the run find `place`, although the original has made it or a folder above it."""
        self.hidden -= {place, *map(str, Path(place).parents)}
        if with_content:
            self.hidden = {each for each in self.hidden if not is_within(each, {place})}

    def store(self, run: RunFolder) -> None:
        """Write the file, and give the run those of the original's folders that this machine does not have."""
        fields = asdict(self) | {key: sorted(vars(self)[key]) for key in ("hidden", "folders", "caches")}
        write_json(run.earlier_file, with_version(fields))
        for folder in self.folders:
            if not is_within(folder, self.hidden) and not os.path.lexists(folder):
                make_folders(str(run.outside), folder)

    def hides(self, place: str, found: os.stat_result | None) -> bool:
        is_file = found is not None and not stat.S_ISDIR(found.st_mode)
        return place in self.hidden or (
            is_file and self.is_from_a_span(found) and not is_within(place, _PYTHONS)
        )

    def is_from_a_span(self, found: os.stat_result | None) -> bool:
        return found is not None and any(start <= found.st_mtime <= end for start, end in self.spans)

    @cached_property
    def names_by_folder(self) -> dict[str, list[str]]:
        """The names that are hidden or restored, by their folder."""
        return _by_folder([*self.hidden, *self.restored])


def _by_folder(places: Iterable[str]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for folder, _, name in (place.rpartition("/") for place in places):
        names.setdefault(folder, []).append(name)
    return names
