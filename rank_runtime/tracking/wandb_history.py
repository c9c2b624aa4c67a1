"""Turning rank 0's metric rows into a W&B history in which each step stands once.

The metrics file is the truth. Whatever W&B lacks of the steps before this attempt is filled in from there.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rank_runtime.record.rows import Row, has_own_step, position, read_rows, without_superseded
from rank_runtime.tracking.metrics import NOT_FINITE

AXIS = "train_step"


class History:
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
        """The rows of one step are row until it is over, so that they arrive whole or not at all."""
        row, self._pending_row = self._pending_row, {}
        if row:
            self._log(row)

    def _backfill(self, before: float, *, own_steps: bool) -> None:
        """Once for the loop's rows, and once for those whose steps the code counts itself."""
        if not self._has_backfilled[own_steps]:
            self._has_backfilled[own_steps] = True
            for row in without_superseded(read_rows(self._metrics)):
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
