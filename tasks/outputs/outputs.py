"""Working out which locations a run wrote to, from the modification times of their files."""

import math
import os
import stat
import time
from collections.abc import Set
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path

from prefect_reprise.tasks.outputs import locations
from prefect_reprise.tasks.outputs.walking import FileWalker
from rank_runtime.config.paths import remap_paths
from rank_runtime.config.schema import job_of
from rank_runtime.record.entries import Claim, Outcome
from rank_runtime.record.files import check_version, digest_of_file, read_json, with_version, write_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger

MAX_FILES = 50_000
"""The most files that are scanned at one location. The newest folders come first, so new files are rarely missed."""
_MAX_FILES_NAMED_IN_CODE = 2_000
_MAX_BYTES_TO_DIGEST = 1 << 30
_CLOCK_SKEW_S = 2
_FRESH_FOR_S = 120
_EDITED_BY_HAND = (".py", ".sh", ".md", ".ipynb", ".swp", ".toml")


@dataclass(frozen=True)
class OutputLocation:
    """A location that a run wrote to, and what it wrote there. The field names are stored."""

    place: str
    """The location, as the config or the code spells it."""
    path: str
    """Its real path for this run."""
    files: dict[str, list[int]] = field(default_factory=dict)
    """The size and mtime of each file that the run wrote. `path` plus the key is the file's path."""
    folders: list[str] = field(default_factory=list)
    """The folders that were created or changed since the run began."""
    digests: dict[str, str] = field(default_factory=dict)
    """The digests of `files`, if they were scanned right after the run and are not too large."""
    changed_later: list[str] = field(default_factory=list)
    """The files that were modified after the run ended. In a late scan, the run may have written these too."""
    named_in: str | None = None
    """What names the location, if the config does not. Such a location cannot be redirected."""
    was_absent: bool = False
    """True if it is known not to have existed at launch."""
    is_private: bool = False
    """True if no other program is likely to write there."""

    def intact(self, name: str) -> Path | None:
        """Return the path of one of `files` if it is still as the run left it, else None."""
        with suppress(OSError):
            found = os.stat(self.path + name)
            if [found.st_size, found.st_mtime_ns] == self.files[name]:
                return Path(self.path + name)
        return None


@dataclass(frozen=True)
class OutputScan:
    """All that a run wrote outside its folder. The field names are stored."""

    outputs: list[OutputLocation]
    too_large: list[str]
    """The locations that had too many files to scan in full, and showed no change in those scanned."""


def end_time_of(run: RunFolder) -> float:
    """Return when the run's last attempt ended, or infinity while one is running."""
    ledger = Ledger(run)
    return (
        max((each.time for each in ledger.all(Outcome)), default=0) if not ledger.open_claims() else math.inf
    )


def record_absent_paths(run: RunFolder) -> None:
    """Record which of the config's locations do not exist yet. Call it at launch.

    A rerun must find the same, since code may refuse to start if its folder exists, or may expect that it does.
    """
    walker = FileWalker()
    paths = {location: locations.path_for(run, location) for location in locations.in_config(run)}
    if absent := [
        location
        for location, path in paths.items()
        if not os.path.exists(path) and not walker.matching_paths(path)
    ]:
        write_json(run.absent_places_file, absent)


def record_outputs(run: RunFolder) -> None:
    """Scan for the run's outputs and store the result. Call it as the run ends, before another writes there."""
    if not run.facts.is_live and _recorded_scan(run, end_time_of(run)) is None:
        with suppress(OSError):  # `outputs_of` then scans when it is called.
            end = end_time_of(run)
            # Long after the end, a later run may have written there too, so the scan is not trusted as fresh.
            found = _scan_outputs(run, end + _CLOCK_SKEW_S, {}, is_fresh=time.time() - end < _FRESH_FOR_S)
            if end < math.inf:
                write_json(run.outside_file, with_version(asdict(found) | {"end": end}))


def outputs_of(run: RunFolder, end: float, moves: dict[str, str]) -> OutputScan:
    """Return the stored scan of the run's outputs, or scan now. `moves` maps the paths of inputs that have moved."""
    return _recorded_scan(run, end) or _scan_outputs(run, end, moves, is_fresh=False)


def _recorded_scan(run: RunFolder, end: float) -> OutputScan | None:
    if run.outside_file.exists():
        recorded = check_version(read_json(run.outside_file), run.outside_file)
        if not run.ledger.exists() or recorded["end"] >= end:  # A resume makes the scan stale.
            return OutputScan([OutputLocation(**each) for each in recorded["outputs"]], recorded["too_large"])
    return None


def _scan_outputs(run: RunFolder, end: float, moves: dict[str, str], *, is_fresh: bool) -> OutputScan:
    """Scan every location that the run names. `is_fresh` says that the run has only just ended."""
    scanner, in_config = _Scanner(run, end, is_fresh), locations.in_config(run)
    shared = job_of(run.config).verify.shared_paths
    for location in (location for location in in_config if not is_shared(location, shared)):
        scanner.scan(location, locations.path_for(run, remap_paths(location, moves)))
    redirected = set(map(locations.real_path, in_config))
    # Code can write to an input without the config naming it, so inputs are scanned too.
    others = dict.fromkeys(locations.of_inputs(run), "job.inputs alone") | locations.in_code(run)
    for location, source in others.items():
        # A location in both the code and the config is usually an argument's default, which the config replaces.
        is_covered = (path := locations.real_path(location)) in redirected or (
            source.startswith("job.inputs") and not redirected.isdisjoint(path.parents)
        )
        if not is_covered and not is_shared(location, shared):
            scanner.scan(
                location, str(path), source, left_out={each for each in redirected if path in each.parents}
            )
    return scanner.found


class _Scanner:
    """Collects, in `found`, the files that were modified while a run ran."""

    def __init__(self, run: RunFolder, end: float, is_fresh: bool) -> None:
        self.found = OutputScan([], [])
        self._run, self._end, self._is_fresh = run, end, is_fresh
        # Data may be put in place while the job waits in the queue.
        claims = Ledger(run).all(Claim) if run.ledger.exists() else []
        self._start = max(run.facts.created, min((claim.time for claim in claims), default=0) - _CLOCK_SKEW_S)
        self._absent = set(read_json(run.absent_places_file) if run.absent_places_file.exists() else [])
        self._bytes_to_digest = _MAX_BYTES_TO_DIGEST
        self._walker = FileWalker()

    def scan(
        self, location: str, path: str, named_in: str | None = None, left_out: Set[Path] = frozenset()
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
        # A redirected location counts even if this rerun never wrote there, so that its own rerun is redirected.
        is_redirected = Path(path).is_relative_to(self._run.outside)
        if files or (not named_in and (folders or later or is_redirected)):
            self._bytes_to_digest -= sum(size for size, _ in files.values())
            digests = _digests(path, files) if self._is_fresh and self._bytes_to_digest >= 0 else {}
            was_absent = location in self._absent
            is_private = is_redirected or was_absent or locations.contains_run_id(location)
            self.found.outputs.append(
                OutputLocation(
                    location, path, files, folders, digests, later, named_in, was_absent, is_private
                )
            )
        elif len(entries) > limit and not named_in:
            self.found.too_large.append(location)

    def _may_be_output(self, path: Path, left_out: Set[Path]) -> bool:
        """False for the project's source files, which the user goes on editing during a run, and for `left_out`."""
        is_edit = path.is_relative_to(self._run.facts.live_root) and path.suffix in _EDITED_BY_HAND
        return not is_edit and left_out.isdisjoint([path, *path.parents])


def is_shared(location: str, shared_paths: list[str]) -> bool:
    """True if the location is within `job.verify.shared_paths`, where a rerun may write as its original did."""
    return any(map(locations.real_path(location).is_relative_to, map(locations.real_path, shared_paths)))


def _is_file(found: os.stat_result) -> bool:
    return stat.S_ISREG(found.st_mode)


def _digests(path: str, names: dict[str, list[int]]) -> dict[str, str]:
    return {name: digest_of_file(Path(path + name)) for name in names if os.access(path + name, os.R_OK)}
