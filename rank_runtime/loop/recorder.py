"""The recording of a rank's metrics and fingerprints, by which reruns are compared."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from rank_runtime.capture.checkpoints.tracked import TrackedState
from rank_runtime.capture.data.recorded import digest_of_batch
from rank_runtime.capture.fingerprints.generators import generator_digests
from rank_runtime.capture.fingerprints.tensors import start_fingerprints
from rank_runtime.capture.fingerprints.tracing import Tracer
from rank_runtime.capture.fingerprints.values import other_values
from rank_runtime.capture.nan_detector import NanDetector
from rank_runtime.capture.state.check import Findings
from rank_runtime.capture.trees import tensors_in
from rank_runtime.config.meanings import Meanings
from rank_runtime.config.schema import Job
from rank_runtime.distributed import cuda
from rank_runtime.distributed.exchange import Exchange
from rank_runtime.loop import cluster_env
from rank_runtime.loop.failures import NotFinite
from rank_runtime.loop.proof import MAX_COMPARED_STEPS, Prover
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.rows import OBSERVED, SAMPLED, Row, read_rows, storable_number
from rank_runtime.tracking.row_writer import RowWriter


class Recorder:
    """Writes a rank's metrics and fingerprints, and checks them for NaN and for an inexact resume."""

    def __init__(
        self,
        attempt: Attempt,
        rank: int,
        job: Job,
        *,
        tracked: TrackedState,
        on_metrics: Callable[[list[Row]], None] | None = None,
    ) -> None:
        """`on_metrics` gets the metric rows as they are flushed, usually in a background thread."""

        def on_metrics_flushed(rows: list[Row]) -> None:
            self.prover.compare(rows)
            if on_metrics:
                on_metrics(rows)

        run, element, before_writing = attempt.run, attempt.element, attempt.exit_if_superseded
        self.nan_detector = NanDetector(run, element, rank, Meanings.of(job, {}))
        self.prover = Prover(attempt, rank, job)
        self._metrics = RowWriter(run.metrics(element, rank), on_metrics_flushed, before_writing)
        self._fingerprints = RowWriter(run.fingerprints(element, rank), self.prover.compare, before_writing)
        self._attempt = attempt
        self._rank = rank
        self.tracked = tracked
        self._every_steps = job.verify.every_steps
        self._stops_on_nan = job.recovery.on_nan == "stop"
        self._is_deterministic = job.deterministic
        self._has_only_tensors = not run.facts.behaviour.fingerprints_all_state
        self._trace_from = attempt.part.trace_from
        self._tracer: Tracer | None = None
        self._has_observed = False
        self.sample: Callable[[int], dict[str, torch.Tensor]] | None = None
        """Returns the tensors to fingerprint after a step at which not all are."""

    def loop_begins_at(
        self, step: int, exchange: Exchange, restored: Findings | None, *, is_announced: bool
    ) -> None:
        """Drop the rows of the steps that will run again, and expect the same values. All ranks call it."""
        if self._has_observed:  # Those were steps of a warm-up or a search.
            self._has_observed = False
            self._fingerprints.drop(
                lambda row: OBSERVED in row and (row["step"] >= step or restored is not None),
                OBSERVED.encode(),
            )
        attempt = self._attempt
        path = attempt.run.cluster_env(attempt.element, self._rank)
        if self._rank == 0:
            cluster_env.add_loaders(path)
        # Other hardware or another version, on any rank, may sum in another order.
        has_new_environment = (
            attempt.number > 0
            and exchange.all_reduce_max(cluster_env.has_changed_in(path, attempt.number))[0]
        )
        varies = "the hardware or the software is another" if has_new_environment else None
        varies = (
            varies
            if self._is_deterministic or self.tracked.device.type != "cuda"
            else "job.deterministic is off"
        )
        writers = self._metrics, self._fingerprints
        dropped = [row for writer in writers for row in writer.loop_begins_at(step, MAX_COMPARED_STEPS)]
        self.prover.begin(step, restored, dropped, varies=varies, is_announced=is_announced)

    def whole_fingerprint(self, step: int, batch: Any) -> Row:
        """Return all that shows whether `step` came out the same. It waits for the GPU."""
        parameters = self.tracked.parameters() if self.tracked.has_gradients else []
        gradients = {str(index): each.grad for index, each in enumerate(parameters)}
        return self._start_fingerprints(with_gradients=False, with_frozen=False)() | {
            "step": step,
            "generators": generator_digests(self.tracked.device),
            "gradients": start_fingerprints(tensors_in({"parameter": gradients}))(),
            "batch": {"": digest_of_batch(batch)},
        }

    def add_metrics(self, step_keys: Row, values: dict[str, Any]) -> None:
        """Queue a row. Values on a GPU are read when the row is flushed, so that training does not wait for them."""
        on_gpu = [name for name, value in values.items() if isinstance(value, torch.Tensor)]
        if not on_gpu:
            self._metrics.add(self._metrics_row(step_keys, values))
            return
        values = values | {name: cuda.read_later(values[name]) for name in on_gpu}
        self._metrics.add(
            lambda: self._metrics_row(
                step_keys, values | {name: storable_number(values[name]()) for name in on_gpu}
            )
        )

    def _metrics_row(self, step_keys: Row, values: dict[str, Any]) -> Row:
        self.nan_detector.check_metrics(step_keys, values)
        return step_keys | {"values": values}

    def before_step(self, step: int) -> None:
        """Start tracing the modules, if this is a replay for `rerun --locate` that has reached its first step."""
        if self._trace_from is not None and step >= self._trace_from and not self._tracer:
            self._tracer = Tracer(self.tracked.root_modules())

    def after_step(self, step: int, *, is_last: bool) -> None:
        """Queue the step's fingerprints: the generators' every time, and the tensors' at some steps."""
        row: dict[str, Any] = {"step": step, "generators": generator_digests(self.tracked.device)}
        if self._tracer:
            row["trace"] = self._tracer.take()
        if is_last or self.wants_tensors(step):
            fingerprints = self._start_fingerprints(with_gradients=False, with_frozen=is_last)
            self._fingerprints.add(lambda: row | fingerprints())
        elif self.sample:
            some = start_fingerprints(self.sample(step))
            self._fingerprints.add(lambda: row | {"tensors": some(), SAMPLED: {}})
        else:
            self._fingerprints.add(row)

    def wants_tensors(self, step: int) -> bool:
        """Return True every `every_steps` steps, and before that at powers of two, since most runs diverge early."""
        num_done = step + 1
        is_power_of_two = num_done & (num_done - 1) == 0
        return num_done % self._every_steps == 0 or (is_power_of_two and num_done < self._every_steps)

    def add_observed(self, row: Row | Callable[[], Row]) -> None:
        """Queue a row of fingerprints that the observer has taken, outside any loop."""
        self._has_observed = True
        self._fingerprints.add(lambda: (row() if callable(row) else row) | {OBSERVED: True})

    def earlier_observed(self) -> Iterator[Row]:
        rows = read_rows(self._attempt.run.fingerprints(self._attempt.element, self._rank), OBSERVED.encode())
        return (row for row in rows if OBSERVED in row)

    def drop_observed(self, *, from_step: int) -> None:
        self._fingerprints.drop(lambda row: OBSERVED in row and row["step"] >= from_step, OBSERVED.encode())

    def drop_all(self) -> None:
        self._metrics.drop(bool)
        self._fingerprints.drop(bool)

    def add_final_tensors(self) -> None:
        """Fingerprint the tracked state once more, since the code after the loop may have changed it."""
        if any((fingerprints := self._start_fingerprints(with_gradients=True, with_frozen=True)()).values()):
            self._fingerprints.add({"step": None, **fingerprints})

    def _start_fingerprints(self, *, with_gradients: bool, with_frozen: bool) -> Callable[[], Row]:
        """Start fingerprinting the state, and return a function that waits for the result.

        In it, `tensors` has the tracked objects' tensors, and `state` has all else that a checkpoint would hold.
        """
        objects = self.tracked.compared_states()
        everything = tensors_in(objects)
        chosen = everything if with_frozen else self.tracked.without_frozen(everything)
        tensors = start_fingerprints(chosen, on_host=self._has_only_tensors)
        mark: Row = {} if len(chosen) == len(everything) else {SAMPLED: {}}
        if self._has_only_tensors:
            return lambda: {"tensors": tensors()} | mark
        rest: dict[str, Any] = {"rt.state": self.tracked.values()}
        values = other_values(objects | rest, self._attempt.run)
        if with_gradients:  # Only the last ones are needed, since earlier ones show in the weights.
            rest["gradients"] = [parameter.grad for parameter in self.tracked.parameters()]
        other_tensors = start_fingerprints(tensors_in(rest))
        return lambda: {"tensors": tensors(), "state": values | other_tensors()} | mark

    def stop_if_not_finite(self) -> None:
        """Raise `NotFinite` if the loss or the weights have gone to NaN and `job.recovery.on_nan` is stop."""
        if self._stops_on_nan and self.nan_detector.problem:
            self.flush()
            raise NotFinite(self.nan_detector.problem)

    def flush(self) -> None:
        self._metrics.flush()
        self._fingerprints.flush()

    def close(self) -> None:
        self._metrics.close()
        self._fingerprints.close()
