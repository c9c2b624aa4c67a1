"""The training loop's one safe point: the boundary between two steps. Boundary n comes before step n."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from rank_runtime.errors import BadInput
from rank_runtime.tracking import telemetry
from rank_runtime.training import model_spans
from rank_runtime.training.batches import Epochs
from rank_runtime.training.checkpoints.manager import Checkpoints
from rank_runtime.training.exchange import Exchange
from rank_runtime.training.interruption import Interrupted
from rank_runtime.training.step_agreement import StepAgreement

if TYPE_CHECKING:
    from rank_runtime.training.rank import Rank

T = TypeVar("T")


class PartialRerunDone(BaseException):
    """A rerun of some steps has done them. What follows the loop belongs to a whole run only."""


class Loop:
    def __init__(self, rank: "Rank") -> None:
        self._rank = rank
        self._checkpoints: Checkpoints | None = None
        self._every_steps = rank.recovery.checkpoint_every_steps
        self._every_s = rank.recovery.checkpoint_every_s or math.inf
        self._meetings: StepAgreement | None = None
        self.step = self._first_step = 0
        self._position: dict[str, Any] = {}
        self._stop_called_at: int | None = None
        self._leave_at: int | None = None
        self._saved_at_time = time.monotonic()
        self._prepare_at_step = self._prepare_at_time = math.inf

    @property
    def is_running(self) -> bool:
        return self._meetings is not None

    def over_steps(self, num_steps: int) -> Iterator[int]:
        with self._running(num_steps):
            while self._cross_boundary(is_last=self.step >= num_steps):
                with telemetry.span("iteration", step=self.step):
                    yield self.step
                self.step += 1

    def over_batches(self, epochs: Epochs[T]) -> Iterator[tuple[int, int, T]]:
        with self._running(epochs.num_steps), epochs.resumed(self._position):
            while self._cross_boundary(is_last=_load_next(epochs)):
                epoch, batch = epochs.take()
                with telemetry.span("iteration", step=self.step):
                    yield epoch, self.step, batch
                self.step += 1

    def stop(self) -> None:
        if self._meetings and self._stop_called_at is None:
            self._stop_called_at = self.step
            self._meetings.request()

    @contextmanager
    def _running(self, num_steps: int | None) -> Iterator[None]:
        rank = self._rank
        rank.tracked.has_loop_started = True
        self._checkpoints = rank.open_checkpoints()
        if self._checkpoints and (saved := self._checkpoints.restore()):
            self.step, self._position, self._leave_at = saved["step"], saved["position"], saved["leave_at"]
        self._first_step = self.step
        rank.loop_begins_at(self.step)
        heartbeat = rank.heartbeat_writer.heartbeat
        heartbeat.num_steps, heartbeat.first_step, heartbeat.loop_began_at = num_steps, self.step, time.time()
        rank.heartbeat_writer.write()
        self._saved_at_time = time.monotonic()
        self._plan_to_prepare(num_steps)
        self._meetings = StepAgreement(
            Exchange.on_new_group(),
            self._wants_to_meet,
            self.step,
            rank.heartbeat_writer,
            self._when_overtaken,
        )
        try:
            with telemetry.span("training_loop"), model_spans.timing(rank.tracked.objects()):
                yield
            if rank.rerun and rank.rerun.is_partial:
                raise PartialRerunDone
        finally:
            meetings, self._meetings = self._meetings, None
            meetings.close()
            rank.heartbeat_writer.beat(is_watched=False)

    def _when_overtaken(self, step: int, is_waited_for: bool) -> None:
        """Ranks that share neither collectives nor checkpoints may well have loops of different lengths."""
        if is_waited_for or self._checkpoints:
            self._rank.abort(_uneven(self._rank.context.rank, step, "another rank"))

    def _plan_to_prepare(self, num_steps: int | None) -> None:
        """Buffers are made a quarter of the way to the first periodic checkpoint.

        By then the optimizer has its state, and a run that is too short for such a checkpoint never pays for them.
        """
        if self._checkpoints:
            self._prepare_at_time = time.monotonic() + self._every_s / 4
        if self._checkpoints and self._every_steps:
            distance = self._every_steps - self.step % self._every_steps
            if num_steps is None or self.step + distance < num_steps:
                self._prepare_at_step = self.step + distance / 4

    def _wants_to_meet(self) -> bool:
        return time.monotonic() >= self._prepare_at_time or self._wants_to_save()

    def _wants_to_prepare(self) -> bool:
        return self.step >= self._prepare_at_step or time.monotonic() >= self._prepare_at_time

    def _wants_to_save(self) -> bool:
        is_time = self._checkpoints is not None and time.monotonic() - self._saved_at_time >= self._every_s
        return is_time or self._rank.interruption.signal is not None

    def _cross_boundary(self, *, is_last: bool) -> bool:
        """Returns whether another step follows."""
        assert self._meetings is not None
        self._rank.heartbeat_writer.beat_at_step(self.step)
        is_last = is_last or bool(self._rank.rerun and self.step == self._rank.rerun.end_step)
        is_periodic = bool(self._every_steps and self.step % self._every_steps == 0)
        is_killed = self._rank.is_killed_after(self.step - 1) and self.step > self._first_step
        is_planned = (
            is_periodic
            or is_killed
            or is_last
            or self.step == self._leave_at
            or self.step >= self._prepare_at_step
        )
        meets = self._meetings.is_due(self.step, is_last=is_last) or is_planned
        wants_save, wants_prepare, is_signalled = self._meet(is_last=is_last) if meets else (False,) * 3
        has_ended = is_last or self.step == self._leave_at
        if recorder := self._rank.recorder:
            if self.step > self._first_step:
                recorder.after_step(self.step - 1, is_last=has_ended)
            recorder.before_step(self.step)
        self._rank.stop_if_not_finite()
        if has_ended or is_periodic or wants_save or is_killed:
            self._save(waits=has_ended or is_signalled or is_killed, is_last=has_ended)
        elif wants_prepare:
            self._prepare()
        if is_killed and not has_ended:
            self._rank.die_once()
        if is_signalled and not has_ended:
            telemetry.event("interruption", step=self.step)
            raise Interrupted
        return not has_ended

    def _meet(self, *, is_last: bool) -> tuple[bool, bool, bool]:
        """Returns whether any rank wants to save, any wants to prepare for that, and any was signalled."""
        is_signalled = self._rank.interruption.signal is not None
        votes = self._rank.exchange.gather(
            [self._stop_called_at, self._wants_to_save(), self._wants_to_prepare(), is_signalled, is_last]
        )
        stops, saves, prepares, signalled, lasts = zip(*votes, strict=True)
        if any(lasts) and not all(lasts):
            raise _uneven(lasts.index(True), self.step, f"rank {lasts.index(False)}")
        self._settle_stop(stops)
        return any(saves), any(prepares), any(signalled)

    def _settle_stop(self, stops: tuple[int | None, ...]) -> None:
        # Whether this meeting comes one or two boundaries after the call is a matter of timing.
        # The step at which the loop ends must not be.
        called = [step for step in stops if step is not None]
        if called and self._leave_at is None:
            self._leave_at = self.step if len(called) == len(stops) else max(self.step, min(called) + 2)

    def _prepare(self) -> None:
        assert self._checkpoints is not None
        began, self._prepare_at_step, self._prepare_at_time = time.monotonic(), math.inf, math.inf
        self._checkpoints.prepare()
        self._rank.heartbeat_writer.heartbeat.checkpoint_s += time.monotonic() - began

    def _save(self, *, waits: bool, is_last: bool) -> None:
        if self.step > self._first_step:  # Where the loop begins, there is nothing new to save.
            self._prepare_at_step = self._prepare_at_time = math.inf
        # Or the ranks would book the next save while this one is being copied.
        began, self._saved_at_time = time.monotonic(), math.inf
        if self._checkpoints:
            self._checkpoints.save(
                {"step": self.step, "position": self._position, "leave_at": self._leave_at},
                waits=waits,
                is_last=is_last,
            )
            self._rank.heartbeat_writer.heartbeat.checkpoint_s += time.monotonic() - began
        self._saved_at_time = time.monotonic()


def _uneven(rank: int, step: int, other: str) -> BadInput:
    return BadInput(
        f"The ranks have different numbers of batches: rank {rank} has no step {step}, but {other} has. "
        "Every rank needs the same number of steps or batches."
    )


def _load_next(epochs: Epochs[Any]) -> bool:
    """Returns whether there was none."""
    with telemetry.span("data_loading"):
        return epochs.is_exhausted()
