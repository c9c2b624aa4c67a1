"""What a run leaves in the Prefect UI. The user's text stays text, and no failure here fails a flow."""

import base64
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from prefect import get_run_logger
from prefect.artifacts import create_image_artifact, create_link_artifact, create_markdown_artifact

from prefect_reprise.flows.plots import MAX_CURVES, line_plot
from prefect_reprise.tasks.status.summary import summarize
from prefect_reprise.tasks.status.timing import describe_time
from prefect_reprise.tasks.status.values import curve_of, describe_metrics, label_of, main_metric
from rank_runtime.record.folder import RunFolder, element_label
from rank_runtime.record.ledger import Ledger

_MAX_ROWS = 500
_MAX_WARNINGS = 20


@contextmanager
def report_may_fail(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        get_run_logger().warning("%s could not be stored in Prefect: %r", what, error)


def as_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def as_cell(value: object) -> str:
    """Markdown has no way to mean anything by a character reference."""
    return re.sub(r"[^\w ,=]|_", lambda match: f"&#{ord(match[0])};", "" if value is None else str(value))


def add_plot(key: str, description: str, svg: str) -> None:
    url = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    create_image_artifact(url, key=key, description=description)


def _table(summary: dict[str, Any]) -> str:
    rows = sorted(summary["elements"], key=lambda row: row["state"] != "failed")[:_MAX_ROWS]
    rows.sort(key=lambda row: row["index"])
    lines = [["element", "values", "state", "attempts", "Slurm job", "final metrics"], ["---"] * 6]
    for row in filter(None, [*rows, summary["reducer"]]):
        index = "reducer" if row["index"] is None else row["index"]
        cells = [
            index,
            row["label"],
            row["state"],
            row["attempts"],
            row["job_id"],
            describe_metrics(row["metrics"], 6),
        ]
        lines.append(list(map(as_cell, cells)))
    left_out = len(summary["elements"]) - len(rows)
    rest = f"\n\n`reprise status --json` has {left_out} more." if left_out else ""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) + rest


def _plot_curves(run: RunFolder) -> None:
    if name := main_metric(run):
        curves = {
            f"{element_label(element)} {label_of(run, element)}": curve
            for element in run.elements[:MAX_CURVES]
            if (curve := curve_of(run, element, name))
        }
        if curves:
            add_plot("reprise-curves", "Rank 0's curve, for the first elements.", line_plot(name, curves))


@report_may_fail("The run's artifacts")
def announce_run(run: RunFolder) -> None:
    summary = summarize(Ledger(run))
    places = f"Folder: {run.root}\nRecord: {run.facts.record or 'local only'}"
    places += "".join(f"\nWarning: {text}" for text in summary["warnings"][:_MAX_WARNINGS])
    report = f"{_table(summary)}\n\n{describe_time(summary['time'])}\n\n{as_block(places)}"
    create_markdown_artifact(
        report, key="reprise-elements", description="The elements, and where the time went."
    )
    _plot_curves(run)
    links = {"record": run.facts.record, "wandb": summary["wandb"]}
    for name, address in links.items():
        if address:
            create_link_artifact(quote(address, safe=":/"), as_cell(address), key=f"reprise-{name}")
