"""The check that a resume was exact: steps that run again after a crash must give the same values."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rank_runtime.config.elements import element_label
from rank_runtime.config.ignore_patterns import is_system_metric, matching_pattern
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import add_note
from rank_runtime.record.rows import Row, position

MAX_COMPARED_STEPS = 1000
_KINDS = {"values": "the value", "generators": "the generator", "tensors": "the tensor", "state": "the state"}


class ResumeCheck:
    """Compares a rank's new rows with those of an earlier attempt, and adds a warning if they differ."""

    def __init__(self, run: RunFolder, element: int, rank: int, ignore: Sequence[str]) -> None:
        self._run, self._element, self._rank, self._ignore = run, element, rank, ignore
        self._earlier: dict[tuple[Any, ...], deque[Any]] = defaultdict(deque)
        self._first_step = 0
        self._warned_topics: set[str] = set()

    def set_expected(self, rows: Iterable[Row], first_step: int, *, has_exact_sums: bool) -> None:
        """Remember an earlier attempt's rows from `first_step` on.

        Without `has_exact_sums`, floating-point results may differ anyway, so only the generators are compared.
        """
        self._first_step = first_step
        for (step, kind, name), value in _entries(rows):
            if (has_exact_sums or kind == "generators") and self._is_compared(kind, name):
                self._earlier[step, kind, name].append(value)

    def _is_compared(self, kind: str, name: str) -> bool:
        if kind == "generators":
            return not matching_pattern(self._ignore, f"generators/{name}")
        is_weight = kind == "tensors"
        is_ignored = matching_pattern(self._ignore, name, is_weight=is_weight)
        return not is_ignored and (is_weight or not is_system_metric(name))

    def compare(self, rows: list[Row]) -> None:
        for key, value in _entries(rows) if self._earlier else ():
            if (earlier := self._earlier.get(key)) and repr(earlier.popleft()) != repr(value):
                self._warn(*key)
            if not earlier:
                self._earlier.pop(key, None)

    def _warn(self, step: int | None, kind: str, name: str) -> None:
        # Any other value could be a measurement of the machine, such as a timing, so its warning is more cautious.
        is_certain = kind in ("generators", "tensors") or "loss" in name.lower()
        topic = "untracked" if is_certain else "repeated"
        if self._warned_topics & {"untracked", topic}:
            return
        self._warned_topics.add(topic)
        cause = (
            f"some state is not tracked, so the run has not resumed exactly at step {self._first_step}. "
            "Give that state to rt.track or rt.state, and take the data from rt.batches"
            if self._first_step
            else "something is not seeded, or some state is not tracked and has outlived the crash"
        )
        lead = ":" if is_certain else ". If it measures the machine, add it to job.verify.ignore. Otherwise"
        text = (
            f"{element_label(self._element)}: step {step} was done again after a restart, and {_KINDS[kind]} "
            f"{name} came out otherwise on rank {self._rank}{lead} {cause}."
        )
        add_note(self._run, f"{topic}-{self._element}", text)


def _entries(rows: Iterable[Row]) -> Iterator[tuple[tuple[int | None, str, str], Any]]:
    for row in rows:
        for kind in _KINDS:
            for name, value in row.get(kind, {}).items():
                yield (position(row), kind, name), value["digest"] if isinstance(value, dict) else value
