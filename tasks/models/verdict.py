"""The verdict of a comparison, and its forms as JSON, as text and as an exit code."""

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from pydantic import AliasChoices, Field, computed_field

from rank_runtime.config.elements import element_label
from rank_runtime.config.trees import map_strings
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.model import Element, Model
from rank_runtime.secrets import redact
from rank_runtime.wording import first_few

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
    element: Element = None
    step: int | None = None
    rank: int | None = None
    is_trained_state: bool = False
    last_equal_step: int | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def text(self) -> str:
        place = [
            "" if self.element is None else element_label(self.element),
            "" if self.step is None else f"step {self.step}",
            "" if self.rank is None else f"rank {self.rank}",
            f"{self.kind} {self.name}",
        ]
        return f"{', '.join(filter(None, place))}: {self.detail}"


class Located(Model):
    """The module in which two replays first differ. If there is none, `text` says why."""

    module: str | None = None
    what: str | None = None
    step: int | None = None
    rank: int | None = None
    text: str


class Verdict(Model):
    """The full result of a comparison."""

    answer: Answer = Field(validation_alias=AliasChoices("verdict", "answer"), serialization_alias="verdict")
    reason: str | None = None
    first_divergence: Divergence | None = None
    changes: list[str] = []
    covered: str | None = None
    located: Located | None = None
    trained_state: Answer | None = None
    """The answer for the weights alone: the tracked tensors, and the arrays in files of weights."""
    differences: list[Divergence] = []
    """The first few differences, with each name only once."""
    num_differences: int = 0
    likely_cause: str | None = None
    compared: dict[str, int] = {}
    ignored: dict[str, list[str]] = {}
    """The names that were left out, by the pattern or the rule responsible."""
    unseen: list[str] = []
    suggested_ignore: list[str] | None = None
    suggested_timings: list[str] = []
    not_rebuilt: list[str] = []

    @classmethod
    def unverifiable(cls, reason: object) -> "Verdict":
        return Verdict(answer=Answer.UNVERIFIABLE, reason=str(reason))

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.answer]

    def as_json(self) -> dict[str, Any]:
        redacted: dict[str, Any] = map_strings(redact, super().as_json())
        return redacted

    def describe(self) -> str:
        """Return the text that the command line prints."""
        lines = [f"{self.answer}: {self.reason}" if self.reason else self.answer]
        if (state := self.trained_state) and (state is not self.answer or state is Answer.DIVERGED):
            lines.append(f"Trained state: {'not seen' if state is Answer.UNVERIFIABLE else state}")
        if self.likely_cause:
            lines.append(f"Likely cause: {self.likely_cause}")
        if self.located:
            lines.append(f"Located: {self.located.text}")
        if (count := self.num_differences) > 1:
            texts = [each.text for each in self.differences]
            lines += _listed(f"Differences ({count})", first_few(texts, len(texts), total=count))
        if self.covered:
            others = self.compared.get(OTHER_VALUES) if OTHER_VALUES not in self.covered else None
            lines.append(f"Compared: {self.covered}" + (f", {others} {OTHER_VALUES}" if others else ""))
        lines += _listed("Ignored", [f"{why}: {', '.join(names)}" for why, names in self.ignored.items()])
        lines += _listed("Not seen", self.unseen)
        lines += _listed("Not rebuilt", self.not_rebuilt)
        lines += _listed("Changed", self.changes)
        if self.first_divergence and not (self.changes or self.likely_cause or state is Answer.IDENTICAL):
            lines.append("Nothing that the records hold has changed, so look for a cause in the code itself.")
        if self.suggested_timings:
            lines.append("If these measure the machine, say so in the config's job section:")
            lines.append(f"  metrics: {json.dumps(dict.fromkeys(self.suggested_timings, 'timing'))}")
        is_covered = all(each.name.endswith(tuple(self.suggested_timings)) for each in self.differences)
        if self.suggested_ignore and not is_covered:
            lines.append("If these may differ, set job.verify.ignore in the config to:")
            lines.append(f"  ignore: {json.dumps(self.suggested_ignore)}")
        return redact("\n".join(lines))


class RerunVerdict(Verdict):
    """The content of a rerun's `verdict.json`."""

    original: str
    run_id: str
    run_dir: str


def verdict_of(run: RunFolder) -> RerunVerdict | None:
    return RerunVerdict.stored_at(run.verdict_file)


def _listed(title: str, items: list[str]) -> list[str]:
    return [f"{title}:", *(f"  {item}" for item in items)] if items else []
