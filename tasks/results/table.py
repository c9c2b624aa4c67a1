"""The table of results: a row for each element, with the values that set it apart and its metrics."""

import csv
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TextIO

from prefect_reprise.tasks.config.request import is_placement_key
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.status.values import arguments_in, meanings_of
from rank_runtime.config.meanings import MAX, MIN
from rank_runtime.config.schema import ELEMENT_NUMBER_PATH
from rank_runtime.config.trees import map_strings
from rank_runtime.errors import BadInput
from rank_runtime.record.evaluations import all_rows
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.rows import as_number, storable_number
from rank_runtime.wording import did_you_mean, printable

_NOT_COMPARED = (
    "job.scheduler.num_array_jobs",
    "script.args",
    "script.flags",
    "script.hydra",
    ".".join(ELEMENT_NUMBER_PATH),
)
_EXTREMES = {"best": "best", "least": MIN, "most": MAX}
"""The ending of a column's name, by the field of `Row`."""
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
    """Only of the metrics whose direction is known."""
    least: dict[str, float]
    most: dict[str, float]


class Results:
    """The rows of one run or of several."""

    def __init__(self, records: Sequence[Record]) -> None:
        records = list({record.folder.facts.run_id: record for record in records}.values())
        self.meanings = meanings_of(*(record.folder for record in records))
        self.rows = [row for record in records for row in self._rows_of(record)]
        trained = [row for row in self.rows if row.element != "reducer"]
        keys = dict.fromkeys(key for row in trained for key in row.values)
        self._keys = [key for key in keys if len({repr(row.values.get(key)) for row in trained}) > 1]
        for row in trained:
            row.values = {key: row.values.get(key) for key in self._keys}

    def _rows_of(self, record: Record) -> Iterator[Row]:
        run = record.folder
        for row in record.summary.rows:
            metrics = self._metrics_of(run, row.element)
            if row.index is not None:
                yield Row(
                    run.facts.run_id,
                    row.index,
                    str(row.state),
                    _values_of(run.configs.of(row.index)),
                    *metrics,
                )
            elif metrics[0]:
                yield Row(run.facts.run_id, "reducer", str(row.state), {}, *metrics)

    def _metrics_of(self, run: RunFolder, element: int) -> tuple[dict[str, Any], ...]:
        """Return each metric's last, best, least and most value."""
        last, least, most = dict[str, Any](), dict[str, Any](), dict[str, Any]()
        for row in all_rows(run, element):
            for name, stored in row["values"].items():
                value = last[name] = as_number(stored)
                if type(value) in (int, float) and math.isfinite(value):
                    least[name], most[name] = (
                        min(value, least.get(name, value)),
                        max(value, most.get(name, value)),
                    )
        extremes = {MIN: least, MAX: most}
        best = {name: extremes[way][name] for name in least if (way := self.meanings.direction(name))}
        return last, best, least, most

    def _columns(self) -> dict[str, tuple[str, str]]:
        """The field of `Row` and the key in it, by the column's name. A metric never hides another column."""
        columns = {name: (name, "") for name in ("run_id", "element", "state")}
        columns |= {key: ("values", key) for key in self._keys}
        numbers = {name for row in self.rows for name in row.least}
        for metric in dict.fromkeys(name for row in self.rows for name in row.metrics):
            extremes = ["best"] if self.meanings.direction(metric) else ["least", "most"]
            for field in ["metrics", *extremes * (metric in numbers)]:
                name = f"{metric}_{_EXTREMES[field]}" if field in _EXTREMES else metric
                columns[f"metrics.{name}" if name in columns else name] = field, metric
        return columns

    def _column(self, name: str, option: str) -> tuple[str, str]:
        columns = self._columns()
        stem, _, ending = name.rpartition("_")
        if name in columns:
            return columns[name]
        if ending in (MIN, MAX) and f"{stem}_best" in columns:
            return "least" if ending == MIN else "most", columns[f"{stem}_best"][1]
        if ending == "best" and f"{stem}_{MIN}" in columns:
            raise _no_direction(option, stem)
        hint = did_you_mean(name, columns) or f" There are {', '.join(list(columns)[:20])}."
        raise BadInput(f"{option} {name}: there is no such column.{hint}")

    def best_element(self, column: str) -> int:
        """Return the element that is best by a column, as `--best` names it."""
        self.rows = [row for row in self.rows if row.element != "reducer"]
        field, key = self._column(column, "--best")
        if field == "metrics" and not self.meanings.direction(key):
            raise _no_direction("--best", key)
        self.sort(column)
        if field not in ("metrics", *_EXTREMES) or not math.isfinite(
            _number(_cell(self.rows[0], field, key))
        ):
            raise BadInput(f"--best {column}: no element has logged a finite number of that name.")
        return int(self.rows[0].element)

    def flat_rows(self) -> list[dict[str, Any]]:
        """Return the rows with a key for each column."""
        columns = self._columns()
        return [{name: _cell(row, *place) for name, place in columns.items()} for row in self.rows]

    def sort(self, column: str | None, *, reverse: bool = False) -> None:
        """The best come first if that is known, and else the least. Rows without a value, or with NaN, come last."""
        if column is None:
            self.rows = self.rows[::-1] if reverse else self.rows
            return
        field, key = self._column(column, "--sort")
        cells = [(_cell(row, field, key), row) for row in self.rows]
        present = [(cell, row) for cell, row in cells if cell is not None and cell == cell]
        is_descending = field == "most" or (
            field in ("metrics", "best") and self.meanings.direction(key) == MAX
        )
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
            is_formula = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r"))
            return "'" * is_formula + printable(text)

        rows = self.flat_rows()
        # Text is quoted, or a spreadsheet that splits at semicolons would find a formula in the middle of it.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(as_text, rows[0]))
        writer.writerows(map_strings(as_text, list(row.values())) for row in rows)


def _cell(row: Row, field: str, key: str) -> Any:
    value = getattr(row, field)
    return value.get(key) if isinstance(value, dict) else value


def _number(cell: Any) -> float:
    return cell if isinstance(cell, int | float) else math.nan


def _no_direction(option: str, metric: str) -> BadInput:
    return BadInput(
        f"{option}: nothing says whether less or more {metric} is better. Write {metric}_{MIN} or {metric}_{MAX}, "
        f"or declare it for later runs: job.metrics: {{{metric}: {MIN}}}."
    )


def _values_of(config: dict[str, Any]) -> dict[str, Any]:
    """Return all that the user may have swept."""
    script, arguments = config.get("script", {}), arguments_in(config)
    if "hydra" not in script:
        return _values_in(config) | arguments
    # The job's seed is only its number, and the values in a config group follow from the choice of that.
    own = _values_in(script["hydra"]["config"])
    groups = tuple(f"{name.replace('/', '.')}." for name in arguments.keys() - own.keys())
    return arguments | {
        key: each for key, each in own.items() if key in arguments or not key.startswith(groups)
    }


def _values_in(node: Any, prefix: str = "") -> dict[str, Any]:
    """Return the config's values by their dotted keys. A list counts as one value."""
    values: dict[str, Any] = {}
    for name, value in node.items():
        if not is_placement_key(key := f"{prefix}{name}") and key not in _NOT_COMPARED:
            values |= _values_in(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return values
