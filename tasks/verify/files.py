"""Comparing the files of two runs by their content."""

import filecmp
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from prefect_reprise.tasks.models.verdict import Divergence
from prefect_reprise.tasks.verify.comparison import Comparison, Mismatch, only_in
from prefect_reprise.tasks.verify.contents import trackers
from prefect_reprise.tasks.verify.contents.mapped import pieces_of_text
from prefect_reprise.tasks.verify.contents.parts import holds_weights, parts_of
from prefect_reprise.tasks.verify.contents.pickles import Parts
from prefect_reprise.tasks.verify.normalize import CHANCE, TIME
from rank_runtime.outputs import contents
from rank_runtime.record.folder import RunFolder
from rank_runtime.secrets import mask, unmistakable_secrets

_MAX_DIFFERENCES_IN_A_FILE, _MAX_UNMATCHED_PARTS = 1000, 200_000
_MAX_LOOKALIKES = 30
_LARGE_BYTES = 256 << 20
Files = dict[str, Path]


@dataclass(frozen=True)
class FilePair:
    """The same file in both runs. A side is None if that run does not have it."""

    name: str
    before: Path | None
    after: Path | None
    other_name: str | None = None
    """Its name in the second run, if that has other times or ids in it."""
    sequels: tuple[Sequence[Path], Sequence[Path]] = (), ()
    """The further files in which each side goes on."""

    def parts(self, *, is_first: bool) -> Parts:
        for path in [(self.before if is_first else self.after) or Path(), *self.sequels[not is_first]]:
            yield from parts_of(self.name, path)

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

    Of the files left over, those whose names differ only in times and ids are paired, newest with newest. Random ids
    have no order, so there the content decides.
    """
    normalizer, split = comparison.normalizer, trackers.split_by_a_resume(old, new)
    normalizer.add_chance(trackers.wandb_ids([*old, *new]))
    if split:
        comparison.add_unseen("W&B's folders, of which a run that was resumed has one for each attempt")
    old_sequels, new_sequels = trackers.joined_event_files(old, new)
    joined = {path for paths in (*old_sequels.values(), *new_sequels.values()) for path in paths}
    old, new = (
        {
            name: path
            for name, path in files.items()
            if not _is_bookkeeping(name, comparison) and name not in split and path not in joined
        }
        for files in (old, new)
    )
    pairs = [FilePair(name, old[name], new[name]) for name in old.keys() & new.keys()]
    left: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    words: dict[str, list[str]] = {}
    for side, (files, others) in enumerate(((old, new), (new, old))):
        for name in sorted(files.keys() - others.keys()):
            pattern, words[name] = normalizer.pattern_of(name, is_first=not side)
            left[pattern][side].append(name)
    # A name with a time goes first, since it may tell which ids belong together.
    for pattern, (firsts, seconds) in sorted(left.items(), key=lambda item: TIME not in item[0]):
        while firsts and seconds:
            first = firsts.pop()
            candidates = [FilePair(first, old[first], new[name]) for name in seconds[:-_MAX_LOOKALIKES:-1]]
            has_order = len(seconds) == 1 or CHANCE not in pattern or TIME in pattern
            alike = (at for at, each in enumerate(candidates) if has_order or _are_alike(each, comparison))
            second = seconds.pop(-1 - (chosen := next(alike, 0)))
            if words[first]:
                comparison.ignored["the times and ids in a name"].add(pattern)
            normalizer.pair_names(first, second)
            pairs.append(replace(candidates[chosen], other_name=second))
        pairs += [
            *(FilePair(name, old[name], None) for name in firsts),
            *(FilePair(name, None, new[name]) for name in seconds),
        ]
    pairs = [
        replace(
            each,
            sequels=(old_sequels.get(each.before or Path(), ()), new_sequels.get(each.after or Path(), ())),
        )
        for each in pairs
    ]
    return sorted(pairs, key=lambda pair: (not pair.holds_weights, pair.name))


def _is_bookkeeping(name: str, comparison: Comparison) -> bool:
    if tracker := trackers.keeper_of(name):
        comparison.ignored[f"{tracker}'s own records"].add(name.rpartition("/")[2])
    return bool(tracker)


def _are_alike(pair: FilePair, comparison: Comparison) -> bool:
    return all(path and path.is_file() for path in (pair.before, pair.after)) and not any(
        _mismatches(pair, comparison)
    )


def compare_pair(pair: FilePair, element: int | None, comparison: Comparison) -> bool:
    """Compare two files, and record the differences. Returns True if there was content to compare."""
    name, may_be_weights = pair.name, pair.holds_weights
    is_metric = bool(trackers.MLFLOW_METRIC.search(name))
    if comparison.ignores(name, is_weight=may_be_weights, is_value=is_metric):
        return False
    mismatches: list[tuple[str, Mismatch, bool]] = []
    if not pair.before or not pair.after:
        mismatches, is_evidence = [(name, only_in(is_first=bool(pair.before)), False)], False
    elif not any(pair.sequels) and filecmp.cmp(pair.before, pair.after, shallow=False):
        is_evidence = pair.before.stat().st_size > 0
    elif pair.before.stat().st_size > _LARGE_BYTES and any(
        each.is_trained_state for each in comparison.differences
    ):
        mismatches, is_evidence = [(name, Mismatch("its bytes differ, and it was not opened"), False)], True
    else:
        comparison.normalizer.pair_names(name, pair.other_name or name)
        mismatches = list(islice(_mismatches(pair, comparison), _MAX_DIFFERENCES_IN_A_FILE))
        parts = pair.parts(is_first=True)
        is_evidence = not all(_is_ignored(key, part, pair, comparison) for key, part in parts)
    comparison.count("files", element, is_evidence, is_trained_state=may_be_weights)
    comparison.differences += (
        Divergence(part, "file", mismatch.detail, mismatch.size, element, is_trained_state=is_weight)
        for part, mismatch, is_weight in mismatches
    )
    return is_evidence


def _is_weight(part: Any, pair: FilePair) -> bool:
    return isinstance(part, np.ndarray) or (pair.holds_weights and isinstance(part, bytes | memoryview))


def _is_ignored(key: str, part: Any, pair: FilePair, comparison: Comparison) -> bool:
    return comparison.ignores(key, is_weight=_is_weight(part, pair), is_value=key != pair.name)


def _parts(pair: FilePair, comparison: Comparison, *, is_first: bool) -> Parts:
    """Yield the parts of one side as they are compared. Unread bytes become their digest."""
    name, normalizer, secrets = pair.name, comparison.normalizer, unmistakable_secrets()
    if is_log := name.endswith(".log"):
        comparison.ignored["the times in a log"].add(name)
    for key, part in pair.parts(is_first=is_first):
        if isinstance(part, memoryview):
            digest = xxhash.xxh3_128()
            for piece in pieces_of_text(part):
                text = normalizer.apply(
                    mask(piece, secrets), is_first=is_first
                )  # A record from S3 is masked.
                if is_log:
                    text = normalizer.without_timestamps(text.decode("latin-1"), is_first=is_first).encode(
                        "latin-1"
                    )
                digest.update(text)
            part = digest.digest()
        elif secrets and isinstance(part, str | bytes):
            part = (
                mask(part, secrets)
                if isinstance(part, bytes)
                else os.fsdecode(mask(os.fsencode(part), secrets))
            )
        yield name + normalizer.apply(key.removeprefix(name), is_first=is_first), part


def _mismatches(pair: FilePair, comparison: Comparison) -> Iterator[tuple[str, Mismatch, bool]]:
    """Read both files side by side, and yield the first difference under each name. Few parts wait for their like."""
    waiting: tuple[dict[str, deque[Any]], ...] = {}, {}
    num_waiting, num_seen, differing = 0, dict[str, int](), set[str]()
    for both in zip_longest(*(_parts(pair, comparison, is_first=is_first) for is_first in (True, False))):
        for side, (key, part) in ((side, each) for side, each in enumerate(both) if each):
            if key in differing:
                continue
            if not (others := waiting[not side].get(key)):
                is_in_step = both[not side] and both[not side][0] == key
                if is_in_step or not _is_ignored(key, part, pair, comparison):
                    waiting[side].setdefault(key, deque()).append(part)
                    num_waiting += 1
                continue
            other, num_waiting = others.popleft(), num_waiting - 1
            if not others:
                del waiting[not side][key]
            if key in num_seen or len(num_seen) < _MAX_UNMATCHED_PARTS:
                num_seen[key] = num_seen.get(key, 0) + 1
            mismatch = comparison.mismatch(*((other, part) if side else (part, other)))
            if mismatch and not _is_ignored(key, part, pair, comparison):
                differing.add(key)
                place = f"in its entry {num_seen[key]}, " if num_seen.get(key, 0) > 1 else ""
                yield key, replace(mismatch, detail=place + mismatch.detail), _is_weight(part, pair)
        if num_waiting > _MAX_UNMATCHED_PARTS:
            break
    for side, unmatched in enumerate(waiting):
        for key, parts in unmatched.items():
            if key not in differing and not _is_ignored(key, parts[0], pair, comparison):
                more = Mismatch(f"the {'second' if side else 'first'} run has more entries")
                yield key, more if key in num_seen else only_in(is_first=not side), _is_weight(parts[0], pair)
