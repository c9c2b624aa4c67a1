"""The verdict of a comparison, and its forms as JSON, as text and as an exit code."""

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from rank_runtime.record.folder import REDUCER, element_label
from rank_runtime.secrets import redact_all

OTHER_VALUES = "other tracked values"


class Answer(StrEnum):
    """The one-word result of a comparison."""

    IDENTICAL = "identical"
    CLOSE = "close"
    """The runs agree within a tolerance. That is never called identical."""
    DIVERGED = "diverged"
    UNVERIFIABLE = "unverifiable"


_EXIT_CODES = {Answer.IDENTICAL: 0, Answer.CLOSE: 0, Answer.DIVERGED: 3, Answer.UNVERIFIABLE: 4}


@dataclass(frozen=True)
class Divergence:
    """One difference between two runs, and where it first appears."""

    name: str
    kind: str
    """One of metric, generator, tensor, state, step and file."""
    detail: str
    size: float | None = None
    element: int | None = None
    step: int | None = None
    rank: int | None = None
    is_trained_state: bool = False
    last_equal_step: int | None = None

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
    """The full result of a comparison. `as_json` gives the content of `verdict.json`."""

    answer: Answer
    reason: str | None = None
    first_divergence: Divergence | None = None
    changes: list[str] = field(default_factory=list)
    covered: str | None = None
    located: dict[str, Any] | None = None
    trained_state: str | None = None
    """The answer for the weights alone: the tracked tensors, and the arrays in files of weights."""
    differences: list[Divergence] = field(default_factory=list)
    """The first few differences, with each name only once."""
    num_differences: int = 0
    likely_cause: str | None = None
    compared: dict[str, int] = field(default_factory=dict)
    ignored: dict[str, list[str]] = field(default_factory=dict)
    """The names that were left out, by the pattern or the rule responsible."""
    unseen: list[str] = field(default_factory=list)
    suggested_ignore: list[str] | None = None
    not_rebuilt: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        for found, shown in zip(self.differences, fields["differences"], strict=True):
            shown["text"] = found.describe()
        for shown in filter(None, [fields["first_divergence"], *fields["differences"]]):
            shown["element"] = "reducer" if shown["element"] == REDUCER else shown["element"]
        redacted: dict[str, Any] = redact_all({"verdict": str(fields.pop("answer")), **fields})
        return redacted


def exit_code_of(verdict: dict[str, Any]) -> int:
    return _EXIT_CODES[Answer(verdict["verdict"])]


def describe(verdict: dict[str, Any]) -> str:
    """Return the text that the command line prints for a verdict in its JSON form."""
    verdict = Verdict(Answer(verdict["verdict"])).as_json() | verdict  # Format 1 has fewer keys.
    lines = [f"{verdict['verdict']}: {verdict['reason']}" if verdict["reason"] else verdict["verdict"]]
    if (state := verdict["trained_state"]) and (state != verdict["verdict"] or state == Answer.DIVERGED):
        lines.append(f"Trained state: {'not seen' if state == Answer.UNVERIFIABLE else state}")
    if verdict["likely_cause"]:
        lines.append(f"Likely cause: {verdict['likely_cause']}")
    if verdict["located"]:
        lines.append(f"Located: {verdict['located']['text']}")
    if (count := verdict["num_differences"]) > 1:
        rest = count - len(verdict["differences"])
        texts = [*(each["text"] for each in verdict["differences"]), *([f"and {rest} more"] if rest else [])]
        lines += _listed(f"Differences ({count})", texts)
    if verdict["covered"]:
        others = verdict["compared"].get(OTHER_VALUES) if OTHER_VALUES not in verdict["covered"] else None
        lines.append(f"Compared: {verdict['covered']}" + (f", {others} {OTHER_VALUES}" if others else ""))
    lines += _listed("Ignored", [f"{why}: {', '.join(names)}" for why, names in verdict["ignored"].items()])
    lines += _listed("Not seen", verdict["unseen"])
    lines += _listed("Not rebuilt", verdict["not_rebuilt"])
    lines += _listed("Changed", verdict["changes"])
    if (
        verdict["first_divergence"]
        and not verdict["changes"]
        and not verdict["likely_cause"]
        and state != Answer.IDENTICAL
    ):
        lines.append("Nothing that the records hold has changed, so look for a cause in the code itself.")
    if patterns := verdict["suggested_ignore"]:
        lines += [
            "If these may differ, set job.verify.ignore in the config to:",
            f"  ignore: {json.dumps(patterns)}",
        ]
    return "\n".join(lines)


def _listed(title: str, items: list[str]) -> list[str]:
    return [f"{title}:", *(f"  {item}" for item in items)] if items else []
