"""Comparing the files of two runs by their content."""

import filecmp
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from prefect_reprise.tasks.models.verdict import Divergence
from prefect_reprise.tasks.verify.comparison import Comparison, Mismatch, only_in
from prefect_reprise.tasks.verify.file_contents import holds_weights, parts_of
from rank_runtime.outputs import contents
from rank_runtime.record.folder import RunFolder
from rank_runtime.secrets import mask, unmistakable_secrets

_LARGE_BYTES = 256 << 20
Files = dict[str, Path]


@dataclass(frozen=True)
class FilePair:
    """The same file in both runs. A side is None if that run does not have it."""

    name: str
    before: Path | None
    after: Path | None

    @cached_property
    def holds_weights(self) -> bool:
        return holds_weights(self.after or self.before or Path())


def by_relative_name(base: Path, paths: Iterable[Path], prefix: str = "") -> Files:
    return {prefix + str(path.relative_to(base)): path for path in paths}


def compare_own_files(before: RunFolder, after: RunFolder, element: int, comparison: Comparison) -> None:
    """Compare what the element has written to its working folder and to `job.metadata.checkpoint_dir`."""
    saved = (
        by_relative_name(
            run.checkpoints(element).runner, contents.runner_checkpoints(run, element), "checkpoint_dir/"
        )
        for run in (before, after)
    )
    has_unpaired_weights = False
    for pair in pair_up(comparison, *saved):
        if pair.before and pair.after:
            compare_pair(pair, element, comparison)
        elif not comparison.ignores(pair.name, is_weight=pair.holds_weights):
            has_unpaired_weights |= pair.holds_weights
            # When a run saves, and which saves it keeps, may depend on the clock and on interruptions.
            comparison.add_unseen(f"{pair.name}, since {only_in(is_first=bool(pair.before)).detail}")
    outputs = (by_relative_name(run.work(element), contents.outputs(run, element)) for run in (before, after))
    for pair in pair_up(comparison, *outputs):
        compare_pair(pair, element, comparison)
    if has_unpaired_weights:
        comparison.elements_with_unpaired_weights.add(element)


def pair_up(comparison: Comparison, old: Files, new: Files) -> list[FilePair]:
    """Pair two runs' files by name, and return those that hold weights first.

    Of the files left over, those whose names differ only in a timestamp or a run id are paired, newest with
    newest.
    """
    normalizer = comparison.normalizer
    pairs = [FilePair(name, old[name], new[name]) for name in old.keys() & new.keys()]
    left: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, (files, others) in enumerate(((old, new), (new, old))):
        for name in sorted(files.keys() - others.keys()):
            normalized = normalizer.apply(name, is_first=not side)
            left[normalizer.without_timestamps(normalized, is_first=not side)][side].append(name)
    for pattern, (firsts, seconds) in left.items():
        while firsts and seconds:
            first, second = firsts.pop(), seconds.pop()
            if "<time>" in pattern:
                comparison.ignored["the time in a name"].add(pattern)
                timestamps = (
                    normalizer.timestamps_in(first, is_first=True),
                    normalizer.timestamps_in(second, is_first=False),
                )
                for one, other in zip(*timestamps, strict=False):
                    normalizer.add(one[0], other[0])
            pairs.append(FilePair(first, old[first], new[second]))
        pairs += [
            *(FilePair(name, old[name], None) for name in firsts),
            *(FilePair(name, None, new[name]) for name in seconds),
        ]
    return sorted(pairs, key=lambda pair: (not pair.holds_weights, pair.name))


def compare_pair(pair: FilePair, element: int | None, comparison: Comparison) -> bool:
    """Compare two files, and record the differences. Returns True if there was content to compare."""
    name, may_be_weights = pair.name, pair.holds_weights
    if comparison.ignores(name, is_weight=may_be_weights):
        return False
    mismatches: list[tuple[str, Mismatch, bool]] = []
    if not pair.before or not pair.after:
        mismatches, is_evidence = [(name, only_in(is_first=bool(pair.before)), False)], False
    elif filecmp.cmp(pair.before, pair.after, shallow=False):
        is_evidence = pair.before.stat().st_size > 0
    elif pair.before.stat().st_size > _LARGE_BYTES and any(
        each.is_trained_state for each in comparison.differences
    ):
        mismatches, is_evidence = [(name, Mismatch("its bytes differ, and it was not opened"), False)], True
    else:
        old, new = (
            _parts(pair, pair.before, comparison, is_first=True),
            _parts(pair, pair.after, comparison, is_first=False),
        )
        mismatches, is_evidence = (
            list(_mismatches(old, new, comparison, may_be_weights=may_be_weights)),
            bool(old),
        )
    comparison.count("files", element, is_evidence, is_trained_state=may_be_weights)
    comparison.differences += (
        Divergence(part, "file", mismatch.detail, mismatch.size, element, is_trained_state=is_weight)
        for part, mismatch, is_weight in mismatches
    )
    return is_evidence


def _is_weight(part: Any, *, may_be_weights: bool) -> bool:
    return isinstance(part, np.ndarray) or (may_be_weights and isinstance(part, bytes))


def _parts(pair: FilePair, path: Path, comparison: Comparison, *, is_first: bool) -> dict[str, Any]:
    name, normalizer = pair.name, comparison.normalizer
    data = mask(path.read_bytes(), unmistakable_secrets())  # A record from S3 has it so.
    if name.endswith(".log"):
        comparison.ignored["the times in a log"].add(name)
        text = normalizer.apply(data.decode(errors="surrogateescape"), is_first=is_first)
        data = normalizer.without_timestamps(text, is_first=is_first).encode(errors="surrogateescape")
    parts = parts_of(name, data).items()
    named_parts = (
        (name + normalizer.apply(key.removeprefix(name), is_first=is_first), part) for key, part in parts
    )
    return {
        key: part
        for key, part in named_parts
        if not comparison.ignores(key, is_weight=_is_weight(part, may_be_weights=pair.holds_weights))
    }


def _mismatches(
    old: dict[str, Any], new: dict[str, Any], comparison: Comparison, *, may_be_weights: bool
) -> Iterator[tuple[str, Mismatch, bool]]:
    for key in old | new:
        mismatch = (
            comparison.mismatch(old[key], new[key])
            if key in old and key in new
            else only_in(is_first=key in old)
        )
        if mismatch:
            yield key, mismatch, _is_weight(old.get(key, new.get(key)), may_be_weights=may_be_weights)
