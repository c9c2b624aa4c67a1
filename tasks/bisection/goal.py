"""What a bisection looks for, and so how much each trial must train."""

import math
from dataclasses import dataclass, replace

from prefect_reprise.tasks.models.report import NOT_JUDGED, REGRESSED
from prefect_reprise.tasks.models.verdict import Answer, Verdict
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.regression.limits import Judgement, judge_limits
from prefect_reprise.tasks.status.values import meanings_of
from prefect_reprise.tasks.verify.apart import compare_apart
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.config.elements import REDUCER, Configs
from rank_runtime.config.limits import MEASURED

_FAR_BEYOND = 1e100  # For NaN and for a missing value. Unlike infinity, it can be subtracted from itself.


@dataclass(frozen=True)
class Goal:
    """The difference between the good run and the bad one. The field names are stored."""

    text: str
    element: int | None
    """The element in which it shows, which may be the reducer. None stands for a file."""
    limit: str | None = None
    """The name of the value that breaks its limit. Without one, any change of the bits counts."""
    end_step: int | None = None
    needs_files: bool = False
    level: float | None = None
    """The baseline's value, if the limit is broken against that and not against the good run's."""
    name: str | None = None
    """What differs first, if the weights differ too. Other logged values may then be timings, and do not count."""

    @property
    def only_element(self) -> int | None:
        """The one element that a trial trains, or None if it needs the whole run."""
        return None if self.needs_files or self.element == REDUCER else self.element

    def compare(self, first: Record, second: Record) -> Verdict:
        return (
            compare_apart(first, second) if self.needs_files else compare(first, second, only_training=True)
        )

    def is_bad(self, good: Record, trial: Record, limits_in: Configs) -> bool | None:
        """Whether a trial that has succeeded shows the difference. None if it gives no evidence."""
        if self.limit:
            return None if (excess := self.excess(good, trial, limits_in)) is None else excess > 0
        verdict = self.compare(good, trial)
        counted = (
            each for each in verdict.differences if each.kind != "metric" or self.name in (None, each.name)
        )
        return any(counted) or (False if verdict.compared else None)

    def excess(self, good: Record, run: Record, limits_in: Configs) -> float | None:
        """How far the run's value lies beyond the limit. It is within it if this is 0 or less."""
        for each in judge_limits(good.folder, run.folder, limits_in):
            if (each.name, each.element) == (self.limit, self.element):
                return _excess(each if self.level is None else replace(each, baseline=self.level))
        return 0


def _excess(judged: Judgement) -> float | None:
    if judged.verdict == NOT_JUDGED:
        return 0 if judged.baseline is None else None
    if judged.value is None or judged.baseline is None or not math.isfinite(judged.value):
        return _FAR_BEYOND
    return judged.limit.excess(judged.baseline, judged.value)


def has_result(run: Record) -> bool:
    """True if the run has succeeded, or was stopped by `on_nan`. That breaks limits as a NaN at the end does."""
    return run.summary.state == "succeeded" or "job.recovery.on_nan" in (run.summary.reason or "")


def goal_in_training(good: Record, bad: Record, limits_in: Configs) -> Goal | None:
    """A broken limit, or else the first difference in the steps. Neither needs the runs' weights."""
    judged = judge_limits(good.folder, bad.folder, limits_in) if has_result(bad) else []
    broken = [each for each in judged if each.verdict == REGRESSED and each.element is not None]
    if candidates := broken or _broken_against_the_baseline(judged, bad):
        is_timing = meanings_of(good.folder, bad.folder).is_timing
        # A timing is noisy, and the reducer needs every element.
        best = max(
            candidates,
            key=lambda each: (
                not (each.name in MEASURED or is_timing(each.name)),
                each.element != REDUCER,
                each.severity,
            ),
        )
        text = f"what breaks a limit ({best.describe()})"
        return Goal(text, best.element, limit=best.name, level=None if broken else best.baseline)
    verdict = compare(good, bad, only_training=True)
    if not (found := verdict.first_divergence):
        return None
    end_step = None if found.step is None or found.element == REDUCER else found.step + 1
    name = found.name if verdict.trained_state is Answer.DIVERGED else None
    return Goal(f"what changes the bits ({found.text})", found.element, end_step=end_step, name=name)


def _broken_against_the_baseline(judged: list[Judgement], bad: Record) -> list[Judgement]:
    """After a slow drift, the last step over the limit is smaller than the limit."""
    report = bad.summary.regression
    levels = {(each.name, each.element): each.baseline for each in report.metrics} if report else {}
    return [
        replace(each, baseline=level, verdict=REGRESSED)
        for each in judged
        if isinstance(level := levels.get((each.name, each.element)), float) and each.verdict != NOT_JUDGED
        if each.limit.excess(level, each.baseline or 0) <= 0 < each.limit.excess(level, each.value or 0)
    ]


def goal_in_files(good: Record, bad: Record) -> Goal | None:
    """The first difference of any kind, for runs whose steps agree."""
    found = compare_apart(good, bad).first_divergence
    if not found or found.kind != "file":
        return None
    return Goal(f"what changes the bits ({found.text})", None, needs_files=True)
