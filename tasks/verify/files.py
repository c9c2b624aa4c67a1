"""Comparing the files of two runs by their content."""

import filecmp
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from prefect_reprise.tasks.verify.account import Account
from prefect_reprise.tasks.verify.file_contents import parts_of
from prefect_reprise.tasks.verify.rules import Gap, only_in
from prefect_reprise.tasks.verify.verdict import Divergence
from prefect_reprise.tasks.verify.weights import holds_weights
from rank_runtime.record import contents
from rank_runtime.record.folder import RunFolder

_LARGE_BYTES = 256 << 20
Files = dict[str, Path]


@dataclass(frozen=True)
class Pair:
    name: str
    before: Path | None
    after: Path | None

    @cached_property
    def holds_weights(self) -> bool:
        return holds_weights(self.after or self.before or Path())


def named(base: Path, paths: Iterable[Path], prefix: str = "") -> Files:
    return {prefix + str(path.relative_to(base)): path for path in paths}


def compare_own_files(before: RunFolder, after: RunFolder, element: int, account: Account) -> None:
    """What the element has written to its working folder and to `job.metadata.checkpoint_dir`."""
    saved = (
        named(run.checkpoints(element).runner, contents.runner_checkpoints(run, element), "checkpoint_dir/")
        for run in (before, after)
    )
    has_lone_weights = False
    for pair in pair_up(account, *saved):
        if pair.before and pair.after:
            compare_pair(pair, element, account)
        elif not account.ignores(pair.name, is_weight=pair.holds_weights):
            has_lone_weights |= pair.holds_weights
            # When a run saves, and which saves it keeps, may depend on the clock and on interruptions.
            account.cannot_see(f"{pair.name}, since {only_in(is_first=bool(pair.before)).detail}")
    outputs = (named(run.work(element), contents.outputs(run, element)) for run in (before, after))
    for pair in pair_up(account, *outputs):
        compare_pair(pair, element, account)
    if has_lone_weights:
        account.with_lone_weights.add(element)


def pair_up(account: Account, old: Files, new: Files) -> list[Pair]:
    """By name. Of those that are left, the ones whose names differ only in the time of the run, newest with newest."""
    translation = account.translation
    pairs = [Pair(name, old[name], new[name]) for name in old.keys() & new.keys()]
    left: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, (files, others) in enumerate(((old, new), (new, old))):
        for name in sorted(files.keys() - others.keys()):
            translated = translation.apply(name, is_first=not side)
            left[translation.without_stamps(translated, is_first=not side)][side].append(name)
    for pattern, (firsts, seconds) in left.items():
        while firsts and seconds:
            first, second = firsts.pop(), seconds.pop()
            if "<time>" in pattern:
                account.ignored["the time in a name"].add(pattern)
                stamps = (
                    translation.stamps_in(first, is_first=True),
                    translation.stamps_in(second, is_first=False),
                )
                for one, other in zip(*stamps, strict=False):
                    translation.add(one[0], other[0])
            pairs.append(Pair(first, old[first], new[second]))
        pairs += [
            *(Pair(name, old[name], None) for name in firsts),
            *(Pair(name, None, new[name]) for name in seconds),
        ]
    return sorted(pairs, key=lambda pair: (not pair.holds_weights, pair.name))


def compare_pair(pair: Pair, element: int | None, account: Account) -> bool:
    """Returns whether it was evidence of anything."""
    name, may_be_weights = pair.name, pair.holds_weights
    if account.ignores(name, is_weight=may_be_weights):
        return False
    gaps: list[tuple[str, Gap, bool]] = []
    if not pair.before or not pair.after:
        gaps, is_evidence = [(name, only_in(is_first=bool(pair.before)), False)], False
    elif filecmp.cmp(pair.before, pair.after, shallow=False):
        is_evidence = pair.before.stat().st_size > 0
    elif pair.before.stat().st_size > _LARGE_BYTES and any(
        each.is_trained_state for each in account.differences
    ):
        gaps, is_evidence = [(name, Gap("its bytes differ, and it was not opened"), False)], True
    else:
        old, new = (
            _parts(pair, pair.before, account, is_first=True),
            _parts(pair, pair.after, account, is_first=False),
        )
        gaps, is_evidence = list(_gaps(old, new, account, may_be_weights=may_be_weights)), bool(old)
    account.count("files", element, is_evidence, is_trained_state=may_be_weights)
    account.differences += (
        Divergence(part, "file", gap.detail, gap.size, element, is_trained_state=is_weight)
        for part, gap, is_weight in gaps
    )
    return is_evidence


def _is_weight(part: Any, *, may_be_weights: bool) -> bool:
    return isinstance(part, np.ndarray) or (may_be_weights and isinstance(part, bytes))


def _parts(pair: Pair, path: Path, account: Account, *, is_first: bool) -> dict[str, Any]:
    name, data, translation = pair.name, path.read_bytes(), account.translation
    if name.endswith(".log"):
        account.ignored["the times in a log"].add(name)
        text = translation.apply(data.decode(errors="surrogateescape"), is_first=is_first)
        data = translation.without_stamps(text, is_first=is_first).encode(errors="surrogateescape")
    parts = parts_of(name, data).items()
    named_parts = (
        (name + translation.apply(key.removeprefix(name), is_first=is_first), part) for key, part in parts
    )
    return {
        key: part
        for key, part in named_parts
        if not account.ignores(key, is_weight=_is_weight(part, may_be_weights=pair.holds_weights))
    }


def _gaps(
    old: dict[str, Any], new: dict[str, Any], account: Account, *, may_be_weights: bool
) -> Iterator[tuple[str, Gap, bool]]:
    for key in old | new:
        gap = account.gap(old[key], new[key]) if key in old and key in new else only_in(is_first=key in old)
        if gap:
            yield key, gap, _is_weight(old.get(key, new.get(key)), may_be_weights=may_be_weights)
