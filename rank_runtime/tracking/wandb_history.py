"""The conversion of rank 0's metric rows into a W&B history in which each step appears once.

Steps from before this attempt that W&B lacks are filled in from the metrics file.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rank_runtime.record.rows import Row, current_rows, has_own_step, position
from rank_runtime.tracking.row_writer import NOT_FINITE

AXIS = "train_step"


class History:
    """Merges the rows of each step and passes them to `log`, skipping the steps that W&B has already.

    A step's rows are held back until the step is over, so that W&B gets all of them or none.
    """

    def __init__(
        self, metrics: Path, last_logged_step: int | None, log: Callable[[dict[str, Any]], None]
    ) -> None:
        """`last_logged_step` is the last step that W&B has already."""
        self._metrics, self._log = metrics, log
        self._last_logged_step = -1 if last_logged_step is None else last_logged_step
        self._has_backfilled = {False: False, True: False}
        self._pending_row: dict[str, Any] = {}

    def add(self, rows: Iterable[Row], current_step: int | None) -> None:
        for row in rows:
            if (step := position(row)) is not None:
                self._backfill(before=step, own_steps=has_own_step(row))
            self._add_row(row)
        if self._pending_row and current_step is not None and self._pending_row[AXIS] < current_step:
            self.flush()

    def finish(self) -> None:
        for own_steps in (False, True):
            self._backfill(before=float("inf"), own_steps=own_steps)
        self.flush()

    def flush(self) -> None:
        """Log the step that is being held back."""
        row, self._pending_row = self._pending_row, {}
        if row:
            self._log(row)

    def _backfill(self, before: float, *, own_steps: bool) -> None:
        """Log the file's rows from before a step. It runs once for the loop's rows, and once for `own_steps`."""
        if not self._has_backfilled[own_steps]:
            self._has_backfilled[own_steps] = True
            for row in current_rows(self._metrics):
                if (step := position(row)) is not None and step < before and has_own_step(row) == own_steps:
                    self._add_row(row)

    def _add_row(self, row: Row) -> None:
        step = position(row)
        values = {
            name: float(value) if value in NOT_FINITE else value for name, value in row["values"].items()
        }
        if step != self._pending_row.get(AXIS):
            self.flush()
        if step is None:
            self._log(values)
        elif step > self._last_logged_step:
            self._pending_row |= {
                **({"step": row["step"]} if "loop_step" in row else {}),
                **values,
                AXIS: step,
            }
