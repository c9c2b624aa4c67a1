"""The rows that a rank leaves: its metrics and its fingerprints."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from rank_runtime.record.folder import RunFolder
from rank_runtime.record.rows import Row
from rank_runtime.tracking.row_writer import RowWriter
from rank_runtime.training import fingerprints
from rank_runtime.training.checkpoints.tracked import Tracked
from rank_runtime.training.tracing import Tracer


class Evidence:
    def __init__(
        self,
        run: RunFolder,
        element: int,
        rank: int,
        *,
        tracked: Tracked,
        device: torch.device,
        every_steps: int,
        pass_on_metrics: Callable[[list[Row]], None] | None,
    ) -> None:
        self._metrics = RowWriter(run.metrics(element, rank), pass_on_metrics)
        self._fingerprints = RowWriter(run.fingerprints(element, rank))
        self._tracked = tracked
        self._device = device
        self._every_steps = every_steps
        self._trace_from = run.facts.rerun.trace_from if run.facts.rerun else None
        self._tracer: Tracer | None = None

    def loop_begins_at(self, step: int) -> None:
        self._metrics.loop_begins_at(step)
        self._fingerprints.loop_begins_at(step)

    def add_metrics(self, row: Row) -> None:
        self._metrics.add(row)

    def before_step(self, step: int) -> None:
        if self._trace_from is not None and step >= self._trace_from and not self._tracer:
            self._tracer = Tracer(self._tracked.root_modules())

    def after_step(self, step: int, *, is_last: bool) -> None:
        row: dict[str, Any] = {"step": step, "generators": fingerprints.generator_digests(self._device)}
        if is_last or fingerprints.wants_tensors(step + 1, self._every_steps):
            if self._device.type == "cuda":  # So that the host holds only one copy of the tensors at a time.
                with suppress(OSError):
                    self._fingerprints.flush()
            row["tensors"] = fingerprints.tensor_fingerprints(self._tracked)
        if self._tracer:
            row["trace"] = self._tracer.take()
        self._fingerprints.add(row)

    def add_final_tensors(self) -> None:
        """Code after the loop may have changed them."""
        if tensors := fingerprints.tensor_fingerprints(self._tracked):
            self._fingerprints.add({"step": None, "tensors": tensors})

    def flush(self) -> None:
        self._metrics.flush()
        self._fingerprints.flush()

    def close(self) -> None:
        self._metrics.close()
        self._fingerprints.close()
