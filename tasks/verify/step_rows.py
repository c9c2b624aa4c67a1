"""Reading what a rank has logged and fingerprinted, one step at a time, in memory that does not grow with the run."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

from rank_runtime.record.folder import RunFolder
from rank_runtime.record.rows import SAMPLED, Row, current_rows, has_own_step, position, read_rows

OUTSIDE_THE_LOOP = math.inf
StepRecord = dict[str, dict[str, Any]]
_NumberedRow = tuple[float, Row]
_NUMBER = itemgetter(0)


@dataclass(frozen=True)
class StepRange:
    """The steps to compare, from `first` up to but not including `end`."""

    first: int = 0
    end: float = math.inf
    is_whole: bool = True
    """True if both runs went from start to finish, so that what lies outside their loops counts too."""
    has_every_step: bool = True
    """True if neither run was cut off, so that a step which only one of them has is a difference."""

    def __contains__(self, number: float) -> bool:
        return self.first <= max(0, number) and (self.is_whole or number < self.end)


def empty_step() -> StepRecord:
    return {"values": {}, "generators": {}, "tensors": {}}


def paired_steps(
    runs: tuple[RunFolder, RunFolder], element: int, rank: int, step_range: StepRange
) -> Iterator[tuple[float, StepRecord | None, StepRecord | None]]:
    """Yield each step that either run has, in order, with what each has recorded there."""
    sides = [_rows_in_order(run, element, rank, step_range, side) for side, run in enumerate(runs)]
    for number, rows in groupby(heapq.merge(*sides, key=_NUMBER), _NUMBER):
        steps: list[StepRecord | None] = [None, None]
        for _, side, row in rows:
            step = steps[side] = steps[side] or empty_step()
            for name, value in row.get("values", {}).items():
                step["values"].setdefault(name, []).append(value)
            for kind in row.keys() & {"generators", "tensors", "state", SAMPLED}:
                step[kind] = step.get(kind, {}) | row[kind]
        yield number, steps[0], steps[1]


def _rows_in_order(
    run: RunFolder, element: int, rank: int, step_range: StepRange, side: int
) -> Iterator[tuple[float, int, Row]]:
    metrics, fingerprints = run.metrics(element, rank), run.fingerprints(element, rank)
    has_loop = any("generators" in row for row in read_rows(fingerprints, b'"generators"'))

    def numbered(rows: Iterable[Row]) -> Iterator[_NumberedRow]:
        for row in rows:
            at = None if has_loop and has_own_step(row) else position(row)
            if (number := OUTSIDE_THE_LOOP if at is None else at) in step_range:
                yield number, row

    files = (
        _sorted(lambda: numbered(current_rows(metrics))),
        _sorted(lambda: numbered(read_rows(fingerprints))),
    )
    return ((number, side, row) for number, row in heapq.merge(*files, key=_NUMBER))


def _sorted(read: Callable[[], Iterator[_NumberedRow]]) -> Iterator[_NumberedRow]:
    """Sort rows that are almost in order, in two passes. Only those that are out of order are held in memory."""

    def select(*, in_order: bool) -> Iterator[_NumberedRow]:
        furthest = -math.inf
        for number, row in read():
            if is_in_order := furthest <= number < OUTSIDE_THE_LOOP:
                furthest = number
            if is_in_order == in_order:
                yield number, row

    return heapq.merge(select(in_order=True), sorted(select(in_order=False), key=_NUMBER), key=_NUMBER)
