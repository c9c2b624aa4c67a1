"""The running state of a comparison of two runs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from prefect_reprise.tasks.verify.normalize import Normalizer
from prefect_reprise.tasks.verify.values import Mismatch, ValueComparer
from prefect_reprise.tasks.verify.verdict import Divergence
from rank_runtime.config.ignore_patterns import is_system_metric, matching_pattern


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
        *,
        only_training: bool = False,
    ) -> None:
        self.comparer, self.normalizer, self.only_training = comparer, normalizer, only_training
        self.patterns = list(dict.fromkeys(ignore))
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
        self._matches: dict[tuple[str, bool], str | None] = {}

    def ignores(self, name: str, *, is_weight: bool = False) -> bool:
        """True if an ignore pattern matches `name`. The match is recorded for the verdict."""
        if (name, is_weight) not in self._matches:
            pattern = self._matches[name, is_weight] = matching_pattern(
                self.patterns, name, is_weight=is_weight
            )
            if pattern:
                self.ignored[pattern].add(name)
        return self._matches[name, is_weight] is not None

    def ignores_metric(self, name: str, *, is_in_both: bool) -> bool:
        """Like `ignores`. A timing, or a metric that a commit has added, says nothing about the training."""
        return self.ignores(name) or (self.only_training and (not is_in_both or is_system_metric(name)))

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
