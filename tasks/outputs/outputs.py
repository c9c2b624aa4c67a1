"""Which of the places that a run names it has changed. The times of the files tell, whatever wrote them."""

import math
import os
import stat
import time
from collections.abc import Set
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path

from prefect_reprise.tasks.outputs import places
from prefect_reprise.tasks.outputs.walking import Walker
from rank_runtime.config.paths import remap_paths
from rank_runtime.config.schema import job_of
from rank_runtime.record.entries import Claim, Outcome
from rank_runtime.record.files import check_version, digest_of_file, read_json, with_version, write_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger

MAX_FILES = 50_000
"""For each place. Folders are searched newest first, and a new file makes its folder new."""
_MAX_FILES_NAMED_IN_CODE = 2_000
_MAX_BYTES_TO_DIGEST = 1 << 30
_CLOCK_SKEW_S = 2
_FRESH_FOR_S = 120
_EDITED_BY_HAND = (".py", ".sh", ".md", ".ipynb", ".swp", ".toml")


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
    """Where it is named, if not in the config. Then it cannot be redirected."""
    was_absent: bool = False
    """At the launch, as far as that is known."""
    is_private: bool = False
    """No other program is likely to write there."""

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


def record_absent_paths(run: RunFolder) -> None:
    """At the launch. Code may refuse to start where its folder exists, or expect that it does."""
    walker = Walker()
    paths = {place: places.path_for(run, place) for place in places.in_config(run)}
    if absent := [
        place for place, path in paths.items() if not os.path.exists(path) and not walker.tops(path)
    ]:
        write_json(run.absent_places_file, absent)


def record_outputs(run: RunFolder) -> None:
    """When a run ends, before another can write to the same places."""
    if not run.facts.is_live and _noted(run, end_of(run)) is None:
        with suppress(OSError):  # They are then looked for when they are needed.
            end = end_of(run)
            # A flow that comes by long after the end must not take a later run's files for this one's.
            found = find_outputs(run, end + _CLOCK_SKEW_S, {}, is_fresh=time.time() - end < _FRESH_FOR_S)
            if end < math.inf:
                write_json(run.outside_file, with_version(asdict(found) | {"end": end}))


def outputs_of(run: RunFolder, end: float, moves: dict[str, str]) -> Outside:
    """`moves` gives the new places of inputs."""
    return _noted(run, end) or find_outputs(run, end, moves, is_fresh=False)


def _noted(run: RunFolder, end: float) -> Outside | None:
    if run.outside_file.exists():
        noted = check_version(read_json(run.outside_file), run.outside_file)
        if not run.ledger.exists() or noted["end"] >= end:  # Else it was resumed since.
            return Outside([Output(**each) for each in noted["outputs"]], noted["too_large"])
    return None


def find_outputs(run: RunFolder, end: float, moves: dict[str, str], *, is_fresh: bool) -> Outside:
    search, in_config = _Search(run, end, is_fresh), places.in_config(run)
    shared = job_of(run.config).verify.shared_paths
    for place in (place for place in in_config if not is_shared(place, shared)):
        search.load_element(place, places.path_for(run, remap_paths(place, moves)))
    redirected = set(map(places.real_path, in_config))
    # The code may come by the path of an input in any way.
    others = dict.fromkeys(places.inputs(run), "job.inputs alone") | places.in_code(run)
    for place, source in others.items():
        # Where the code names the very same place, that is commonly the default of an argument.
        is_covered = (path := places.real_path(place)) in redirected or (
            source.startswith("job.inputs") and not redirected.isdisjoint(path.parents)
        )
        if not is_covered and not is_shared(place, shared):
            search.load_element(
                place, str(path), source, left_out={each for each in redirected if path in each.parents}
            )
    return search.found


class _Search:
    def __init__(self, run: RunFolder, end: float, is_fresh: bool) -> None:
        self.found = Outside([], [])
        self._run, self._end, self._is_fresh = run, end, is_fresh
        # Data may be put in place while the job waits in the queue.
        claims = Ledger(run).all(Claim) if run.ledger.exists() else []
        self._start = max(run.facts.created, min((claim.time for claim in claims), default=0) - _CLOCK_SKEW_S)
        self._absent = set(read_json(run.absent_places_file) if run.absent_places_file.exists() else [])
        self._bytes_to_digest = _MAX_BYTES_TO_DIGEST
        self._walker = Walker()

    def load_element(
        self, place: str, path: str, named_in: str | None = None, left_out: Set[Path] = frozenset()
    ) -> None:
        limit = _MAX_FILES_NAMED_IN_CODE if named_in else MAX_FILES
        entries = list(islice(self._walker.walk(path), limit + 1))
        changed = {
            name: found
            for name, found in entries
            if found.st_mtime >= self._start and self._may_be_output(Path(path + name), left_out)
        }
        files = {
            name: [found.st_size, found.st_mtime_ns]
            for name, found in changed.items()
            if _is_file(found) and found.st_mtime <= self._end
        }
        later = (
            []
            if self._is_fresh
            else [name for name, found in changed.items() if _is_file(found) and name not in files]
        )
        folders = [name for name, found in changed.items() if stat.S_ISDIR(found.st_mode)]
        # A rerun may not get as far as its original, and its own rerun must still stay away.
        is_redirected = Path(path).is_relative_to(self._run.outside)
        if files or (not named_in and (folders or later or is_redirected)):
            self._bytes_to_digest -= sum(size for size, _ in files.values())
            digests = _digests(path, files) if self._is_fresh and self._bytes_to_digest >= 0 else {}
            was_absent = place in self._absent
            is_private = is_redirected or was_absent or places.differs_by_run(place)
            self.found.outputs.append(
                Output(place, path, files, folders, digests, later, named_in, was_absent, is_private)
            )
        elif len(entries) > limit and not named_in:
            self.found.too_large.append(place)

    def _may_be_output(self, path: Path, left_out: Set[Path]) -> bool:
        """The user goes on working in the project while a run trains."""
        is_edit = path.is_relative_to(self._run.facts.live_root) and path.suffix in _EDITED_BY_HAND
        return not is_edit and left_out.isdisjoint([path, *path.parents])


def is_shared(place: str, shared_paths: list[str]) -> bool:
    """The user has said that runs may share it."""
    return any(map(places.real_path(place).is_relative_to, map(places.real_path, shared_paths)))


def _is_file(found: os.stat_result) -> bool:
    return stat.S_ISREG(found.st_mode)


def _digests(path: str, names: dict[str, list[int]]) -> dict[str, str]:
    return {name: digest_of_file(Path(path + name)) for name in names if os.access(path + name, os.R_OK)}
