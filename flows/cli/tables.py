"""Runs, as a person reads them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from rich.table import Column, Table
from rich.text import Text

_STYLE = {"succeeded": "green", "failed": "red", "running": "cyan", "cancelled": "yellow"}
_MOST_ROWS = 20
_BAR_WIDTH = 20


def table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    result = Table(*(Column(Text(name)) for name in columns), box=None, pad_edge=False, header_style="dim")
    result.columns[0].no_wrap = True
    for column in result.columns:
        column.overflow = "fold"
    for row in rows:
        cells = ("" if cell is None else str(cell) for cell in row)
        result.add_row(*(Text(cell, style=_STYLE.get(cell, "")) for cell in cells))
    return result


def _progress(row: dict[str, Any]) -> str:
    if row["step"] is None or not row["num_steps"]:
        return "" if row["step"] is None else f"step {row['step']}"
    filled = min(_BAR_WIDTH, _BAR_WIDTH * row["step"] // row["num_steps"])
    return f"{'#' * filled:.<{_BAR_WIDTH}} {row['step']}/{row['num_steps']}"


def elements_table(summary: dict[str, Any]) -> Table:
    rows = summary["elements"]
    counts = Counter(row["state"] for row in rows)
    if is_cut := len(rows) > _MOST_ROWS:
        rows = sorted(rows, key=lambda row: (row["state"] != "failed", row["state"] != "running"))[
            :_MOST_ROWS
        ]
    result = table(
        ["element", "state", "attempts", "job", "progress"],
        (
            [
                "reducer" if row["index"] is None else row["index"],
                row["state"],
                row["attempts"],
                row["job_id"],
                _progress(row),
            ]
            for row in [*rows, *filter(None, [summary["reducer"]])]
        ),
    )
    if is_cut:
        result.caption = "In all: " + ", ".join(f"{count} {state}" for state, count in counts.items())
    return result
