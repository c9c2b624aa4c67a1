"""Comparing what the ranks of one element logged and fingerprinted, step by step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from prefect_reprise.tasks.models.verdict import OTHER_VALUES, Divergence
from prefect_reprise.tasks.verify.comparison import Comparison, Mismatch, ValueComparer, only_in
from prefect_reprise.tasks.verify.step_rows import (
    OUTSIDE_THE_LOOP,
    StepRange,
    StepRecord,
    empty_step,
    paired_steps,
)
from rank_runtime.record.evaluations import evaluated_rows
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.rows import DEVICE_DIGEST_PREFIX, SAMPLED

# After one all-reduce every rank's tensors differ, while a rank's own values still show where it began.
_ORDER_IN_A_STEP = ("metric", "generator", "tensor", "state", "step")
_NORM_TOLERANCE = 1e-3
_Check = tuple[str, str, Mismatch | None]
"""The kind and the name of something that was compared, and how it differs, if it does."""


def compare_steps(
    before: RunFolder,
    after: RunFolder,
    element: int,
    num_ranks: int,
    step_range: StepRange,
    comparison: Comparison,
) -> set[float]:
    """Record the first difference of each metric, generator and tensor. Returns the first and last shared steps."""
    found: list[Divergence] = []
    shared: set[float] = set()
    for rank in range(num_ranks):
        steps = paired_steps((before, after), element, rank, step_range)
        of_rank = _RankComparison(comparison, step_range, element, rank)
        found += of_rank.first_differences(steps)
        shared.update(of_rank.shared_ends)
    firsts: dict[tuple[str, str], Divergence] = {}
    for each in _root_cause_first(found):
        firsts.setdefault((each.kind, each.name), each)
    comparison.differences += firsts.values()
    return shared


def compare_evaluations(before: RunFolder, after: RunFolder, element: int, comparison: Comparison) -> None:
    """Record the first difference of each metric of the element's evaluations."""
    old, new = (
        {row["step"]: row["values"] for row in evaluated_rows(run, element)} for run in (before, after)
    )
    found: dict[str, Divergence] = {}
    for step in sorted(old | new):
        first, second = old.get(step, {}), new.get(step, {})
        if bool(first) != bool(second):
            text = f"the evaluation of element {element} at step {step}, of which only one run has a result"
            comparison.add_unseen(text, blocks_identical=not comparison.only_training)
            continue
        for name in first | second:
            if not comparison.ignores_metric(name, is_in_both=name in first and name in second):
                comparison.count("logged values", element)
                if mismatch := comparison.mismatch(first.get(name), second.get(name)):
                    detail = f"in the evaluation, {mismatch.detail}"
                    found.setdefault(
                        name, Divergence(name, "metric", detail, mismatch.size, element, step, 0)
                    )
    comparison.differences += found.values()


@dataclass(frozen=True)
class _RankComparison:
    """Compares the steps of one rank in both runs."""

    comparison: Comparison
    step_range: StepRange
    element: int
    rank: int
    shared_ends: list[int] = field(default_factory=list)
    """The first and the last step that both runs have."""

    def first_differences(
        self, steps: Iterator[tuple[float, StepRecord | None, StepRecord | None]]
    ) -> list[Divergence]:
        found: dict[tuple[str, str], Divergence] = {}
        equal_at: dict[tuple[str, str], int | None] = {}
        for number, old, new in steps:
            step = None if number == OUTSIDE_THE_LOOP else int(number)
            if not (old and new) and not self.step_range.has_every_step:
                continue
            if old and new and step is not None:
                self.shared_ends[1:] = [step]
            for kind, name, mismatch in self._checks(old or empty_step(), new or empty_step(), step):
                if not mismatch:
                    equal_at[kind, name] = step
                elif (kind, name) not in found:
                    since, is_state = equal_at.get((kind, name)), kind in ("tensor", "state")
                    detail = mismatch.detail + (
                        f"; it was last seen equal after step {since}"
                        if is_state and since is not None
                        else ""
                    )
                    found[kind, name] = Divergence(
                        name,
                        kind,
                        detail,
                        mismatch.size,
                        self.element,
                        step,
                        self.rank,
                        kind == "tensor",
                        since,
                    )
        return list(found.values())

    def _checks(self, before: StepRecord, after: StepRecord, step: int | None) -> Iterator[_Check]:
        if bool(before["generators"]) != bool(after["generators"]):
            if self.step_range.has_every_step:  # Otherwise one run was cut off during this step.
                yield "step", "count", only_in(is_first=bool(before["generators"]))
            return
        yield from self._values(before["values"], after["values"])
        for name, digest in before["generators"].items():
            if self.comparison.comparer.tolerance is None and not self.comparison.ignores(
                f"generators/{name}"
            ):
                is_equal = after["generators"].get(name, digest) == digest
                yield "generator", name, None if is_equal else Mismatch("its state differs")
        old, new = before["tensors"], after["tensors"]
        is_observed = step is not None and not before["generators"]
        is_sampled = SAMPLED in before or SAMPLED in after
        is_partial = is_sampled or (is_observed and 1 in (len(old), len(new)))
        if is_partial and (shared := old.keys() & new.keys()):
            # At this step a script fingerprints some parameters or all, as `job.verify.every_steps` has it.
            old, new = ({name: each[name] for name in shared} for each in (old, new))
        if old and new:
            yield from self._tracked(old, new, "tensor digests")
        if "state" in before and "state" in after:
            yield from self._tracked(before["state"], after["state"], OTHER_VALUES)
        elif before["tensors"] and after["tensors"] and not is_sampled:
            self.comparison.add_unseen(
                "tracked NumPy arrays and plain values, of which format 1 has no fingerprints"
            )

    def _values(self, before: dict[str, list[Any]], after: dict[str, list[Any]]) -> Iterator[_Check]:
        for name in before | after:
            if not self.comparison.ignores_metric(name, is_in_both=name in before and name in after):
                old, new = before.get(name, []), after.get(name, [])
                self.comparison.count("logged values", self.element, min(len(old), len(new)))
                if len(old) != len(new) and self.step_range.has_every_step:
                    yield "metric", name, Mismatch(f"logged {len(old)} time(s), then {len(new)}")
                else:
                    yield "metric", name, next(filter(None, map(self.comparison.mismatch, old, new)), None)

    def _tracked(self, before: dict[str, Any], after: dict[str, Any], counted_as: str) -> Iterator[_Check]:
        for name in before | after:
            old, new = before.get(name), after.get(name)
            is_array = any(isinstance(each, dict) and not each.get("is_plain") for each in (old, new))
            kind = "tensor" if is_array else "state"
            if self.comparison.ignores(name, is_weight=kind == "tensor", is_value=True):
                continue
            if name not in before or name not in after:
                yield kind, name, only_in(is_first=name in before)
            elif not isinstance(old, dict) or not isinstance(new, dict):
                self.comparison.count(counted_as, self.element)
                yield kind, name, self.comparison.mismatch(old, new)
            elif self.comparison.comparer.tolerance is None and _is_from_gpu(old) != _is_from_gpu(new):
                yield kind, name, self._norm_mismatch(name, old["norm"], new["norm"])
            else:
                self.comparison.count(counted_as, self.element, is_trained_state=kind == "tensor")
                yield (
                    kind,
                    name,
                    None if old["digest"] == new["digest"] else self._digest_mismatch(name, old, new),
                )

    def _norm_mismatch(self, name: str, old: float | str, new: float | str) -> Mismatch | None:
        if not self.comparison.lacks_trained_state:
            self.comparison.add_unseen(
                f"one run hashed {name} on a GPU and the other on the host, so only their norms could be compared. "
                "Use `reprise rerun`, which hashes as its original did, or --tolerance",
                blocks_identical=True,
                is_trained_state=True,
            )
        mismatch = ValueComparer(_NORM_TOLERANCE).mismatch(old, new)
        is_out_of_range = {old, new} & {0.0, "inf"}
        return (
            Mismatch(f"its norm {mismatch.detail}", mismatch.size)
            if mismatch and not is_out_of_range
            else None
        )

    def _digest_mismatch(self, name: str, old: dict[str, Any], new: dict[str, Any]) -> Mismatch | None:
        comparer = self.comparison.comparer
        if old["norm"] is None and comparer.tolerance is not None:
            self.comparison.add_unseen(f"by how much {name} differs, since it has no norm")
        elif old["norm"] is None:
            return Mismatch("its content differs")
        elif mismatch := comparer.mismatch(old["norm"], new["norm"]):
            return Mismatch(f"its norm {mismatch.detail}", mismatch.size)
        elif old["norm"] in ("inf", "nan"):
            return Mismatch(f"its bits differ, and its norm, which is {old['norm']}, cannot say by how much")
        elif comparer.tolerance is None:
            return Mismatch("its bits differ, and its norm does not", 0.0)
        return None


def _is_from_gpu(fingerprint: dict[str, Any]) -> bool:
    return bool(fingerprint["digest"].startswith(DEVICE_DIGEST_PREFIX))


def _root_cause_first(found: list[Divergence]) -> list[Divergence]:
    """Sort the differences, so that the first is the likeliest origin of the others."""
    # A value that differs on every rank was probably averaged over them, and says less about where it began.
    spread = Counter((each.step, each.kind, each.name) for each in found)
    # A rank that drew other random numbers than before is where it began, whichever rank logged the effect.
    drew_differently = {(each.step, each.rank) for each in found if each.kind == "generator"}
    return sorted(
        found,
        key=lambda each: (
            OUTSIDE_THE_LOOP if each.step is None else each.step,
            (each.step, each.rank) not in drew_differently,
            _ORDER_IN_A_STEP.index(each.kind),
            spread[each.step, each.kind, each.name],
        ),
    )
