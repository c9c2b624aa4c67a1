"""What the regression check shows in Prefect: its report, its event, and the job's trend."""

from prefect import get_run_logger

from prefect_reprise.flows import artifacts, markdown
from prefect_reprise.flows.plots import line_plot
from prefect_reprise.tasks.models.report import Report
from prefect_reprise.tasks.runs.history import history_of
from prefect_reprise.tasks.status.summary import history_entry
from prefect_reprise.tasks.status.values import describe_metrics
from rank_runtime.config.schema import job_of
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger
from rank_runtime.s3.history import baseline_among

_MAX_METRICS_IN_EVENT = 50  # The server refuses large events.
_MAX_PLOTS, _MAX_NIGHTS, _MAX_ROWS = 8, 200, 30


def show_report(run: RunFolder, report: Report) -> None:
    """Log the report, show it with the trend, and emit the event on which automations trigger."""
    text = report.describe(run.facts.run_id)
    get_run_logger().info("%s", text)
    payload = report.as_json()
    payload |= {
        "metrics": payload["metrics"][:_MAX_METRICS_IN_EVENT],
        "run_id": run.facts.run_id,
        "text": text,
    }
    artifacts.emit_job_event(
        f"reprise.regression.{report.verdict.replace(' ', '-')}", run.facts.job_path, payload
    )
    artifacts.show_text("reprise-regression", "The regression check", report.verdict, text.splitlines())
    if not report.problem:
        _show_trend(run)


@artifacts.warn_on_error("The job's trend")
def _show_trend(run: RunFolder) -> None:
    """Plot each value with a limit over the job's runs up to this one. Other people's experiments are left out."""
    job, own = job_of(run.config), history_entry(Ledger(run))
    earlier = [entry for entry in history_of(job) if entry.timestamp < own.timestamp]
    shown = (each for each in earlier if (each.metrics or each.state == "failed") and not each.rerun_of)
    nights = [*(entry for entry in shown if not entry.is_experiment), own][-_MAX_NIGHTS:]
    baseline = next((entry for entry in earlier if entry.run_id == own.baseline), baseline_among([own]))
    limits, plots = dict(list(job.regression.parsed_limits.items())[:_MAX_PLOTS]), []
    for name, limit in limits.items():
        values = ((number, entry.metrics.get(name, "nan")) for number, entry in enumerate(nights, 1))
        curves = {
            "each run's mean over its elements": [(float(number), float(value)) for number, value in values]
        }
        if baseline and isinstance(level := baseline.metrics.get(name), float):
            bound = level - limit.excess(level, level) * limit.direction
            curves[f"baseline {baseline.run_id}"] = [(1, level), (len(nights), level)]
            curves[f"limit {limit}"] = [(1, bound), (len(nights), bound)]
        if any(name in entry.metrics for entry in nights):
            plots.append(line_plot(name, curves, x_names=[entry.timestamp[:10] for entry in nights]))
    rows = (
        [
            each.run_id,
            each.timestamp[:10],
            each.regression or each.state,
            describe_metrics(each.metrics, _MAX_PLOTS),
        ]
        for each in nights[: -_MAX_ROWS - 1 : -1]
    )
    parts = [*map(markdown.image, plots), markdown.table(["run", "date", "verdict", "values"], rows)]
    artifacts.put("reprise-trend", f"The trend of {markdown.text(run.facts.job_path)}.", "\n\n".join(parts))
