"""The report of a regression check, and its forms as text and as an exit code."""

from rank_runtime.record.folder import RunFolder
from rank_runtime.record.model import Element, Model

PASSED, REGRESSED, NOT_JUDGED, NO_BASELINE = "passed", "regressed", "not judged", "no baseline"
_EXIT_CODES = {NOT_JUDGED: 4, REGRESSED: 5}
_MAX_METRICS = 12


class JudgedValue(Model):
    """One value of one element, beside the baseline's. A number that is not finite is text."""

    name: str
    element: Element
    baseline: float | str | None
    value: float | str | None
    limit: str
    verdict: str
    text: str


class Report(Model):
    """The content of a run's `regression.json`."""

    verdict: str
    metrics: list[JudgedValue]
    """The worst first."""
    means: dict[str, float | str]
    """Each value's mean over the elements, which is what the job's history keeps."""
    changes: list[str] = []
    baseline: str | None = None
    baseline_record: str | None = None
    last_passed: str | None = None
    """The newest earlier run that was within the limits of the same baseline."""
    same_bits: bool | None = None
    first_difference: str | None = None
    became_baseline_at: float | None = None
    problem: str | None = None
    """Why the baseline could not be read."""
    num_additions: int = 0

    @property
    def exit_code(self) -> int:
        """A baseline that could not be read is a failure, or an outage would let a bad night pass."""
        return _EXIT_CODES.get(self.verdict, int(bool(self.problem)))

    def headline(self) -> str:
        """One line, with the worst of the broken limits."""
        against = f" against the baseline {self.baseline}" if self.baseline else ""
        if self.verdict == REGRESSED:
            return f"Regressed{against}: {self.metrics[0].text}"
        if self.verdict == NOT_JUDGED:
            return f"Not judged: {self.problem or f'no limit could be applied{against}.'}"
        if self.baseline:
            same = ", with the same bits as the baseline" if self.same_bits else ""
            unjudged = sorted({each.name for each in self.metrics if each.verdict == NOT_JUDGED})
            return f"Passed{against}{same}." + (f" Not judged: {', '.join(unjudged)}." if unjudged else "")
        if self.became_baseline_at:
            return "No baseline yet, so this run becomes it."
        return (
            self.problem
            or "No baseline yet for runs of this name. A run with overrides becomes it only if you accept it."
        )

    def describe(self, run_id: str) -> str:
        """How far each value has moved, where the runs first differ, what changed, and what to do."""
        metrics = [] if self.verdict == NO_BASELINE else self.metrics
        lines = [self.headline(), *(f"  {each.text}" for each in metrics[:_MAX_METRICS])]
        if (rest := len(metrics) - _MAX_METRICS) > 0:
            lines.append(f"  and {rest} more, none of them worse; see `reprise status --json`")
        if self.same_bits is False:
            lines.append(f"First difference: {self.first_difference}")
        elif self.first_difference:
            lines.append(f"The bits could not be compared: {self.first_difference}")
        elif self.same_bits and self.verdict == REGRESSED:
            lines.append("The training has the same bits as the baseline.")
        if self.changes:
            lines += ["Changed:", *(f"  {change}" for change in self.changes)]
        if self.verdict == REGRESSED and self.baseline:
            lines.append(
                f"Find the cause with: reprise bisect {self.last_passed or self.baseline_record} {run_id}"
            )
            lines.append(f"If it is meant to be so: reprise accept {run_id}")
        elif self.verdict == NOT_JUDGED or (
            self.verdict == NO_BASELINE and not (self.became_baseline_at or self.problem)
        ):
            lines.append(f"To make it the baseline: reprise accept {run_id}")
        return "\n".join(lines)


def report_of(run: RunFolder) -> Report | None:
    """Return None too if the run has been given more elements since it was judged."""
    report = Report.stored_at(run.regression_file)
    return report if report and report.num_additions >= len(run.additions) else None


def has_limits(run: RunFolder) -> bool:
    """Whether the run is to be judged. A rerun is not, since its verdict says more."""
    changes = (change for each in (run.configs.changes or {}).values() for change in each)
    limits = run.config["job"].get("regression", {}).get("limits", {})
    is_set = any(limit is not None for limit in limits.values())
    return not run.facts.rerun and (
        is_set or any(each["path"][:2] == ["job", "regression"] for each in changes)
    )
