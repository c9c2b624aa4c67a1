"""A run's stored regression report, and its forms as text and as an exit code."""

from typing import Any

from rank_runtime.record.files import check_version, read_json
from rank_runtime.record.folder import RunFolder

NO_BASELINE = "no baseline"
_EXIT_CODE_OF_REGRESSION = 5
_MAX_METRICS = 12


def has_limits(run: RunFolder) -> bool:
    """Whether the run is to be judged. A rerun is not, since its verdict says more."""
    changes = (change for each in (run.configs.changes or {}).values() for change in each)
    limits = run.config["job"].get("regression", {}).get("limits", {})
    is_set = any(limit is not None for limit in limits.values())
    return not run.facts.rerun and (
        is_set or any(each["path"][:2] == ["job", "regression"] for each in changes)
    )


def stored_report(run: RunFolder) -> dict[str, Any] | None:
    """Return the run's report, if it has been judged."""
    path = run.regression_file
    return check_version(read_json(path), path) if path.exists() else None


def exit_code_of(report: dict[str, Any]) -> int:
    """A baseline that could not be read is a failure, or an outage would let a bad night pass."""
    return _EXIT_CODE_OF_REGRESSION if report["verdict"] == "regressed" else int(bool(report["problem"]))


def headline(report: dict[str, Any]) -> str:
    """One line, with the worst of the broken limits."""
    against = f" against the baseline {report['baseline']}" if report["baseline"] else ""
    if report["verdict"] == "regressed":
        return f"Regressed{against}: {report['metrics'][0]['text']}"
    if report["baseline"]:
        same = ", with the same bits as the baseline" if report["same_bits"] else ""
        unjudged = sorted({each["name"] for each in report["metrics"] if each["verdict"] == "not judged"})
        return f"Passed{against}{same}." + (f" Not judged: {', '.join(unjudged)}." if unjudged else "")
    if report["became_baseline_at"]:
        return "No baseline yet, so this run becomes it."
    return (
        report["problem"]
        or "No baseline yet for runs of this name. A run with overrides becomes it only if you accept it."
    )


def describe(report: dict[str, Any], run_id: str) -> str:
    """The whole report: how far each value has moved, where the runs first differ, what changed, and what to do."""
    metrics = [] if report["verdict"] == NO_BASELINE else report["metrics"]
    lines = [headline(report), *(f"  {each['text']}" for each in metrics[:_MAX_METRICS])]
    if (rest := len(metrics) - _MAX_METRICS) > 0:
        lines.append(f"  and {rest} more, none of them worse; see `reprise status --json`")
    if report["same_bits"] is False:
        lines.append(f"First difference: {report['first_difference']}")
    elif report["first_difference"]:
        lines.append(f"The bits could not be compared: {report['first_difference']}")
    elif report["same_bits"] and report["verdict"] == "regressed":
        lines.append("The training has the same bits as the baseline.")
    if report["changes"]:
        lines += ["Changed:", *(f"  {change}" for change in report["changes"])]
    if report["verdict"] == "regressed" and report["baseline"]:
        lines.append(f"Find the cause with: reprise bisect {report['baseline_record']} {run_id}")
        lines.append(f"If it is meant to be so: reprise accept {run_id}")
    elif report["verdict"] == NO_BASELINE and not (report["became_baseline_at"] or report["problem"]):
        lines.append(f"To make it the baseline: reprise accept {run_id}")
    return "\n".join(lines)
