"""The regression check of a finished run: find its job's baseline, judge the limits, and store the report."""

import math
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from prefect_reprise.tasks.regression.limits import PASSED, REGRESSED, Judgement, judge_limits, lost_values
from prefect_reprise.tasks.regression.report import NO_BASELINE, has_limits, stored_report
from prefect_reprise.tasks.reruns.history import history_in_run_dir, history_of
from prefect_reprise.tasks.reruns.records import Record, is_needed_to_compare_training, open_record
from prefect_reprise.tasks.runs import look_up_run
from prefect_reprise.tasks.verify.changes import commits_between
from prefect_reprise.tasks.verify.compare import compare
from prefect_reprise.tasks.verify.verdict import Answer
from rank_runtime.config.schema import Job
from rank_runtime.errors import RepriseError
from rank_runtime.record.binding import current_job_config
from rank_runtime.record.files import read_yaml, with_version, write_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State, add_note
from rank_runtime.s3.history import HistoryEntry, baseline_among
from rank_runtime.secrets import redact_all


def check_regression(run: RunFolder) -> dict[str, Any] | None:
    """Return the report on a run that has limits and has succeeded, and None for any other.

    A run is judged once, so that a retry cannot rewrite its job's past. Only one whose baseline could not be read
    is judged again.
    """
    ledger = Ledger(run)
    if not has_limits(run) or ledger.run_state() is not State.SUCCEEDED:
        return None
    if (report := stored_report(run)) and not report["problem"]:
        return report
    job = current_job_config(ledger)
    try:
        history = history_of(job)
        # The job may have had its baseline before it had a store.
        entry = baseline_among(history) or baseline_among(history_in_run_dir(job))
        if not entry and job.store.url and not run.facts.record:
            raise RepriseError(f"There are no credentials for {job.store.url}, where the job's history is.")
        report = _against_baseline(run, entry, job) if entry else _without_baseline(run, history)
    except RepriseError as error:
        problem = f"The baseline cannot be read. `reprise resume {run.facts.run_id}` tries again. {error}"
        report = _report(judge_limits(None, run), problem=problem)
    write_json(run.regression_file, with_version(redact_all(report)))
    return stored_report(run)


def _against_baseline(run: RunFolder, entry: HistoryEntry, job: Job) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=run.private) as scratch:
        folder = look_up_run(entry["reproduce_dir"])
        name = str(folder.root) if folder else entry["reproduce_dir"]
        baseline = open_record(name, Path(scratch), job.store.credentials, is_needed_to_compare_training)
        verdict = compare(baseline, Record(run), only_training=True)
        return _report(
            [
                *judge_limits(baseline.folder, run),
                *(() if _is_experiment(run) else lost_values(baseline.folder, run)),
            ],
            baseline=entry["run_id"],
            baseline_record=entry["reproduce_dir"],
            same_bits={Answer.IDENTICAL: True, Answer.DIVERGED: False}.get(verdict.answer),
            first_difference=verdict.reason,
            changes=[*commits_between(baseline.folder, run), *verdict.changes],
        )


def _without_baseline(run: RunFolder, history: list[HistoryEntry]) -> dict[str, Any]:
    report = _report(judge_limits(None, run))
    if report["verdict"] == REGRESSED or _is_experiment(run):
        return report
    if lost := [entry["baseline"] for entry in history if entry.get("baseline")]:
        text = (
            f"The baseline {lost[-1]} is gone from the job's history, so this run takes its place. "
            "`reprise accept RUN` chooses another."
        )
        add_note(run, "baseline", text)
    return report | {"became_baseline_at": time.time()}


def _is_experiment(run: RunFolder) -> bool:
    return bool(read_yaml(run.launch_info_file).get("is_experiment"))


def _report(judgements: list[Judgement], **fields: Any) -> dict[str, Any]:
    has_regressed = any(each.verdict == REGRESSED for each in judgements)
    return {
        "verdict": REGRESSED if has_regressed else PASSED if "baseline" in fields else NO_BASELINE,
        "metrics": [
            each.as_json() for each in sorted(judgements, key=lambda each: each.severity, reverse=True)
        ],
        "means": _means(judgements),
        "changes": [],
        **dict.fromkeys(["baseline", "baseline_record", "same_bits", "first_difference"]),
        **dict.fromkeys(["became_baseline_at", "problem"]),
        **fields,
    }


def _means(judgements: list[Judgement]) -> dict[str, float | str]:
    """Each value's mean over the elements, which is what the job's history keeps."""
    values = defaultdict(list)
    for each in judgements:
        if each.value is not None:
            values[each.name].append(each.value)
    return {name: fmean(each) if all(map(math.isfinite, each)) else "nan" for name, each in values.items()}
