"""The tables that the commands print."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from rich.table import Column, Table
from rich.text import Text

from prefect_reprise.tasks.models.summary import ElementRow, Status, Summary
from prefect_reprise.tasks.status.values import describe_metrics
from rank_runtime.config.elements import element_label
from rank_runtime.record.model import element_name
from rank_runtime.s3.history import HistoryEntry, Progress
from rank_runtime.slurm.reasons import explain_pending
from rank_runtime.wording import printable

_STYLE = {"succeeded": "green", "failed": "red", "regressed": "red", "running": "cyan", "cancelled": "yellow"}
_MAX_ROWS = 20
_MAX_FAULTS = 5
_MAX_WARNINGS = 10
_MAX_TAGS = 4
_BAR_WIDTH = 16


def table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """A table whose cells are plain text, never markup."""
    result = Table(
        *(Column(Text(printable(name))) for name in columns), box=None, pad_edge=False, header_style="dim"
    )
    result.columns[0].no_wrap = True
    for column in result.columns:
        column.overflow = "fold"
    for row in rows:
        cells = ("" if cell is None else printable(str(cell)) for cell in row)
        result.add_row(*(Text(cell, style=_STYLE.get(cell, "")) for cell in cells))
    return result


def _progress(row: ElementRow) -> str:
    if row.step is None or not row.num_steps:
        return "" if row.step is None else f"step {row.step}"
    filled = min(_BAR_WIDTH, _BAR_WIDTH * row.step // row.num_steps)
    return f"{'#' * filled:.<{_BAR_WIDTH}} {row.step}/{row.num_steps}"


def elements_table(summary: Summary) -> Table:
    """A row for each element. Of a large run, those that have failed or are running come first."""
    rows = summary.elements
    counts = Counter(row.state for row in rows)
    if is_cut := len(rows) > _MAX_ROWS:
        rows = sorted(rows, key=lambda row: (row.state != "failed", row.state != "running"))[:_MAX_ROWS]
    cells = [
        {
            "element": element_name(row.element),
            "values": row.label,
            "state": row.state,
            "attempts": row.attempts,
            "job": row.job_id,
            "progress": _progress(row),
            "steps/s": row.steps_per_s if row.state == "running" or not row.num_steps else None,
            "metrics": describe_metrics(row.metrics),
        }
        for row in [*rows, *filter(None, [summary.reducer])]
    ]
    result = _without_empty_columns(cells)
    if is_cut:
        result.caption = "In all: " + ", ".join(f"{count} {state}" for state, count in counts.items())
    return result


def history_table(entries: list[HistoryEntry], baselines: set[str]) -> Table:
    """A row for each run. The project's folder is shown if there are several."""
    has_several_projects = len({entry.project_dir for entry in entries} - {None}) > 1
    cells = [
        {
            "run": entry.run_id,
            "job": entry.job_path,
            "project": entry.project_dir if has_several_projects else None,
            "state": entry.state,
            "progress": _progress_of_run(entry.progress),
            "tags": ", ".join(entry.tags[:_MAX_TAGS]),
            "rerun of": entry.rerun_of,
            "verdict": "baseline" if entry.run_id in baselines else entry.verdict or entry.regression,
            "metrics": describe_metrics(entry.metrics, 4),
            "command": entry.cmd,
        }
        for entry in entries
    ]
    return _without_empty_columns(cells)


def _progress_of_run(progress: Progress | None) -> str:
    if not progress or progress.step is None:
        return f"{progress.num_succeeded}/{progress.num_elements} elements" if progress else ""
    return f"step {progress.step}" + (f"/{progress.num_steps}" if progress.num_steps else "")


def results_table(rows: list[dict[str, Any]], *, has_several_runs: bool) -> Table:
    """The flat rows of `reprise results`, with their numbers rounded."""
    cells = [
        {name: f"{value:.5g}" if isinstance(value, float) else value for name, value in row.items()}
        | ({} if has_several_runs else {"run_id": None})
        for row in rows
    ]
    return _without_empty_columns(cells)


def _without_empty_columns(cells: list[dict[str, Any]]) -> Table:
    columns = [
        name
        for name in (cells or [{"element": None}])[0]
        if not cells or any(row[name] not in (None, "") for row in cells)
    ]
    return table(columns, ([row[name] for name in columns] for row in cells))


def survived_faults(summary: Summary) -> list[str]:
    """A line for each of the last few faults from which an element has recovered, and for each of the last resumes."""
    faults = [
        f"{element_label(row.element)} survived: {fault}"
        for row in summary.rows
        if row.state != "failed"
        for fault in row.survived
    ]
    rest = max(0, len(faults) - _MAX_FAULTS) + max(
        0, len(resumes := summary.describe_resumes()) - _MAX_FAULTS
    )
    more = [f"`reprise status --json` lists {rest} more."] if rest else []
    return [*faults[-_MAX_FAULTS:], *resumes[-_MAX_FAULTS:], *more]


def queued_jobs(summary: Status) -> list[str]:
    """A line for each reason for which jobs wait. An array may have thousands with the same."""
    by_reason = defaultdict(list)
    for job in (job for job in summary.jobs if job.state == "PENDING"):
        by_reason[job.reason].append(job.job_id)
    return [
        f"Slurm job {first}{f' and {len(rest):,} more are' if rest else ' is'} queued: {explain_pending(reason)}"
        for reason, (first, *rest) in by_reason.items()
    ]


def warnings(summary: Summary) -> list[str]:
    """A line for each of the run's last warnings."""
    num_earlier = len(summary.warnings) - _MAX_WARNINGS
    earlier = [f"{num_earlier:,} earlier warnings are in `reprise status --json`."] if num_earlier > 0 else []
    return [*earlier, *(f"warning: {text}" for text in summary.warnings[-_MAX_WARNINGS:])]
