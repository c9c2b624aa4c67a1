"""Comparing two values, and the running state of a comparison of two runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefect_reprise.tasks.models.verdict import Divergence
from prefect_reprise.tasks.verify.contents.mapped import pieces_of_array
from prefect_reprise.tasks.verify.contents.pickles import BFLOAT16
from prefect_reprise.tasks.verify.normalize import Normalizer
from rank_runtime.config.ignore_patterns import matching_pattern
from rank_runtime.config.meanings import Meanings

TIMINGS = "timings"
_MAX_REMEMBERED = 10_000


@dataclass(frozen=True)
class Mismatch:
    """How two values differ: in words and, for numbers, as the largest absolute difference."""

    detail: str
    size: float | None = None


def only_in(*, is_first: bool) -> Mismatch:
    return Mismatch(f"only the {'first' if is_first else 'second'} run has it")


@dataclass(frozen=True)
class ValueComparer:
    """Compares values exactly, or within a relative tolerance if it has one."""

    tolerance: float | None = None
    """It is relative to the larger of two numbers, or to the largest value of the first array."""

    def mismatch(self, before: Any, after: Any) -> Mismatch | None:
        """Return how the values differ, or None if they count as equal."""
        if isinstance(before, np.ndarray) and isinstance(after, np.ndarray):
            return self._array_mismatch(before, after)
        if isinstance(before, bytes) or isinstance(after, bytes):
            return None if before == after else Mismatch("its content differs")
        if repr(before) == repr(after):  # Unlike ==, this tells 0.0 from -0.0, and equates two NaNs.
            return None
        if not all(type(value) in (int, float) and math.isfinite(value) for value in (before, after)):
            return Mismatch(f"{before!r:.80} became {after!r:.80}")
        size = abs(after - before)
        if self._allows(size, max(abs(before), abs(after))):
            return None
        return Mismatch(f"{before!r} became {after!r}, a difference of {size:.3g}", size)

    def _array_mismatch(self, before: np.ndarray, after: np.ndarray) -> Mismatch | None:
        if (before.dtype, before.shape) != (after.dtype, after.shape):
            return Mismatch(f"{_type_of(before)} became {_type_of(after)}")
        count, size, scale = 0, None, 0.0
        for first, second in zip(pieces_of_array(before), pieces_of_array(after), strict=True):
            is_same = first.tobytes() == second.tobytes()
            if is_same and self.tolerance is None:
                continue
            if (old := _as_numbers(first)) is None or (new := _as_numbers(second)) is None:
                if is_same:
                    continue
                return Mismatch("its content differs")
            scale = max(scale, float(np.abs(old[np.isfinite(old)]).max(initial=0)))
            if not is_same:
                with np.errstate(invalid="ignore"):
                    distances = np.where((old == new) | (np.isnan(old) & np.isnan(new)), 0, np.abs(new - old))
                count, size = (
                    count + int(np.count_nonzero(distances)),
                    float(distances.max(initial=size or 0)),
                )
        if size is None or self._allows(size, scale):
            return None
        detail = f"{count} of {before.size} values differ, by up to {size:.3g}"
        return Mismatch(detail, size if math.isfinite(size) else None)

    def _allows(self, size: float, scale: float) -> bool:
        return self.tolerance is not None and size <= self.tolerance * scale


def _type_of(array: np.ndarray) -> str:
    names = array.dtype.names or ()
    return f"{names[0] if len(names) == 1 else array.dtype}{list(array.shape)}"


def _as_numbers(piece: np.ndarray) -> np.ndarray | None:
    if piece.dtype == BFLOAT16:  # It is the upper half of a float32.
        piece = (piece["bfloat16"].astype("<u4") << 16).view("<f4")
    if piece.dtype.kind not in "biufc":
        return None
    with np.errstate(invalid="ignore"):
        return piece.astype(np.complex128 if piece.dtype.kind == "c" else np.float64)


class Comparison:
    """Collects what was compared, what differs, what was ignored and what could not be seen.

    `compare` creates one, the modules that compare steps and files add to it, and `compare` turns it into a
    verdict.
    """

    def __init__(
        self,
        ignore: Sequence[str],
        comparer: ValueComparer,
        normalizer: Normalizer,
        meanings: Meanings,
        *,
        only_training: bool = False,
    ) -> None:
        self.comparer, self.normalizer, self.only_training = comparer, normalizer, only_training
        self.patterns, self.meanings = list(dict.fromkeys(ignore)), meanings
        self.differences: list[Divergence] = []
        self.compared: Counter[str] = Counter()
        self.elements_with_evidence: set[int] = set()
        """The elements of which at least one value or file was compared."""
        self.elements_with_weights: set[int | None] = set()
        """The elements whose weights were compared. None stands for a shared file."""
        self.lacks_trained_state = False
        self.elements_with_unpaired_weights: set[int] = set()
        """The elements with a checkpoint, written by the user's code, that only one run has."""
        self.ignored: dict[str, set[str]] = defaultdict(set)
        """The names that each pattern has hidden."""
        self.unseen: dict[str, None] = {}
        self.blocker: str | None = None
        """The first of the unseen things that rules out `identical`."""
        self._matches: dict[tuple[str, bool, bool], str | None] = {}

    def ignores(self, name: str, *, is_weight: bool = False, is_value: bool = False) -> bool:
        """True if an ignore pattern matches `name`, or it is a value and a timing. The verdict gets to list it."""
        if (key := (name, is_weight, is_value)) in self._matches:
            return self._matches[key] is not None
        reason = matching_pattern(self.patterns, name, is_weight=is_weight)
        if not reason and is_value and not is_weight and self.meanings.ends_in_timing(name):
            reason = TIMINGS
        if len(self._matches) < _MAX_REMEMBERED:
            self._matches[key] = reason
        if reason and len(self.ignored[reason]) < _MAX_REMEMBERED:
            self.ignored[reason].add(name)
        return reason is not None

    def ignores_metric(self, name: str, *, is_in_both: bool) -> bool:
        """Like `ignores`. A metric that a commit has added says nothing about the training."""
        if self.meanings.is_timing(name):
            self.ignored[TIMINGS].add(name)
            return True
        return self.ignores(name) or (self.only_training and not is_in_both)

    def count(
        self, kind: str, element: int | None, number: int = 1, *, is_trained_state: bool = False
    ) -> None:
        """Record that `number` things of `kind` were compared. The element is None for a shared file."""
        self.compared[kind] += number
        if number:
            self.elements_with_weights |= {element} if is_trained_state else set()
            self.elements_with_evidence |= set() if element is None else {element}

    def add_unseen(
        self, what: str, *, blocks_identical: bool = False, is_trained_state: bool = False
    ) -> None:
        """Record something that could not be compared."""
        self.lacks_trained_state |= is_trained_state
        self.unseen[what] = None
        if blocks_identical:
            self.blocker = self.blocker or what

    def mismatch(self, before: Any, after: Any) -> Mismatch | None:
        """Return how two values differ, or None. The runs' own ids and paths in text do not count."""
        if isinstance(before, str | bytes) and before != after:
            before, after = (
                self.normalizer.apply(before, is_first=True),
                self.normalizer.apply(after, is_first=False),
            )
        return self.comparer.mismatch(before, after)
