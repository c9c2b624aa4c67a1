"""Comparing the files that any element may have written: the results, and the outputs outside the run folder."""

import re
from collections.abc import Iterator
from pathlib import Path

from prefect_reprise.tasks.outputs.outputs import MAX_FILES, OutputLocation, OutputScan
from prefect_reprise.tasks.status.values import value_at, varying_paths
from prefect_reprise.tasks.verify.comparison import Comparison
from prefect_reprise.tasks.verify.files import FilePair, by_relative_name, compare_pair, pair_up
from rank_runtime.record import contents
from rank_runtime.record.entries import Claim
from rank_runtime.record.files import digest_of_file
from rank_runtime.record.folder import REDUCER, RunFolder
from rank_runtime.record.ledger import Ledger

_MAX_APPENDED_FILE = 256 << 20


class FileAttribution:
    """Works out which element wrote a shared file, so that the file counts as evidence for that element.

    It is the only element that was running when the file was written, or else the one that the file's name
    identifies.
    """

    def __init__(self, run: RunFolder, comparison: Comparison) -> None:
        self._run, self._comparison = run, comparison
        self._is_needed = bool(set(run.elements) - comparison.elements_with_evidence)
        self._spans: dict[int, tuple[float, float]] = {}
        if self._is_needed and run.ledger.exists():  # A record fetched from S3 has no ledger.
            ledger = Ledger(run)
            for element in run.elements_and_reducer:
                if (first := ledger.get(Claim, element, 0)) and (outcomes := ledger.outcomes(element)):
                    self._spans[element] = first.time, outcomes[-1].time

    def attribute(self, name: str, written_at: float) -> None:
        if not self._is_needed:
            return
        running = [element for element, (start, end) in self._spans.items() if start <= written_at <= end]
        candidates = running or list(self._run.elements)
        if len(candidates) > 1:
            name = name.replace(self._run.facts.run_id, "") if len(self._run.facts.run_id) > 3 else name
            candidates = self._by_values(name, candidates) or self._by_index(name, candidates)
        if len(candidates) == 1:
            self._comparison.elements_with_evidence.add(candidates[0])

    def _by_values(self, name: str, candidates: list[int]) -> list[int]:
        paths = [path for path in varying_paths(self._run) if path != ("job", "tags")]

        def is_named(element: int) -> bool:
            config = self._run.configs.of(element)
            words = (re.escape(value_at(config, path).rpartition("/")[2]) for path in paths)
            return all(re.search(rf"(?<![\d.]){word}(?!\.?\d)", name) for word in words)

        return (
            [element for element in candidates if element != REDUCER and is_named(element)] if paths else []
        )

    def _by_index(self, name: str, candidates: list[int]) -> list[int]:
        return [
            number
            for number in map(int, re.findall(r"(?<![\d.])\d{1,9}(?!\.?\d)", name))
            if number in candidates
        ][:1]


def pair_up_outputs(before: OutputScan, after: OutputScan) -> Iterator[tuple[OutputLocation, OutputLocation]]:
    """Pair two runs' outside outputs by the path in their configs, and the remaining ones by their order."""
    old, new = ({each.place: each for each in outside.outputs} for outside in (before, after))
    yield from ((old[place], new[place]) for place in old if place in new)
    firsts, seconds = (
        [each for place, each in one.items() if place not in other] for one, other in ((old, new), (new, old))
    )
    if len(firsts) == len(seconds):
        yield from zip(firsts, seconds, strict=True)
    else:
        yield from ((each, OutputLocation(each.place, each.path)) for each in firsts)
        yield from ((OutputLocation(each.place, each.path), each) for each in seconds)


def compare_shared_files(
    before: RunFolder, after: RunFolder, outsides: tuple[OutputScan, OutputScan], comparison: Comparison
) -> None:
    # Attribution needs a ledger and the files' times, which a record fetched from S3 does not have.
    timed_run = before if before.ledger.exists() and not after.ledger.exists() else after
    attribution = FileAttribution(timed_run, comparison)
    for pair in pair_up(
        comparison, *(by_relative_name(run.root, contents.results(run)) for run in (before, after))
    ):
        if compare_pair(pair, None, comparison) and (
            path := pair.after if timed_run is after else pair.before
        ):
            attribution.attribute(str(path.relative_to(timed_run.root)), path.stat().st_mtime)
    done: set[Path] = set()  # One place may lie within another.
    for old, new in pair_up_outputs(*outsides):
        output = new if timed_run is after else old
        for name in _compare_outputs(old, new, done, comparison, of_first=output is old):
            attribution.attribute(Path(output.path).name + name, output.files[name][1] / 1e9)
    for place in {*outsides[0].too_large, *outsides[1].too_large}:
        comparison.add_unseen(f"whether a run wrote to {place}, beyond its newest {MAX_FILES:,} files")


def _compare_outputs(
    old: OutputLocation, new: OutputLocation, done: set[Path], comparison: Comparison, *, of_first: bool
) -> Iterator[str]:
    """Compare the files of one outside output, and yield the names of those that had content to compare."""
    label = old.place
    files = ({label + name: Path(each.path + name) for name in each.files} for each in (old, new))
    pairs = [
        pair
        for pair in pair_up(comparison, *files)
        if not done & {pair.before, pair.after}
        and not comparison.ignores(pair.name, is_weight=pair.holds_weights)
    ]
    done |= {path for pair in pairs for path in (pair.before, pair.after) if path}
    unpaired = [pair for pair in pairs if not pair.before or not pair.after]
    for pair in unpaired:
        name = pair.name.removeprefix(label)
        owner, other = (old, new) if pair.before else (new, old)
        if name in other.changed_later:
            text = f"{old.place}{name}, which has been overwritten since"
            comparison.add_unseen(text, blocks_identical=True, is_trained_state=pair.holds_weights)
        elif len({bool(each.before) for each in unpaired}) > 1 or (owner.is_private and other.files):
            compare_pair(pair, None, comparison)
        else:  # Some other program may have written it meanwhile.
            text = f"{old.place}{name}, which was written while only one of the runs ran"
            matters = pair.holds_weights or (
                len(unpaired) == len(pairs) and not comparison.elements_with_weights
            )
            comparison.add_unseen(text, blocks_identical=matters, is_trained_state=pair.holds_weights)
    for pair in (pair for pair in pairs if pair.before and pair.after):
        first, second = str(pair.before).removeprefix(old.path), str(pair.after).removeprefix(new.path)
        if _compare_output(pair, (old, first), (new, second), comparison):
            yield first if of_first else second


def _was_appended_to(pair: FilePair, old: OutputLocation, new: OutputLocation) -> bool:
    """True if the original appended to a file of earlier runs what the rerun, which starts without it, wrote."""
    if not pair.before or not pair.after or old.is_private or not new.is_private:
        return False
    if not 0 < pair.after.stat().st_size < pair.before.stat().st_size < _MAX_APPENDED_FILE:
        return False
    return pair.before.read_bytes().endswith(b"\n" + pair.after.read_bytes())


def _compare_output(
    pair: FilePair,
    first: tuple[OutputLocation, str],
    second: tuple[OutputLocation, str],
    comparison: Comparison,
) -> bool:
    """Compare one outside file, by its recorded digest if it has changed since. Returns True if it is evidence."""
    if pair.before != pair.after and OutputLocation.intact(*first) and OutputLocation.intact(*second):
        if _was_appended_to(pair, first[0], second[0]):
            comparison.ignored["what a file held before the run"].add(pair.name)
            return False
        return compare_pair(pair, None, comparison)
    digests = {
        output.digests.get(name) or ((path := output.intact(name)) and digest_of_file(path))
        for output, name in (first, second)
    }
    output, name = first
    is_one_file = pair.before == pair.after and output.files[name] == second[0].files[second[1]]
    if len(digests) > 1 or None in digests or is_one_file:
        text = f"{output.place}{name}, which has been overwritten or removed since"
        comparison.add_unseen(text, blocks_identical=True, is_trained_state=pair.holds_weights)
        return False
    is_evidence = output.files[name][0] > 0
    comparison.count("files", None, is_evidence, is_trained_state=pair.holds_weights)
    return is_evidence
