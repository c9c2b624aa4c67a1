"""The table of results: a row for each element, with the values that set it apart and its metrics."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TextIO

from prefect_reprise.tasks.config.request import is_placement_key
from prefect_reprise.tasks.records import Record
from rank_runtime.config.ignore_patterns import is_system_metric
from rank_runtime.config.schema import ELEMENT_NUMBER_PATH, job_of
from rank_runtime.config.trees import map_strings
from rank_runtime.errors import BadInput
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.rows import as_number, current_rows, storable_number
from rank_runtime.wording import did_you_mean

_LOWER_IS_BETTER = re.compile(
    r"loss|perplexity|(^|[\W_])(err|error|ppl|nll|r?mse|mae|[wc]er|fid|kl|bits|bp[bc]|norm|dist|distance)($|[\W_\d])"
)
_RATE = re.compile(r"per_|[/_]s$|throughput|speed|ps$|mfu|flops|util")
_NOT_COMPARED = ("job.scheduler.num_array_jobs", "script.hydra.settings", "script.hydra.cache")
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass
class Row:
    """One element of one run. The field names are those of the JSON."""

    run_id: str
    element: int | str
    state: str
    values: dict[str, Any]
    metrics: dict[str, Any]
    """The last value of each."""
    best: dict[str, float]


class Results:
    """The rows of one run or of several."""

    def __init__(self, records: Sequence[Record]) -> None:
        records = list({record.folder.facts.run_id: record for record in records}.values())
        jobs = (job_of(record.folder.config) for record in records)
        self._limits = {name: limit for job in jobs for name, limit in job.regression.parsed_limits.items()}
        self.rows = [row for record in records for row in self._rows_of(record)]
        trained = [row for row in self.rows if row.element != "reducer"]
        keys = dict.fromkeys(key for row in trained for key in row.values)
        self._keys = [key for key in keys if len({repr(row.values.get(key)) for row in trained}) > 1]
        for row in trained:
            row.values = {key: row.values.get(key) for key in self._keys}

    def _rows_of(self, record: Record) -> Iterator[Row]:
        run = record.folder
        for row in record.summary.rows:
            last, best = self._metrics_of(run, row.element)
            if row.index is not None:
                yield Row(
                    run.facts.run_id,
                    row.index,
                    str(row.state),
                    _values_in(run.configs.of(row.index)),
                    last,
                    best,
                )
            elif last:
                yield Row(run.facts.run_id, "reducer", str(row.state), {}, last, best)

    def _metrics_of(self, run: RunFolder, element: int) -> tuple[dict[str, Any], dict[str, float]]:
        last: dict[str, Any] = {}
        ranges: dict[str, tuple[float, float]] = {}
        for row in current_rows(run.metrics(element, 0)):
            for name, stored in row["values"].items():
                value = last[name] = as_number(stored)
                if type(value) in (int, float) and math.isfinite(value):
                    low, high = ranges.get(name, (value, value))
                    ranges[name] = min(low, value), max(high, value)
        return last, {
            name: low if self._is_lower_better(name) else high for name, (low, high) in ranges.items()
        }

    def _is_lower_better(self, name: str) -> bool:
        """A limit says which direction is bad. Without one, the name has to tell."""
        if name in self._limits and self._limits[name].direction:
            return self._limits[name].direction > 0
        is_cost = is_system_metric(name) and not _RATE.search(name.lower())
        return is_cost or bool(_LOWER_IS_BETTER.search(name.lower()))

    def _columns(self) -> dict[str, tuple[str, str]]:
        """The field of `Row` and the key in it, by the column's name. A metric never hides another column."""
        columns = {name: (name, "") for name in ("run_id", "element", "state")}
        columns |= {key: ("values", key) for key in self._keys}
        with_best = {name for row in self.rows for name in row.best}
        for metric in dict.fromkeys(name for row in self.rows for name in row.metrics):
            for name, field in [(metric, "metrics"), *([(f"{metric}_best", "best")] * (metric in with_best))]:
                columns[f"metrics.{name}" if name in columns else name] = field, metric
        return columns

    def flat_rows(self) -> list[dict[str, Any]]:
        """Return the rows with a key for each column."""
        columns = self._columns()
        return [{name: _cell(row, *place) for name, place in columns.items()} for row in self.rows]

    def sort(self, column: str | None, *, reverse: bool = False) -> None:
        """Sort by a column, a metric's best first. Rows without a value there, or with NaN, come last."""
        if column is None:
            self.rows = self.rows[::-1] if reverse else self.rows
            return
        if column not in (columns := self._columns()):
            hint = did_you_mean(column, columns) or f" There are {', '.join(list(columns)[:20])}."
            raise BadInput(f"--sort {column}: there is no such column.{hint}")
        field, key = columns[column]
        cells = [(_cell(row, field, key), row) for row in self.rows]
        present = [(cell, row) for cell, row in cells if cell is not None and cell == cell]
        is_descending = field in ("metrics", "best") and not self._is_lower_better(key)
        present.sort(
            key=lambda pair: (0, pair[0], "") if isinstance(pair[0], int | float) else (1, 0, str(pair[0])),
            reverse=is_descending != reverse,
        )
        self.rows = [row for _, row in present] + [row for cell, row in cells if cell is None or cell != cell]

    def as_json(self) -> list[dict[str, Any]]:
        return [
            asdict(row) | {"metrics": {name: storable_number(value) for name, value in row.metrics.items()}}
            for row in self.rows
        ]

    def write_csv(self, file: TextIO) -> None:
        """A spreadsheet would run text such as `=A1` as a formula, so that gets an apostrophe in front."""

        def as_text(text: str) -> str:
            return (
                f"'{text}"
                if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r"))
                else text
            )

        rows = self.flat_rows()
        # Text is quoted, or a spreadsheet that splits at semicolons would find a formula in the middle of it.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(as_text, rows[0]))
        writer.writerows(map_strings(as_text, list(row.values())) for row in rows)


def _cell(row: Row, field: str, key: str) -> Any:
    value = getattr(row, field)
    return value.get(key) if isinstance(value, dict) else value


def _values_in(node: Any, prefix: str = "") -> dict[str, Any]:
    """Return the config's values by their dotted keys. A list counts as one value."""
    values: dict[str, Any] = {}
    for name, value in node.items():
        key = f"{prefix}{name}"
        if is_placement_key(key) or key in (*_NOT_COMPARED, ".".join(ELEMENT_NUMBER_PATH)):
            continue
        if isinstance(value, dict):
            values |= _values_in(value, f"{key}.")
        else:
            values[key.removeprefix("script.hydra.config.")] = value
    return values
