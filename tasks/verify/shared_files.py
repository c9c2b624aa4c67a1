"""Comparing the files that any element may have written: the results, and the outputs outside the run folder."""

import filecmp
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prefect_reprise.tasks.models.verdict import Divergence
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.earlier_files import changed_paths
from prefect_reprise.tasks.verify.comparison import Comparison
from prefect_reprise.tasks.verify.files import FilePair, compare_pair, pair_up
from prefect_reprise.tasks.verify.normalize import Normalizer
from rank_runtime.config.paths import remap_paths
from rank_runtime.fence.places import shared_places
from rank_runtime.outputs.journal import OUTSIDE, Event, Kind, is_within, names_of, place_of, read_events
from rank_runtime.outputs.written import Output, all_outputs
from rank_runtime.record.files import digest_of_file, files_under
from rank_runtime.record.folder import RunFolder
from rank_runtime.secrets import is_secret_file

_MAX_APPENDED_FILE = 256 << 20


@dataclass(frozen=True)
class _Match:
    """One file in both runs. A side is None if that run has not written it."""

    files: FilePair
    before: Output | None
    after: Output | None

    @property
    def element(self) -> int | None:
        return next(
            (each.element for each in (self.after, self.before) if each and each.element is not None), None
        )


def add_changed_paths(before: RunFolder, after: RunFolder, normalizer: Normalizer) -> None:
    """Let a path in one run's config stand for the path that the other has under the same key."""
    for old, new in changed_paths(before.configs, after.configs):
        if os.path.isabs(old):
            normalizer.add(old.rstrip("/"), new.rstrip("/"))
            normalizer.add(os.path.realpath(old), os.path.realpath(new))
    for place in before.facts.own_places | after.facts.own_places:
        normalizer.add(*(remap_paths(place, run.facts.own_places) for run in (before, after)))


def compare_shared_files(
    first: Record, second: Record, shared_paths: list[str], comparison: Comparison
) -> None:
    runs = first.folder, second.folder
    events = [event for run in runs for event in read_events(run, *run.elements_and_reducer)]
    shared = {OUTSIDE + place for run in runs for place in shared_places(run, shared_paths)}
    temporary = set(names_of(Kind.TEMPORARY, events))
    old, new = ([each for each in _outputs_of(run) if not is_within(each.name, shared)] for run in runs)
    for output in (each for each in (*old, *new) if is_within(each.name, temporary)):
        comparison.add_unseen(f"{output.label}, which is a temporary file in one run")
    old, new = ([each for each in side if not is_within(each.name, temporary)] for side in (old, new))
    done: dict[tuple[Path | None, Path | None], bool] = {}
    for match in sorted(_matches(old, new, comparison), key=lambda match: not match.files.holds_weights):
        if (paths := (match.files.before, match.files.after)) not in done or not all(paths):
            done[paths] = _compare(match, first, second, comparison)
        is_alone = len(second.folder.elements_and_reducer) == 1
        if done[paths] and (match.element is not None or is_alone):
            comparison.elements_with_evidence.add(
                second.folder.elements[0] if is_alone else match.element or 0
            )
    add_unseen_writes(events, comparison)


def add_unseen_writes(events: list[Event], comparison: Comparison) -> None:
    """Say which writes the journals cannot have."""
    for name in names_of(Kind.REFUSED, events):
        text = f"{place_of(name) or name}, since the write there was stopped. See job.verify.shared_paths"
        comparison.add_unseen(text, blocks_identical=True)
    if where := names_of(Kind.NO_KERNEL_FENCE, events):
        comparison.add_unseen(
            "what other programs and native libraries wrote outside the run folder, which the kernel could not "
            f"stop {where[0]}"
        )
    elif programs := sorted(names_of(Kind.STARTED, events)):
        comparison.add_unseen(
            f"what {', '.join(programs)} would have written outside the run folder, if anything"
        )


def _outputs_of(run: RunFolder) -> list[Output]:
    """The run's own copies include what the programs that it started have written there."""
    outputs = all_outputs(run)
    known = {each.name for each in outputs}
    for path in files_under(run.own_copies) if run.facts.is_fenced else ():
        name = f"{OUTSIDE}/{path.relative_to(run.own_copies)}"
        is_pointer = path.is_symlink() and os.readlink(path) == place_of(name)
        if name not in known and not is_pointer and not is_secret_file(name):
            outputs.append(Output(None, name, path, path.lstat().st_size, is_link=path.is_symlink()))
    return outputs


def _pair_up(old: Iterable[Output], new: Iterable[Output], comparison: Comparison) -> Iterator[_Match]:
    # A file that is gone has a path only so that it can be paired.
    sides = [{each.path or Path(os.devnull, each.name): each for each in side} for side in (old, new)]
    for pair in pair_up(comparison, *({each.label: path for path, each in side.items()} for side in sides)):
        yield _Match(pair, sides[0].get(pair.before or Path()), sides[1].get(pair.after or Path()))


def _matches(old: list[Output], new: list[Output], comparison: Comparison) -> Iterator[_Match]:
    """Pair each element's files, and then the rest by name, since whichever element comes first may write a file."""
    by_element: dict[int | None, tuple[list[Output], list[Output]]] = {None: ([], [])}
    for index, outputs in enumerate((old, new)):
        for output in outputs:
            by_element.setdefault(output.element, ([], []))[index].append(output)
    rest = by_element.pop(None)
    for own in by_element.values():
        for match in _pair_up(*own, comparison):
            if match.before and match.after:
                yield match
            else:
                rest[not match.before].extend(filter(None, [match.before, match.after]))
    names = {each.name for side in rest for each in side}
    for side, outputs in zip(rest, (old, new), strict=True):
        versions: dict[str, Path | None] = {}
        for output in (each for each in side if versions.setdefault(each.name, each.path) != each.path):
            text = f"{output.label}, of which several elements have a version, and the other run does not say whose"
            comparison.add_unseen(text, blocks_identical=True)
        side.extend(each for each in outputs if each.name in names and each.name not in versions)
    yield from _pair_up(*rest, comparison)


def _compare(match: _Match, first: Record, second: Record, comparison: Comparison) -> bool:
    """Record how the two files differ. Returns True if they are evidence."""
    files, old, new = match.files, match.before, match.after
    element = match.element if len(second.folder.elements) > 1 else None
    if comparison.ignores(files.name, is_weight=files.holds_weights):
        return False
    if any(each.is_link for each in (old, new) if each):
        _compare_links(match, element, first.folder, second.folder, comparison)
        return False
    if old and new and not (old.path and new.path):
        digests = {each.digest or (each.path and digest_of_file(each.path)) for each in (old, new)}
        if len(digests) == 1 and None not in digests:
            comparison.count("files", element, old.size > 0, is_trained_state=files.holds_weights)
            return old.size > 0
        return _cannot_compare(files, "which has been overwritten or removed since", comparison)
    if (only := None if old and new else old or new) and place_of(only.name):
        own, other = (first, second) if old else (second, first)
        if only.element is None and not own.folder.facts.has_journals:  # Anybody may have written it.
            matters = files.holds_weights or not comparison.elements_with_weights
            text = f"{files.name}, which was written while only one of the runs ran"
            comparison.add_unseen(text, blocks_identical=matters, is_trained_state=files.holds_weights)
            return False
        if not other.folder.facts.has_journals or (only.element is None and not other.folder.facts.is_fenced):
            return _compare_with_its_place(only, files, own, other, element, comparison)
    if not first.folder.facts.has_journals and _was_appended_to(files, comparison):
        return False
    return compare_pair(files, element, comparison)


def _cannot_compare(files: FilePair, why: str, comparison: Comparison) -> bool:
    comparison.add_unseen(f"{files.name}, {why}", blocks_identical=True, is_trained_state=files.holds_weights)
    return False


def _compare_links(
    match: _Match, element: int | None, before: RunFolder, after: RunFolder, comparison: Comparison
) -> None:
    """A record on S3 has no links, and one without a journal has only some."""
    if all(run.facts.has_journals and run.ledger.exists() for run in (before, after)):
        old, new = (
            os.readlink(each.path) if each and each.path and each.is_link else None
            for each in (match.before, match.after)
        )
        is_gone = any(each and not each.path for each in (match.before, match.after))
        if not is_gone and comparison.mismatch(old, new):
            detail = f"it is a link to {old or 'nothing'} in the first run, and to {new or 'nothing'} in the second"
            comparison.differences.append(Divergence(match.files.name, "file", detail, element=element))


def _compare_with_its_place(
    output: Output, files: FilePair, own: Record, other: Record, element: int | None, comparison: Comparison
) -> bool:
    """The `other` run may have written the file unseen. It is taken for that run's if it dates from its time."""
    facts = other.folder.facts
    place = Path(output.label.replace(own.folder.facts.run_id, facts.run_id))
    with suppress(OSError):
        if output.path and output.path != place and facts.created <= place.stat().st_mtime <= other.end:
            pair = FilePair(files.name, *((output.path, place) if files.before else (place, output.path)))
            return not _was_appended_to(pair, comparison) and compare_pair(pair, element, comparison)
        if output.path and output.element is None and filecmp.cmp(place, output.path, shallow=False):
            return False  # It was copied only to change its mode or its times.
    return _cannot_compare(files, "of which the other run has no record", comparison)


def _was_appended_to(pair: FilePair, comparison: Comparison) -> bool:
    """True if the first run appended to an older file what the second, which began without it, has written."""
    if not pair.before or not pair.after or not pair.name.startswith("/"):
        return False
    if not 0 < pair.after.stat().st_size < pair.before.stat().st_size < _MAX_APPENDED_FILE:
        return False
    if is_appended := pair.before.read_bytes().endswith(b"\n" + pair.after.read_bytes()):
        comparison.ignored["what a file held before the run"].add(pair.name)
    return is_appended
