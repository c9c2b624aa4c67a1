"""The answer to "would it come out the same?"."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from rank_runtime.record.folder import REDUCER, element_label


class Answer(StrEnum):
    IDENTICAL = "identical"
    CLOSE = "close"
    """Within a tolerance, which is never called identical."""
    DIVERGED = "diverged"
    UNVERIFIABLE = "unverifiable"


_EXIT_CODES = {Answer.IDENTICAL: 0, Answer.CLOSE: 0, Answer.DIVERGED: 3, Answer.UNVERIFIABLE: 4}


@dataclass(frozen=True)
class Divergence:
    name: str
    kind: str
    """metric, generator, tensor, step or file."""
    detail: str
    size: float | None = None
    element: int | None = None
    step: int | None = None
    rank: int | None = None

    def describe(self) -> str:
        place = [
            "" if self.element is None else element_label(self.element),
            "" if self.step is None else f"step {self.step}",
            "" if self.rank is None else f"rank {self.rank}",
            f"{self.kind} {self.name}",
        ]
        return f"{', '.join(filter(None, place))}: {self.detail}"


@dataclass(frozen=True)
class Verdict:
    answer: Answer
    reason: str | None = None
    first_divergence: Divergence | None = None
    changes: list[str] = field(default_factory=list)
    covered: str | None = None
    located: dict[str, Any] | None = None

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        if self.first_divergence and self.first_divergence.element == REDUCER:
            fields["first_divergence"]["element"] = "reducer"
        return {"verdict": str(fields.pop("answer")), **fields}


def exit_code_of(verdict: dict[str, Any]) -> int:
    return _EXIT_CODES[Answer(verdict["verdict"])]


def describe(verdict: dict[str, Any]) -> str:
    lines = [f"{verdict['verdict']}: {verdict['reason']}" if verdict["reason"] else verdict["verdict"]]
    if verdict["located"]:
        lines.append(f"Located: {verdict['located']['text']}")
    if verdict["covered"]:
        lines.append(f"Compared: {verdict['covered']}")
    if verdict["changes"]:
        lines += ["Changed:", *(f"  {change}" for change in verdict["changes"])]
    elif verdict["first_divergence"]:
        lines.append("Nothing that the records hold has changed, so look for a cause in the code itself.")
    return "\n".join(lines)
