"""A run's elements, jobs and curves in the Prefect UI: while it trains, and at its end."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import quote
from uuid import UUID

from prefect_reprise.flows import artifacts, markdown
from prefect_reprise.flows.plots import MAX_CURVES, line_plot
from prefect_reprise.flows.server import in_thread
from prefect_reprise.tasks.models.summary import ElementRow, Summary
from prefect_reprise.tasks.status.summary import summarize
from prefect_reprise.tasks.status.values import curves_of, describe_metrics, legend_of, metrics_to_plot
from rank_runtime.backoff import Backoff
from rank_runtime.record.entries import Started
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.record.model import element_name
from rank_runtime.wording import first_few

_KEY, _AT_THE_END = "reprise-elements", "The elements, and where the time went."
_MAX_ROWS, _MAX_LINES, _MAX_PLOTS = 500, 20, 8
_MIN_PAUSE_S, _MAX_PAUSE_S = 5, 300
_SHARE_OF_A_CORE, _FREE_S = 0.005, 0.2
"""What a refresh takes beyond `_FREE_S` of a core, as with millions of rows, puts the next one off."""
_LAST_REFRESH_TIMEOUT_S = 5


@artifacts.warn_on_error("The run's results")
def show_results(run: RunFolder, flow_run_id: UUID | None = None) -> None:
    """Show how the run has ended, and its record on S3."""
    _show(Ledger(run), _AT_THE_END, flow_run_id)
    if record := run.facts.record:  # A browser cannot open an s3:// address, so it is shown for copying.
        text = markdown.paragraphs([record, f"To repeat the run on any machine: reprise rerun {record}"])
        artifacts.put("reprise-record", "The record on S3.", text, flow_run_id)


def has_results(flow_run_id: UUID) -> bool:
    """Whether `show_results` has been called for this flow run."""
    return bool((shown := artifacts.find(_KEY, flow_run_id)) and shown.description == _AT_THE_END)


@contextmanager
def showing_progress(run: RunFolder) -> Iterator[None]:
    """Refresh the view for as long as the block lasts: less and less often, and more rarely if that is costly."""
    is_over = threading.Event()

    def refresh() -> None:
        ledger, backoff, cost_s = None, Backoff(_MIN_PAUSE_S, _MAX_PAUSE_S, share=0.1), 0.0
        while not is_over.wait(max(backoff.pause_s, cost_s / _SHARE_OF_A_CORE)):
            began = time.thread_time()
            with suppress(
                Exception
            ):  # The server may be down, and the end of the run shows it all once more.
                (ledger := ledger or Ledger(run)).refresh()
                _show(ledger, f"The elements, as of {time.strftime('%F %T %Z')}.", None, is_over)
            cost_s = max(0.0, time.thread_time() - began - _FREE_S)

    thread = in_thread(refresh)
    try:
        yield
    finally:
        is_over.set()
        thread.join(_LAST_REFRESH_TIMEOUT_S)


def _show(
    ledger: Ledger, description: str, flow_run_id: UUID | None, is_over: threading.Event | None = None
) -> None:
    run, summary = ledger.run, summarize(ledger)
    lines = [
        *([artifacts.describe_cancel(run)] if ledger.is_cancelled else []),
        *_describe_jobs(ledger),
        *summary.describe_evaluations(),
        *([summary.time.describe()] if summary.time else []),
        f"Folder: {run.root}",
        f"Record: {run.facts.record or 'local only'}",
        *summary.describe_resumes()[-_MAX_LINES:],
        *(f"Warning: {text}" for text in summary.warnings[:_MAX_LINES]),
    ]
    shown = {_KEY: (description, f"{_table(summary)}\n\n{markdown.paragraphs(lines)}")}
    if plots := _plots(run, summary):
        shown["reprise-curves"] = "Rank 0's curves.", "\n\n".join(map(markdown.image, plots))
    if url := summary.wandb:
        shown["reprise-wandb"] = "The run in W&B.", f"[{markdown.text(url)}]({quote(url, safe=':/')})"
    for key, (about, content) in shown.items():
        if not (is_over and is_over.is_set()):
            artifacts.put(key, about, content, flow_run_id)


def _describe_jobs(ledger: Ledger) -> list[str]:
    if not ledger.run.facts.submits_slurm_jobs:
        return []
    nodes = {each.allocation: each.nodes for each in ledger.all(Started)}
    jobs = [
        f"{job_id} ({f'started on {nodes[each.number]}' if each.number in nodes else 'queued'})"
        for each in ledger.working_allocations()
        if (job_id := ledger.job_id(each.number))
    ]
    return [f"Slurm jobs: {', '.join(first_few(jobs, _MAX_LINES))}."] if jobs else []


def _is_not_finite(row: ElementRow) -> bool:
    return any(value in ("nan", "inf", "-inf") for value in row.metrics.values())


def _plots(run: RunFolder, summary: Summary) -> list[str]:
    """They have the elements that are running, up to half of them some that have gone to NaN, and then the first."""
    rows = [row for row in summary.elements if row.metrics]
    lost = list(filter(_is_not_finite, rows))[: MAX_CURVES // 2]
    ranked = [*lost, *sorted(rows, key=lambda row: row.state is not State.RUNNING)]
    elements = sorted(list(dict.fromkeys(row.element for row in ranked))[:MAX_CURVES])
    curves = {legend_of(run, element): curves_of(run, element) for element in elements}
    names = metrics_to_plot(run, dict.fromkeys(name for own in curves.values() for name in own))
    return [
        line_plot(name, {legend: own[name] for legend, own in curves.items() if name in own})
        for name in names[:_MAX_PLOTS]
    ]


def _table(summary: Summary) -> str:
    rows = sorted(
        summary.elements, key=lambda row: (row.state is not State.FAILED, row.state is not State.RUNNING)
    )
    rows = sorted(rows[:_MAX_ROWS], key=lambda row: row.element)
    cells = (
        [
            *(
                element_name(row.element),
                row.label,
                f"{row.state}{', NaN' * _is_not_finite(row)}",
                row.attempts,
            ),
            *(row.job_id, row.step, describe_metrics(row.metrics, 6)),
        ]
        for row in filter(None, [*rows, summary.reducer])
    )
    columns = ["element", "values", "state", "attempts", "Slurm job", "step", "latest metrics"]
    left_out = len(summary.elements) - len(rows)
    return markdown.table(columns, cells) + f"\n\n`reprise status --json` has {left_out} more." * bool(
        left_out
    )
