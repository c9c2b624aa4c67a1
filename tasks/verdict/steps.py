"""Comparing what the ranks of one element logged and fingerprinted, step by step."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rank_runtime.record.folder import RunFolder
from rank_runtime.record.rows import (
    DEVICE_DIGEST_PREFIX,
    has_own_step,
    position,
    read_rows,
    without_superseded,
)
from tasks.verdict.rules import Gap, Rules, anonymous, only_in
from tasks.verdict.verdict import Divergence

# After one all-reduce every rank's tensors differ, while a rank's own values still show where it began.
_ORDER_IN_A_STEP = ("metric", "generator", "tensor", "step")
_OUTSIDE_THE_LOOP = math.inf
_ROUNDING_OF_NORMS = 1e-3
Step = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Window:
    first: int = 0
    end: float = math.inf
    is_whole: bool = True
    """Both runs went from start to finish, so what lies outside their loops counts too."""
    has_every_step: bool = True
    """Neither was cut off, so a step that only one of them has is a difference."""


def _read_steps(run: RunFolder, element: int, rank: int, window: Window) -> dict[float, Step]:
    steps: dict[float, Step] = defaultdict(lambda: {"values": {}, "generators": {}, "tensors": {}})
    fingerprints = list(read_rows(run.fingerprints(element, rank)))
    has_loop = any("generators" in row for row in fingerprints)
    for row in [*without_superseded(read_rows(run.metrics(element, rank))), *fingerprints]:
        at = None if has_loop and has_own_step(row) else position(row)
        number = _OUTSIDE_THE_LOOP if at is None else at
        if window.is_whole or window.first <= number < window.end:
            step = steps[number]
            for name, value in row.get("values", {}).items():
                step["values"].setdefault(name, []).append(anonymous(value, run))
            step["generators"] |= row.get("generators", {})
            step["tensors"] |= row.get("tensors", {})
    return dict(steps)


def compare_steps(
    before: RunFolder, after: RunFolder, element: int, num_ranks: int, window: Window, rules: Rules
) -> tuple[Divergence | None, set[float]]:
    """Also returns the steps that both runs have."""
    found: list[Divergence] = []
    shared: set[float] = set()
    for rank in range(num_ranks):
        old, new = (_read_steps(run, element, rank, window) for run in (before, after))
        shared |= old.keys() & new.keys()
        found += (
            replace(each, element=element, rank=rank) for each in _first_differences(old, new, window, rules)
        )
    return _origin(found), shared - {_OUTSIDE_THE_LOOP}


def _first_differences(
    old: dict[float, Step], new: dict[float, Step], window: Window, rules: Rules
) -> list[Divergence]:
    nothing: Step = {"values": {}, "generators": {}, "tensors": {}}
    numbers = sorted(old.keys() | new.keys() if window.has_every_step else old.keys() & new.keys())
    tensors_agreed_at = None
    for number in numbers:
        before, after = old.get(number, nothing), new.get(number, nothing)
        if bool(before["generators"]) != bool(after["generators"]):
            if not window.has_every_step:  # The step in which one of them was cut off.
                continue
            gaps = [("step", "count", only_in(is_first=bool(before["generators"])))]
        else:
            gaps = list(_gaps(before, after, window, rules, tensors_agreed_at))
        if gaps:
            step = None if number == _OUTSIDE_THE_LOOP else int(number)
            return [Divergence(name, kind, gap.detail, gap.size, step=step) for kind, name, gap in gaps]
        if before["tensors"] and after["tensors"]:
            tensors_agreed_at = number
    return []


def _gaps(
    before: Step, after: Step, window: Window, rules: Rules, tensors_agreed_at: float | None
) -> Iterator[tuple[str, str, Gap]]:
    for name in before["values"] | after["values"]:
        if not rules.ignores(name):
            old, new = before["values"].get(name, []), after["values"].get(name, [])
            rules.evidence["logged values"] += min(len(old), len(new))
            if len(old) != len(new) and window.has_every_step:
                yield "metric", name, Gap(f"logged {len(old)} time(s), then {len(new)}")
            elif gap := next(filter(None, map(rules.gap, old, new)), None):
                yield "metric", name, gap
    for name, digest in before["generators"].items():
        is_compared = rules.tolerance is None and not rules.ignores(f"generators/{name}")
        if is_compared and after["generators"].get(name, digest) != digest:
            yield "generator", name, Gap("its state differs")
    for name in sorted(before["tensors"].keys() ^ after["tensors"].keys()):
        if before["tensors"] and after["tensors"] and not rules.ignores(name):
            yield "tensor", name, only_in(is_first=name in before["tensors"])
    since = "" if tensors_agreed_at is None else f"; it was last seen equal after step {tensors_agreed_at}"
    for name, old in before["tensors"].items():
        if (new := after["tensors"].get(name)) and not rules.ignores(name):
            if rules.tolerance is None and _is_from_gpu(old) != _is_from_gpu(new):
                rules.incomparable.add(name)
                gap = Rules(tolerance=_ROUNDING_OF_NORMS).gap(old["norm"], new["norm"])
                if gap and not {old["norm"], new["norm"]} & {0.0, "inf"}:  # Either may be out of range.
                    yield "tensor", name, Gap(f"its norm {gap.detail}{since}", gap.size)
                continue
            rules.evidence["tensor digests"] += 1
            gap = None if old["digest"] == new["digest"] else rules.gap(old["norm"], new["norm"])
            if gap:
                yield "tensor", name, Gap(f"its norm {gap.detail}{since}", gap.size)
            elif old["digest"] != new["digest"] and old["norm"] == "inf":
                yield (
                    "tensor",
                    name,
                    Gap(f"its bits differ, and its norm is too large to say by how much{since}"),
                )
            elif old["digest"] != new["digest"] and rules.tolerance is None:
                yield "tensor", name, Gap(f"its bits differ, and its norm does not{since}", 0.0)


def _is_from_gpu(fingerprint: dict[str, Any]) -> bool:
    return bool(fingerprint["digest"].startswith(DEVICE_DIGEST_PREFIX))


def _origin(found: list[Divergence]) -> Divergence | None:
    def step_of(each: Divergence) -> float:
        return _OUTSIDE_THE_LOOP if each.step is None else each.step

    first_step = min(map(step_of, found), default=None)
    earliest = [each for each in found if step_of(each) == first_step]
    # A value that differs on every rank was probably averaged over them, and says less about where it began.
    spread = Counter((each.kind, each.name) for each in earliest)
    # A rank that drew other random numbers than before is where it began, whichever rank logged the effect.
    drew_differently = {each.rank for each in earliest if each.kind == "generator"}
    return min(
        earliest,
        key=lambda each: (
            each.rank not in drew_differently,
            _ORDER_IN_A_STEP.index(each.kind),
            spread[each.kind, each.name],
        ),
        default=None,
    )
