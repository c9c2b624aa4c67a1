"""The regression check of a finished run: find its job's baseline, judge the limits, and store the report."""

import math
import time
from collections import defaultdict
from statistics import fmean

from prefect_reprise.tasks.find import look_up_run
from prefect_reprise.tasks.models.report import (
    NO_BASELINE,
    NOT_JUDGED,
    PASSED,
    REGRESSED,
    Report,
    has_limits,
    report_of,
)
from prefect_reprise.tasks.models.verdict import Answer
from prefect_reprise.tasks.records import Record, is_needed_to_compare_training, open_record
from prefect_reprise.tasks.regression.limits import Judgement, judge_limits, lost_values
from prefect_reprise.tasks.runs.history import (
    history_in_run_dir,
    history_of,
    last_passed,
    lost_baseline,
    note_baseline,
)
from prefect_reprise.tasks.verify.changes import commits_between
from prefect_reprise.tasks.verify.compare import compare
from rank_runtime.config.schema import Job
from rank_runtime.errors import RepriseError
from rank_runtime.record.binding import current_job_config
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.s3.history import HistoryEntry, baseline_among


def check_regression(run: RunFolder) -> Report | None:
    """Return the report on a run that has limits and has succeeded, and None for any other.

    A run is judged once, so that a retry cannot rewrite its job's past. Only one whose baseline could not be read
    is judged again.
    """
    ledger = Ledger(run)
    if not has_limits(run) or ledger.run_state() is not State.SUCCEEDED:
        return None
    if (report := report_of(run)) and not report.problem:
        return report
    job, num_additions = current_job_config(ledger), len(run.additions)
    try:
        history = history_of(job)
        # The job may have had its baseline before it had a store.
        entry = baseline_among(history) or baseline_among(history_in_run_dir(job))
        if not entry and job.store.url and not run.facts.record:
            raise RepriseError(f"There are no credentials for {job.store.url}, where the job's history is.")
        if lost := lost_baseline(job, history, entry):
            report = _report(judge_limits(None, run), NOT_JUDGED)
            report.problem = (
                f"The baseline {lost} is gone. Put its folder back, or `reprise accept` another run."
            )
        elif entry:
            report = _against_baseline(run, entry, job)
            report.last_passed = last_passed(history, entry).reproduce_dir
        else:
            report = _without_baseline(run, job)
    except RepriseError as error:
        problem = f"The baseline cannot be read. `reprise resume {run.facts.run_id}` tries again. {error}"
        report = _report(judge_limits(None, run), NO_BASELINE)
        report.problem = problem
    report.num_additions = num_additions
    report.store(run.regression_file)
    return report_of(run)


def _against_baseline(run: RunFolder, entry: HistoryEntry, job: Job) -> Report:
    folder = look_up_run(entry.reproduce_dir)
    name = str(folder.root) if folder else entry.reproduce_dir
    baseline = open_record(name, run.private, job.store.credentials, is_needed_to_compare_training)
    verdict = compare(baseline, Record(run), only_training=True)
    lost = () if _is_experiment(run) else lost_values(baseline.folder, run)
    judgements = [*judge_limits(baseline.folder, run), *lost]
    report = _report(judgements, PASSED if any(each.verdict == PASSED for each in judgements) else NOT_JUDGED)
    report.baseline, report.baseline_record = entry.run_id, entry.reproduce_dir
    report.same_bits = {Answer.IDENTICAL: True, Answer.DIVERGED: False}.get(verdict.answer)
    report.first_difference = verdict.reason
    report.changes = [*commits_between(baseline.folder, run), *verdict.changes]
    return report


def _without_baseline(run: RunFolder, job: Job) -> Report:
    report = _report(judge_limits(None, run), NO_BASELINE)
    if report.verdict != REGRESSED and not _is_experiment(run):
        report.became_baseline_at = time.time()
        note_baseline(job, run.facts.run_id, report.became_baseline_at)
    return report


def _is_experiment(run: RunFolder) -> bool:
    return bool(run.additions or read_yaml(run.launch_info_file).get("is_experiment"))


def _report(judgements: list[Judgement], unless_regressed: str) -> Report:
    worst_first = sorted(judgements, key=lambda each: each.severity, reverse=True)
    return Report(
        verdict=REGRESSED if any(each.verdict == REGRESSED for each in judgements) else unless_regressed,
        metrics=[each.for_report() for each in worst_first],
        means=_means(judgements),
    )


def _means(judgements: list[Judgement]) -> dict[str, float | str]:
    values = defaultdict(list)
    for each in judgements:
        if each.value is not None:
            values[each.name].append(each.value)
    return {name: fmean(each) if all(map(math.isfinite, each)) else "nan" for name, each in values.items()}
