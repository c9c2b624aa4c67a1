"""What a bisection looks for, and so how much each trial must train."""

from dataclasses import dataclass

from prefect_reprise.tasks.models.report import NOT_JUDGED, REGRESSED
from prefect_reprise.tasks.models.verdict import Answer, Verdict
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.regression.limits import judge_limits
from prefect_reprise.tasks.verify.apart import compare_apart
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.config.elements import REDUCER, Configs
from rank_runtime.config.ignore_patterns import is_system_metric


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
        if not self.limit:
            verdict = self.compare(good, trial)
            return verdict.answer is Answer.DIVERGED or (False if verdict.compared else None)
        for each in judge_limits(good.folder, trial.folder, limits_in):
            if (each.name, each.element) == (self.limit, self.element):
                return (
                    None
                    if each.verdict == NOT_JUDGED and each.baseline is not None
                    else each.verdict == REGRESSED
                )
        return False


def has_result(run: Record) -> bool:
    """True if the run has succeeded, or was stopped by `on_nan`. That breaks limits as a NaN at the end does."""
    return run.summary.state == "succeeded" or "job.recovery.on_nan" in (run.summary.reason or "")


def goal_in_training(good: Record, bad: Record, limits_in: Configs) -> Goal | None:
    """A broken limit, or else the first difference in the steps. Neither needs the runs' weights."""
    judged = judge_limits(good.folder, bad.folder, limits_in) if has_result(bad) else []
    if broken := [each for each in judged if each.verdict == REGRESSED and each.element is not None]:
        # A timing is noisy, and the reducer needs every element.
        best = max(
            broken, key=lambda each: (not is_system_metric(each.name), each.element != REDUCER, each.severity)
        )
        return Goal(f"what breaks a limit ({best.describe()})", best.element, limit=best.name)
    if not (found := compare(good, bad, only_training=True).first_divergence):
        return None
    end_step = None if found.step is None or found.element == REDUCER else found.step + 1
    return Goal(f"what changes the bits ({found.text})", found.element, end_step=end_step)


def goal_in_files(good: Record, bad: Record) -> Goal | None:
    """The first difference of any kind, for runs whose steps agree."""
    found = compare_apart(good, bad).first_divergence
    if not found or found.kind != "file":
        return None
    return Goal(f"what changes the bits ({found.text})", None, needs_files=True)
