"""What a run has written where its elements could meet: in its results, and outside its folder."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rank_runtime.outputs import dump
from rank_runtime.outputs.journal import OUTSIDE, WRITES, Event, Kind, by_name, place_of, read_events
from rank_runtime.record.files import (
    DRAFT_PREFIX,
    check_version,
    digest_of_file,
    files_under,
    is_listed,
    read_json,
    version_of,
    with_version,
    write_json,
)
from rank_runtime.record.folder import RunFolder
from rank_runtime.secrets import is_secret_file

_MAX_BYTES_TO_DIGEST = 1 << 30


@dataclass(frozen=True)
class Output:
    """A file or a link that a run has written."""

    element: int | None
    """None if it was found, and no element was seen to write it."""
    name: str
    path: Path | None
    """Where it lies now. None if it has been changed or deleted since its element succeeded."""
    size: int
    digest: str | None = None
    was_replaced: bool = True
    """False if the element has only added to the file, or changed a part."""
    is_link: bool = False

    @property
    def label(self) -> str:
        """The name for people, which for a file outside the run folder is the path that the code gave."""
        return place_of(self.name) or self.name


def written_by(run: RunFolder, element: int) -> list[Output]:
    """Return the outputs that the element's journal names."""
    if not (groups := by_name(read_events(run, element))):
        return []
    seal = run.outputs_file(element)
    sealed = check_version(read_json(seal), seal)["files"] if is_listed(seal) else None
    outputs = []
    for name, events in groups.items():
        was_replaced = any(event.kind is Kind.REPLACED for event in events)
        places = _places_of(run, element, name)
        if sealed is not None and place_of(name):
            if left := sealed.get(name):
                intact = next((each for each in places if _is_intact(run, each, left)), None)
                size, digest = left["version"][0], left["digest"]
                outputs.append(Output(element, name, intact, size, digest, was_replaced, left["is_link"]))
        elif (path := next(filter(os.path.lexists, places), None)) and _was_written(path, events):
            with suppress(FileNotFoundError):
                outputs.append(
                    Output(element, name, path, path.lstat().st_size, None, was_replaced, path.is_symlink())
                )
    return outputs


def _places_of(run: RunFolder, element: int, name: str) -> list[Path]:
    """Return where the element's file may lie, likeliest first."""
    places = [run.kept(element) / name, run.root / name]
    if place := place_of(name):
        is_own = run.facts.is_fenced or not run.ledger.exists()  # A record from S3 has no ledger.
        places.insert(1, Path(f"{run.own_copies}{place}" if is_own else place))
    return places


def _was_written(path: Path, events: list[Event]) -> bool:
    kinds = {event.kind for event in events}
    with suppress(OSError):
        found = path.lstat()
        is_pointer = stat.S_ISLNK(found.st_mode) and os.readlink(path) == place_of(events[0].name)
        if kinds & WRITES and not is_pointer and (stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)):
            has_changed = Kind.REPLACED in kinds or version_of(found) != (events[0].before or [])[:2]
            return has_changed and not is_secret_file(events[0].name)
    return False


def _is_intact(run: RunFolder, path: Path, left: dict[str, Any]) -> bool:
    """A copy has another time than its original, so there the content decides."""
    with suppress(OSError):
        if (version := version_of(path.lstat())) == left["version"]:
            return True
        if version[0] == left["version"][0] and not path.is_symlink():
            # A download has been checked already, and may have stars for a secret.
            is_trusted = path.is_relative_to(run.root) and not (left["digest"] and run.ledger.exists())
            return is_trusted or (left["digest"] is not None and digest_of_file(path) == left["digest"])
    return False


def seal_outputs(run: RunFolder, element: int) -> bool:
    """Record how an element that has just succeeded leaves its outside files. Returns False if it has no journal."""
    if not is_listed(run.writes(element)):
        return False
    run.outputs_file(element).unlink(missing_ok=True)
    files, budget = {}, _MAX_BYTES_TO_DIGEST
    for output in sorted(written_by(run, element), key=lambda output: output.size):
        if output.path and place_of(output.name):
            budget -= output.size
            with suppress(OSError):
                has_digest = budget >= 0 and not output.is_link
                files[output.name] = {
                    "version": version_of(output.path.lstat()),
                    "digest": digest_of_file(output.path) if has_digest else None,
                    "is_link": output.is_link,
                }
    write_json(run.outputs_file(element), with_version({"files": files}))
    return True


def sealed_times(run: RunFolder) -> dict[tuple[str, int], int]:
    """Return the modification time with which each outside file was left, by its name and its size."""
    seals = (
        read_json(path)["files"] for path in map(run.outputs_file, run.elements_and_reducer) if path.exists()
    )
    return {(name, left["version"][0]): left["version"][1] for seal in seals for name, left in seal.items()}


def shared_files(run: RunFolder) -> list[Path]:
    """Return the files and links in the results folder and the dump folder."""
    found = [*files_under(run.results), *dump.files(run)]
    return [path for path in found if not path.name.startswith(DRAFT_PREFIX)]


def all_outputs(run: RunFolder) -> list[Output]:
    """Return the outputs of all elements, and then those of which the writer is not known."""
    outputs = [output for element in run.elements_and_reducer for output in written_by(run, element)]
    # A file to which a later element has added is still the earlier one's, too.
    grown = {each.name: each for each in outputs if each.path and not each.was_replaced}
    outputs = [
        each if each.path or each.name not in grown else replace(grown[each.name], element=each.element)
        for each in outputs
    ]
    paths, names = {each.path for each in outputs}, {each.name for each in outputs}
    for path in (path for path in shared_files(run) if path not in paths):
        with suppress(FileNotFoundError):
            name = str(path.relative_to(run.root))
            outputs.append(Output(None, name, path, path.lstat().st_size, is_link=path.is_symlink()))
    return [*outputs, *(each for each in _scanned_by_format_2(run) if each.name not in names)]


def _scanned_by_format_2(run: RunFolder) -> Iterator[Output]:
    """Format 2 listed the files that had changed during a run, below the paths in its config and its code."""
    for location in scanned_locations(run):
        for suffix, version in location["files"].items():
            path, left = Path(location["path"] + suffix), {"version": version}
            left["digest"] = location["digests"].get(suffix)
            name = OUTSIDE + location["stands_for"] + suffix
            intact = next((each for each in (path, run.root / name) if _is_intact(run, each, left)), None)
            yield Output(None, name, intact, version[0], left["digest"])


def scanned_locations(run: RunFolder) -> list[dict[str, Any]]:
    """Return the entries of format 2's `outside.json`. In a rerun's, a private `path` `stands_for` the original's."""
    if not run.outside_file.exists():
        return []
    locations = check_version(read_json(run.outside_file), run.outside_file)["outputs"]
    return [
        each | {"stands_for": each["path"].removeprefix(f"{run.facts.root}/{OUTSIDE}")} for each in locations
    ]
