"""The rows that a rank leaves: its metrics and its fingerprints."""

from collections.abc import Callable
from typing import Any

import torch

from rank_runtime.record.folder import RunFolder
from rank_runtime.record.rows import Row, storable_number
from rank_runtime.tracking.row_writer import RowWriter
from rank_runtime.training import cuda
from rank_runtime.training.checkpoints.tracked import Tracked
from rank_runtime.training.checkpoints.trees import leaves
from rank_runtime.training.fingerprints.generators import generator_digests
from rank_runtime.training.fingerprints.tensors import Fingerprint, start_fingerprints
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
        self._hashes_on_host = run.facts.runtime_version == 1
        self._trace_from = run.facts.rerun.trace_from if run.facts.rerun else None
        self._tracer: Tracer | None = None

    def loop_begins_at(self, step: int) -> None:
        self._metrics.loop_begins_at(step)
        self._fingerprints.loop_begins_at(step)

    def add_metrics(self, place: Row, values: dict[str, Any]) -> None:
        on_gpu = [name for name, value in values.items() if isinstance(value, torch.Tensor)]
        if not on_gpu:
            self._metrics.add(place | {"values": values})
            return
        values = values | {name: cuda.read_later(values[name]) for name in on_gpu}
        self._metrics.add(
            lambda: place | {"values": values | {name: storable_number(values[name]()) for name in on_gpu}}
        )

    def before_step(self, step: int) -> None:
        if self._trace_from is not None and step >= self._trace_from and not self._tracer:
            self._tracer = Tracer(self._tracked.root_modules())

    def after_step(self, step: int, *, is_last: bool) -> None:
        row: dict[str, Any] = {"step": step, "generators": generator_digests(self._device)}
        if self._tracer:
            row["trace"] = self._tracer.take()
        if is_last or _wants_tensors(step + 1, self._every_steps):
            tensors = self._start_fingerprints()
            self._fingerprints.add(lambda: row | {"tensors": tensors()})
        else:
            self._fingerprints.add(row)

    def add_final_tensors(self) -> None:
        """Code after the loop may have changed them."""
        if tensors := self._start_fingerprints()():
            self._fingerprints.add({"step": None, "tensors": tensors})

    def _start_fingerprints(self) -> Callable[[], dict[str, Fingerprint]]:
        found = leaves(self._tracked.object_states())
        tensors = {path: leaf for path, leaf in found.items() if isinstance(leaf, torch.Tensor)}
        return start_fingerprints(tensors, on_host=self._hashes_on_host)

    def flush(self) -> None:
        self._metrics.flush()
        self._fingerprints.flush()

    def close(self) -> None:
        self._metrics.close()
        self._fingerprints.close()


def _wants_tensors(num_steps_done: int, every_steps: int) -> bool:
    """Denser at the start, where most runs that differ begin to."""
    is_power_of_two = num_steps_done & (num_steps_done - 1) == 0
    return num_steps_done % every_steps == 0 or (is_power_of_two and num_steps_done < every_steps)
