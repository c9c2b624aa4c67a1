"""The account of one comparison: what was compared, what differs, what was left out, and what could not be seen."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from prefect_reprise.tasks.verify.rules import Gap, Rules
from prefect_reprise.tasks.verify.translation import Translation
from prefect_reprise.tasks.verify.verdict import Divergence
from rank_runtime.config.ignore_patterns import matching_pattern


class Account:
    def __init__(self, ignore: Sequence[str], rules: Rules, translation: Translation) -> None:
        self.rules, self.translation = rules, translation
        self.patterns = list(dict.fromkeys(ignore))
        self.differences: list[Divergence] = []
        self.compared: Counter[str] = Counter()
        self.with_evidence: set[int] = set()
        """The elements that have some of their own."""
        self.with_trained_state: set[int | None] = set()
        """Those whose weights were compared. None stands for a shared file."""
        self.lacks_trained_state = False
        self.with_lone_weights: set[int] = set()
        """Those with a checkpoint of their own that only one run has."""
        self.ignored: dict[str, set[str]] = defaultdict(set)
        """The names that each pattern has hidden."""
        self.unseen: dict[str, None] = {}
        self.doubt: str | None = None
        """The first of the unseen things that rules out `identical`."""
        self._matches: dict[tuple[str, bool], str | None] = {}

    def ignores(self, name: str, *, is_weight: bool = False) -> bool:
        if (name, is_weight) not in self._matches:
            pattern = self._matches[name, is_weight] = matching_pattern(
                self.patterns, name, is_weight=is_weight
            )
            if pattern:
                self.ignored[pattern].add(name)
        return self._matches[name, is_weight] is not None

    def count(
        self, kind: str, element: int | None, number: int = 1, *, is_trained_state: bool = False
    ) -> None:
        self.compared[kind] += number
        if number:
            self.with_trained_state |= {element} if is_trained_state else set()
            self.with_evidence |= set() if element is None else {element}

    def cannot_see(self, what: str, *, is_decisive: bool = False, is_trained_state: bool = False) -> None:
        self.lacks_trained_state |= is_trained_state
        self.unseen[what] = None
        if is_decisive:
            self.doubt = self.doubt or what

    def gap(self, before: Any, after: Any) -> Gap | None:
        if isinstance(before, str | bytes) and before != after:
            before, after = (
                self.translation.apply(before, is_first=True),
                self.translation.apply(after, is_first=False),
            )
        return self.rules.gap(before, after)
