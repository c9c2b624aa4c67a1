"""Which of the places that a run names it has changed. The times of the files tell, whatever wrote them."""

import heapq
import math
import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path

from rank_runtime.record.binding import job_of, moved
from rank_runtime.record.entries import Outcome
from rank_runtime.record.files import digest_of_file, read_json, stamped, unstamped, write_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger
from tasks.outside import places

MOST_FILES = 50_000
"""For each place. Folders are searched newest first, and a new file makes its folder new."""
_MOST_FILES_NAMED_IN_CODE = 2_000
_MOST_BYTES_TO_DIGEST = 1 << 30
_CLOCK_SKEW_S = 2
_FRESH_FOR_S = 120


@dataclass(frozen=True)
class Output:
    place: str
    """As the config names it."""
    path: str
    """Where that was for this run."""
    files: dict[str, list[int]] = field(default_factory=dict)
    """Size and time of those that the run wrote, by what follows `path` in theirs."""
    folders: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)
    changed_later: list[str] = field(default_factory=list)
    """Where the record has no list of its own, any of these may have been the run's."""
    named_in: str | None = None
    """The file of the snapshot, if the config does not name it."""
    was_absent: bool = False
    """At the launch, as far as that is known."""

    def intact(self, name: str) -> Path | None:
        """The file, if it is still as the run left it."""
        with suppress(OSError):
            found = os.stat(self.path + name)
            if [found.st_size, found.st_mtime_ns] == self.files[name]:
                return Path(self.path + name)
        return None


@dataclass(frozen=True)
class Outside:
    outputs: list[Output]
    too_large: list[str]
    """Places that were searched only in part, and seem to be inputs."""


def end_of(run: RunFolder) -> float:
    ledger = Ledger(run)
    return (
        max((each.time for each in ledger.all(Outcome)), default=0) if not ledger.open_claims() else math.inf
    )


def note_absent_places(run: RunFolder) -> None:
    """At the launch. Code may refuse to start where its folder exists, or expect that it does."""
    own_places = run.facts.rerun.own_places if run.facts.rerun else {}
    paths = {place: str(places.real_path(moved(place, own_places))) for place in places.in_config(run)}
    if absent := [place for place, path in paths.items() if not next(walk(path), None)]:
        write_json(run.absent_places_file, absent)


def note_outputs(run: RunFolder) -> None:
    """When a run ends, before another can write to the same places."""
    if not run.facts.is_live and _noted(run, end_of(run)) is None:
        with suppress(OSError):  # They are then looked for when they are needed.
            end = end_of(run)
            # A flow that comes by long after the end must not take a later run's files for this one's.
            found = find_outputs(run, end + _CLOCK_SKEW_S, {}, is_fresh=time.time() - end < _FRESH_FOR_S)
            if end < math.inf:
                write_json(run.outside_file, stamped(asdict(found) | {"end": end}))


def outputs_of(run: RunFolder, end: float, moves: dict[str, str]) -> Outside:
    """`moves` gives the new places of inputs."""
    return _noted(run, end) or find_outputs(run, end, moves, is_fresh=False)


def _noted(run: RunFolder, end: float) -> Outside | None:
    if run.outside_file.exists():
        noted = unstamped(read_json(run.outside_file), run.outside_file)
        if not run.ledger.exists() or noted["end"] >= end:  # Else it was resumed since.
            return Outside([Output(**each) for each in noted["outputs"]], noted["too_large"])
    return None


def find_outputs(run: RunFolder, end: float, moves: dict[str, str], *, is_fresh: bool) -> Outside:
    own_places = run.facts.rerun.own_places if run.facts.rerun else {}
    in_config = places.in_config(run)
    real = [places.real_path(place) for place in in_config]
    in_code = {
        place: name
        for place, name in places.in_code(run).items()
        if not any(map(places.real_path(place).is_relative_to, real))
    }
    shared = job_of(run.config).verify.shared_paths
    absent = read_json(run.absent_places_file) if run.absent_places_file.exists() else []
    outside, budget = Outside([], []), _MOST_BYTES_TO_DIGEST
    for place in (place for place in [*in_config, *in_code] if not is_shared(place, shared)):
        path = str(places.real_path(moved(moved(place, moves), own_places)))
        limit = _MOST_FILES_NAMED_IN_CODE if place in in_code else MOST_FILES
        entries = list(islice(walk(path), limit + 1))
        changed = {name: found for name, found in entries if found.st_mtime >= run.facts.created}
        ours = {name: found for name, found in changed.items() if found.st_mtime <= end}
        files = {name: [found.st_size, found.st_mtime_ns] for name, found in ours.items() if _is_file(found)}
        later = [] if is_fresh or place in in_code else [name for name in changed if name not in ours]
        # A rerun may not get as far as its original, and its own rerun must still stay away.
        is_redirected = moved(place, own_places) != place
        if files or (place not in in_code and (ours or later or is_redirected)):
            budget -= sum(size for size, _ in files.values())
            digests = _digests(path, files) if is_fresh and budget >= 0 else {}
            later = [name for name in later if _is_file(changed[name])]
            folders = [name for name, found in changed.items() if stat.S_ISDIR(found.st_mode)]
            output = Output(place, path, files, folders, digests, later, in_code.get(place), place in absent)
            outside.outputs.append(output)
        elif len(entries) > limit and place not in in_code:
            outside.too_large.append(place)
    return outside


def is_shared(place: str, shared_paths: list[str]) -> bool:
    """The user has said that runs may share it."""
    return any(map(places.real_path(place).is_relative_to, map(places.real_path, shared_paths)))


def _is_file(found: os.stat_result) -> bool:
    return stat.S_ISREG(found.st_mode)


def _digests(path: str, names: dict[str, list[int]]) -> dict[str, str]:
    return {name: digest_of_file(Path(path + name)) for name in names if os.access(path + name, os.R_OK)}


def walk(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """Files and folders, by what follows `path` in theirs. Links are followed, and run folders left out.

    A path that does not exist may be a prefix, as `/out/model` is of `/out/model.pt`.
    """
    parent, prefix = os.path.split(path)
    is_prefix = not os.path.exists(path) and parent != "/"
    waiting = (
        [each for each in _entries(parent) if os.path.basename(each).startswith(prefix)]
        if is_prefix
        else [path]
    )
    folders: list[tuple[float, str]] = []
    seen = set()
    while waiting or folders:
        for each in waiting or _entries(heapq.heappop(folders)[1]):
            with suppress(OSError):
                found = os.stat(each)
                if stat.S_ISDIR(found.st_mode):
                    if (found.st_dev, found.st_ino) in seen or _is_no_output(each):
                        continue
                    seen.add((found.st_dev, found.st_ino))
                    heapq.heappush(folders, (-found.st_mtime, each))
                yield each.removeprefix(path), found
        waiting = []


def _entries(folder: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from (entry.path for entry in entries)


def _is_no_output(folder: str) -> bool:
    is_run = os.path.exists(os.path.join(folder, "run.json")) and os.path.isdir(
        os.path.join(folder, "ledger")
    )
    return is_run or os.path.basename(folder) in ("__pycache__", ".git")
