"""Comparing what the ranks of one element logged and fingerprinted, step by step."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prefect_reprise.tasks.verify.account import Account
from prefect_reprise.tasks.verify.rules import Gap, Rules, only_in
from prefect_reprise.tasks.verify.verdict import Divergence
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.rows import (
    DEVICE_DIGEST_PREFIX,
    has_own_step,
    position,
    read_rows,
    without_superseded,
)

# After one all-reduce every rank's tensors differ, while a rank's own values still show where it began.
_ORDER_IN_A_STEP = ("metric", "generator", "tensor", "state", "step")
_OUTSIDE_THE_LOOP = math.inf
_ROUNDING_OF_NORMS = 1e-3
Step = dict[str, dict[str, Any]]
Finding = tuple[str, str, Gap | None]
"""The kind and the name of something that was compared, and how it differs."""


@dataclass(frozen=True)
class Window:
    first: int = 0
    end: float = math.inf
    is_whole: bool = True
    """Both runs went from start to finish, so what lies outside their loops counts too."""
    has_every_step: bool = True
    """Neither was cut off, so a step that only one of them has is a difference."""


def _empty_step() -> Step:
    return {"values": {}, "generators": {}, "tensors": {}}


def _read_steps(run: RunFolder, element: int, rank: int, window: Window) -> dict[float, Step]:
    steps: dict[float, Step] = defaultdict(_empty_step)
    fingerprints = list(read_rows(run.fingerprints(element, rank)))
    has_loop = any("generators" in row for row in fingerprints)
    for row in [*without_superseded(read_rows(run.metrics(element, rank))), *fingerprints]:
        at = None if has_loop and has_own_step(row) else position(row)
        number = _OUTSIDE_THE_LOOP if at is None else at
        if window.is_whole or window.first <= number < window.end:
            step = steps[number]
            for name, value in row.get("values", {}).items():
                step["values"].setdefault(name, []).append(value)
            for kind in row.keys() & {"generators", "tensors", "state"}:
                step[kind] = step.get(kind, {}) | row[kind]
    return dict(steps)


def compare_steps(
    before: RunFolder, after: RunFolder, element: int, num_ranks: int, window: Window, account: Account
) -> set[float]:
    """Enters each name's first difference, and returns the steps that both runs have."""
    found: list[Divergence] = []
    shared: set[float] = set()
    for rank in range(num_ranks):
        old, new = (_read_steps(run, element, rank, window) for run in (before, after))
        shared |= old.keys() & new.keys()
        found += _Comparison(account, window, element, rank).first_differences(old, new)
    firsts: dict[tuple[str, str], Divergence] = {}
    for each in _origin_first(found):
        firsts.setdefault((each.kind, each.name), each)
    account.differences += firsts.values()
    return shared - {_OUTSIDE_THE_LOOP}


@dataclass(frozen=True)
class _Comparison:
    """Of one rank."""

    account: Account
    window: Window
    element: int
    rank: int

    def first_differences(self, old: dict[float, Step], new: dict[float, Step]) -> list[Divergence]:
        found: dict[tuple[str, str], Divergence] = {}
        equal_at: dict[tuple[str, str], int | None] = {}
        for number in sorted(
            old.keys() | new.keys() if self.window.has_every_step else old.keys() & new.keys()
        ):
            step = None if number == _OUTSIDE_THE_LOOP else int(number)
            for kind, name, gap in self._findings(
                old.get(number, _empty_step()), new.get(number, _empty_step())
            ):
                if not gap:
                    equal_at[kind, name] = step
                elif (kind, name) not in found:
                    since, is_state = equal_at.get((kind, name)), kind in ("tensor", "state")
                    detail = gap.detail + (
                        f"; it was last seen equal after step {since}"
                        if is_state and since is not None
                        else ""
                    )
                    found[kind, name] = Divergence(
                        name, kind, detail, gap.size, self.element, step, self.rank, kind == "tensor", since
                    )
        return list(found.values())

    def _findings(self, before: Step, after: Step) -> Iterator[Finding]:
        if bool(before["generators"]) != bool(after["generators"]):
            if self.window.has_every_step:  # Else it is the step in which one of them was cut off.
                yield "step", "count", only_in(is_first=bool(before["generators"]))
            return
        yield from self._values(before["values"], after["values"])
        for name, digest in before["generators"].items():
            if self.account.rules.tolerance is None and not self.account.ignores(f"generators/{name}"):
                is_equal = after["generators"].get(name, digest) == digest
                yield "generator", name, None if is_equal else Gap("its state differs")
        if before["tensors"] and after["tensors"]:
            yield from self._tracked(before["tensors"], after["tensors"], "tensor digests")
        if "state" in before and "state" in after:
            yield from self._tracked(before["state"], after["state"], "other tracked values")
        elif before["tensors"] and after["tensors"]:
            self.account.cannot_see(
                "tracked NumPy arrays and plain values, of which format 1 has no fingerprints"
            )

    def _values(self, before: dict[str, list[Any]], after: dict[str, list[Any]]) -> Iterator[Finding]:
        for name in before | after:
            if not self.account.ignores(name):
                old, new = before.get(name, []), after.get(name, [])
                self.account.count("logged values", self.element, min(len(old), len(new)))
                if len(old) != len(new) and self.window.has_every_step:
                    yield "metric", name, Gap(f"logged {len(old)} time(s), then {len(new)}")
                else:
                    yield "metric", name, next(filter(None, map(self.account.gap, old, new)), None)

    def _tracked(self, before: dict[str, Any], after: dict[str, Any], counted_as: str) -> Iterator[Finding]:
        for name in before | after:
            old, new = before.get(name), after.get(name)
            is_array = any(isinstance(each, dict) and not each.get("is_plain") for each in (old, new))
            kind = "tensor" if is_array else "state"
            if self.account.ignores(name, is_weight=kind == "tensor"):
                continue
            if name not in before or name not in after:
                yield kind, name, only_in(is_first=name in before)
            elif not isinstance(old, dict) or not isinstance(new, dict):
                self.account.count(counted_as, self.element)
                yield kind, name, self.account.gap(old, new)
            elif self.account.rules.tolerance is None and _is_from_gpu(old) != _is_from_gpu(new):
                yield kind, name, self._gap_of_norms_alone(name, old["norm"], new["norm"])
            else:
                self.account.count(counted_as, self.element, is_trained_state=kind == "tensor")
                yield (
                    kind,
                    name,
                    None if old["digest"] == new["digest"] else self._gap_of_bits(name, old, new),
                )

    def _gap_of_norms_alone(self, name: str, old: float | str, new: float | str) -> Gap | None:
        if not self.account.lacks_trained_state:
            self.account.cannot_see(
                f"one run hashed {name} on a GPU and the other on the host, so only their norms could be compared. "
                "Use `reprise rerun`, which hashes as its original did, or --tolerance",
                is_decisive=True,
                is_trained_state=True,
            )
        gap = Rules(_ROUNDING_OF_NORMS).gap(old, new)
        is_out_of_range = {old, new} & {0.0, "inf"}
        return Gap(f"its norm {gap.detail}", gap.size) if gap and not is_out_of_range else None

    def _gap_of_bits(self, name: str, old: dict[str, Any], new: dict[str, Any]) -> Gap | None:
        rules = self.account.rules
        if old["norm"] is None and rules.tolerance is not None:
            self.account.cannot_see(f"by how much {name} differs, since it has no norm")
        elif old["norm"] is None:
            return Gap("its content differs")
        elif gap := rules.gap(old["norm"], new["norm"]):
            return Gap(f"its norm {gap.detail}", gap.size)
        elif old["norm"] in ("inf", "nan"):
            return Gap(f"its bits differ, and its norm, which is {old['norm']}, cannot say by how much")
        elif rules.tolerance is None:
            return Gap("its bits differ, and its norm does not", 0.0)
        return None


def _is_from_gpu(fingerprint: dict[str, Any]) -> bool:
    return bool(fingerprint["digest"].startswith(DEVICE_DIGEST_PREFIX))


def _origin_first(found: list[Divergence]) -> list[Divergence]:
    # A value that differs on every rank was probably averaged over them, and says less about where it began.
    spread = Counter((each.step, each.kind, each.name) for each in found)
    # A rank that drew other random numbers than before is where it began, whichever rank logged the effect.
    drew_differently = {(each.step, each.rank) for each in found if each.kind == "generator"}
    return sorted(
        found,
        key=lambda each: (
            _OUTSIDE_THE_LOOP if each.step is None else each.step,
            (each.step, each.rank) not in drew_differently,
            _ORDER_IN_A_STEP.index(each.kind),
            spread[each.step, each.kind, each.name],
        ),
    )
