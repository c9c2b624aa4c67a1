"""The training loop behind `rt.steps` and `rt.batches`.

Heartbeats, fingerprints, checkpoints and the response to a signal all happen at the boundary between two steps,
which is the only point where the state is consistent. Boundary n comes before step n.
"""

import math
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rank_runtime.capture.checkpoints.fork_start import ForkStart, not_restored_error
from rank_runtime.capture.checkpoints.manager import Checkpoints
from rank_runtime.capture.checkpoints.tracked import TrackedState
from rank_runtime.capture.state.check import Findings
from rank_runtime.config.elements import element_label
from rank_runtime.config.schema import Recovery
from rank_runtime.distributed.exchange import Exchange
from rank_runtime.errors import BadInput
from rank_runtime.hooks.ddp import StockBuckets
from rank_runtime.loop import model_spans
from rank_runtime.loop.batches import Epochs
from rank_runtime.loop.grace import Grace
from rank_runtime.loop.interruption import Interrupted, Interruption
from rank_runtime.loop.outputs import note_files, rewind_files
from rank_runtime.loop.proof import NUM_WITNESSED_STEPS
from rank_runtime.loop.recorder import Recorder
from rank_runtime.loop.save_times import SaveTimes
from rank_runtime.loop.shutdown import exit_now
from rank_runtime.loop.step_agreement import StepAgreement
from rank_runtime.loop.untracked import Untracked
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.entries import Ending, Seen
from rank_runtime.record.facts import Part
from rank_runtime.record.files import digest_of
from rank_runtime.record.notes import add_note, was_seen
from rank_runtime.tracking import telemetry
from rank_runtime.tracking.heartbeat_writer import HeartbeatWriter

T = TypeVar("T")
_MAX_OVERTIME_S = 10


class PartDone(BaseException):
    """Raised when a rerun of only some steps has done them, so that the code after the loop is skipped."""


class Loop:
    """A rank's one training loop. Outside Reprise, `attempt` and `recorder` are None and nothing is saved."""

    def __init__(
        self,
        rank: int,
        *,
        attempt: Attempt | None,
        recovery: Recovery,
        signal_lead_s: int,
        tracked: TrackedState,
        recorder: Recorder | None,
        exchange: Exchange,
        heartbeat_writer: HeartbeatWriter,
        interruption: Interruption,
    ) -> None:
        self.step = self._first_step = 0
        self.has_begun = False
        self._rank = rank
        self._attempt = attempt
        self._tracked = tracked
        self._recorder = recorder
        self.exchange = exchange
        self._heartbeat_writer = heartbeat_writer
        self._interruption = interruption
        self._part = attempt.part if attempt else Part()
        self._keep = recovery.keep
        self._times = SaveTimes(recovery)
        self._grace = Grace(signal_lead_s, self._warn_of_grace) if rank == 0 else None
        self._checkpoints: Checkpoints | None = None
        self._agreement: StepAgreement | None = None
        self._data_position: dict[str, Any] = {}
        self._stream_state: Callable[[], Any] = tuple
        self._stop_called_at: int | None = None
        self._stop_at: int | None = None
        """The boundary at which all ranks end the loop, once they have agreed on one after `rt.stop()`."""
        self._buckets = StockBuckets({}, {})
        self._untracked: Untracked | None = None
        self._overtime: tuple[int, Callable[[], None]] | None = None
        """Once the attempt has saved for the last time: the boundary at which it ends, and how."""
        self._overtime_limit: threading.Timer | None = None
        self.last_batch: Callable[[], Any] = tuple
        self.caveats: Callable[[], list[str]] = list
        """What may keep the data from resuming exactly."""
        self.differences: list[str] = []
        """What the restore of the data has got wrong."""

    @property
    def is_running(self) -> bool:
        return self._agreement is not None

    @property
    def fork_start(self) -> ForkStart | None:
        """It is set if the loop starts from the checkpoint of the run's parent."""
        return self._checkpoints.fork_start if self._checkpoints else None

    def over_steps(self, num_steps: int) -> Generator[int]:
        return self.until(lambda: self.step >= num_steps, num_steps)

    def until(self, is_over: Callable[[], bool], num_steps: int | None) -> Generator[int]:
        """Yield steps until `is_over()` holds at a boundary. `num_steps` is how many are expected, if that is known."""
        with self._running(num_steps):
            while self._cross_boundary(is_last=is_over()):
                with telemetry.span("iteration", step=self.step):
                    yield self.step
                self.step += 1

    def over_batches(self, epochs: Epochs[T]) -> Generator[tuple[int, int, T]]:
        self.last_batch, self.caveats = lambda: epochs.last, lambda: list(filter(None, [epochs.caveat]))
        self._stream_state = epochs.stream_state
        with self._running(epochs.num_steps), epochs.resumed(self._data_position, self.fork_start):
            while self._cross_boundary(is_last=not _load_next_batch(epochs)):
                epoch, batch = epochs.take()
                with telemetry.span("iteration", step=self.step):
                    yield epoch, self.step, batch
                self.step += 1

    def stop(self) -> None:
        """Ask all ranks to end the loop. It returns once they have agreed on a boundary at which to vote."""
        if self._agreement and self._stop_called_at is None:
            self._stop_called_at = self.step
            self._agreement.request()

    def read_ahead(self, name: str) -> Any:
        """Return the state of one object in the newest checkpoint, if there is one, before anything is tracked."""
        saved = self.checkpoints().read_newest(only=name)
        return saved and saved["tracked"].get(name)

    def confirm_final_checkpoint(self) -> None:
        """Wait for the checkpoint that is being written, and raise OSError if the loop's last one failed."""
        if self._checkpoints:
            self._checkpoints.wait()
            if problem := self._checkpoints.final_save_error:
                raise OSError(problem)

    @contextmanager
    def _running(self, num_steps: int | None) -> Iterator[None]:
        self._tracked.has_loop_started = True
        # A plain script's next training goes on with the count of the last.
        is_first = not self.has_begun
        restored, is_announced = self._restore() if is_first else (None, False)
        self._tracked.settings.clear()
        self._first_step, self.has_begun = self.step, True
        if self._checkpoints:
            self._checkpoints.mark_start()
            self._untracked = None if self._tracked.is_frameworks else Untracked(self._tracked)
            self._buckets = StockBuckets(self._objects_with_buckets(), self._buckets.orders)
        if self._checkpoints and self._attempt and is_first:
            doubts = rewind_files(self._attempt, self.step or None, self._writers(), self.exchange)
            if restored:
                restored.doubts += doubts
                restored.differences += self.differences
        if self._recorder:
            self._recorder.loop_begins_at(self.step, self.exchange, restored, is_announced=is_announced)
        heartbeat = self._heartbeat_writer.heartbeat
        heartbeat.num_steps, heartbeat.first_step, heartbeat.loop_began_at = num_steps, self.step, time.time()
        self._heartbeat_writer.write()
        if self._checkpoints:
            self._times.begin(self.step, num_steps)
        self._agreement = StepAgreement(
            Exchange.on_new_group(), self._wants_vote, self.step, self._heartbeat_writer, self._on_longer_peer
        )
        try:
            with telemetry.span("training_loop"), model_spans.timing(self._tracked.objects()):
                yield
            if self._part.leaves_out_steps:
                raise PartDone
        finally:
            agreement, self._agreement = self._agreement, None
            agreement.close()
            self._untracked = None
            if self._overtime_limit:
                self._overtime_limit.cancel()
            self._interruption.give_signals_back()
            self._heartbeat_writer.beat(is_watched=False)

    def _restore(self) -> tuple[Findings | None, bool]:
        """If the attempt resumes, return what is amiss so far, and whether the user was told at the first step."""
        # With nothing tracked, skipping to a saved step would silently go on from fresh weights.
        if not (self._attempt and self._recorder and self._tracked):
            if self._attempt and self._attempt.is_forked:
                raise not_restored_error("the code has tracked nothing before its loop")
            return None, False
        if not (saved := self.checkpoints().restore()):
            return None, False
        self.step, self._data_position, self._stop_at = saved["step"], saved["position"], saved["leave_at"]
        self._buckets.orders = saved.get("buckets", {})
        if self.fork_start or not self._attempt.number:
            return None, False
        findings, caveats = self._tracked.findings, saved.get("caveats", [])
        findings.doubts += [
            *caveats,
            *(f"{name} changes and is not tracked" for name in saved.get("untracked", [])),
        ]
        return findings, bool(caveats or self._tracked.lost)

    def _objects_with_buckets(self) -> dict[str, Any]:
        # A plain script does its first step in each attempt, so its DDP regroups them by itself.
        if self.exchange.world_size < 3 or self._tracked.reachable.scope.is_plain:
            return {}
        walks = [self._tracked.reachable, *([self._untracked.reachable] if self._untracked else [])]
        return {name: each for walk in walks for name, each in walk.look().objects.items()}

    def _writers(self) -> list[Any]:
        return [
            *self._tracked.reachable.flushable,
            *(self._untracked.reachable.flushable if self._untracked else ()),
        ]

    def checkpoints(self) -> Checkpoints:
        assert self._attempt is not None and self._recorder is not None
        self._checkpoints = self._checkpoints or Checkpoints(
            self._attempt,
            tracked=self._tracked,
            exchange=Exchange.on_new_group(),
            keep=self._keep,
            flush_rows=self._recorder.flush,
            on_capture=lambda step: note_files(step, self._writers()),
            nan_detector=self._recorder.nan_detector,
        )
        return self._checkpoints

    def _on_longer_peer(self, last_boundary: int, is_peer_waiting: bool) -> None:
        """Fail the rank because another has more steps. `StepAgreement` calls this from its thread."""
        # Ranks that share neither collectives nor checkpoints may have loops of different lengths.
        if not (is_peer_waiting or self._checkpoints):
            return
        # An exception would not reach the main thread, which waits in a collective that will never end.
        error = _uneven_steps_error(self._rank, last_boundary, "another rank")
        print(error, file=sys.stderr, flush=True)
        if self._attempt:
            self._attempt.write_exit(self._rank, Ending.REFUSED, str(error))
        exit_now(has_succeeded=False)

    def _warn_of_grace(self, text: str) -> None:
        assert self._attempt is not None
        add_note(self._attempt.run, "grace", f"{element_label(self._attempt.element)}: {text}")

    def _wants_vote(self) -> bool:
        return self._times.is_time_for_buffers() or self._wants_to_save()

    def _wants_buffers(self) -> bool:
        return self.step >= self._times.allocate_at_step or self._times.is_time_for_buffers()

    def _wants_to_save(self) -> bool:
        return self._times.is_time_to_save() or self._interruption.signal is not None

    def _cross_boundary(self, *, is_last: bool) -> bool:
        """Do all that is due before `self.step`, and return whether that step should run.

        On a preemption, the signal makes `is_due` true on all ranks at one step. The vote shares the signal, and
        every rank saves. All then work overtime, for the steps that will prove the resume, and raise `Interrupted`.
        """
        assert self._agreement is not None
        step, part, recorder = self.step, self._part, self._recorder
        self._heartbeat_writer.beat_at_step(step)
        self._take_signals()
        self._buckets.update()
        if self._grace and (checkpoints := self._checkpoints):
            self._grace.note_boundary(self._heartbeat_writer.heartbeat.checkpoint_s)
            self._times.longest_interval_s = self._grace.interval_s(
                checkpoints.last_save, checkpoints.expected_bytes
            )
        is_last = is_last or step == part.end_step
        is_due = self._agreement.is_due(step, is_last=is_last)
        if self._overtime:
            self._record(has_ended=is_last or step == self._stop_at)
            if is_last or step in (self._stop_at, self._overtime[0]):
                self._overtime[1]()
            return True
        is_periodic = self._times.is_periodic(step) or bool(
            self._checkpoints and self._checkpoints.is_evaluated(step)
        )
        simulates_crash = (
            part.interrupt_at == step - 1 and step > self._first_step and self._may_simulate_crash()
        )
        is_planned = (
            is_periodic
            or simulates_crash
            or is_last
            or step == self._stop_at
            or step >= self._times.allocate_at_step
        )
        wants_save, wants_buffers, is_signalled = (
            self._vote(is_last=is_last) if is_due or is_planned else (False,) * 3
        )
        has_ended = is_last or step == self._stop_at
        self._record(has_ended=has_ended)
        if recorder:
            recorder.stop_if_not_finite()
        if step == self._first_step + 1 and self._checkpoints and not has_ended:
            self._announce(self._tracked.find_lost())
        if has_ended and step == self._first_step and self.fork_start:
            text = f"the loop ends at step {step}, where the fork begins, so only the code after it runs."
            self.fork_start.note("no-steps", text, is_warning=True)
        has_saved = False
        if has_ended or is_periodic or wants_save or simulates_crash:
            has_saved = self._save(waits=has_ended or is_signalled or simulates_crash, is_last=has_ended)
        elif wants_buffers:
            self._allocate_buffers()
        if (simulates_crash or is_signalled) and not has_ended:
            telemetry.event("interruption", step=step)
            self._leave(
                self._raise_interrupted if is_signalled else self._simulate_crash, works_overtime=has_saved
            )
        return not has_ended

    def _take_signals(self) -> None:
        """If the program's own handler has had a stop signal, the state may say to stop, and must not be saved."""
        if self._attempt and self._interruption.take_signals() and self._attempt.folder.signalled.exists():
            raise Interrupted

    def _record(self, *, has_ended: bool) -> None:
        if recorder := self._recorder:
            if self.step > self._first_step:
                recorder.after_step(self.step - 1, is_last=has_ended)
            recorder.before_step(self.step)
            recorder.prover.at_boundary(
                self.step, self._whole_fingerprint, recorder.flush, self.exchange, is_last=has_ended
            )

    def _whole_fingerprint(self) -> dict[str, Any]:
        assert self._recorder is not None
        return self._recorder.whole_fingerprint(self.step - 1, self.last_batch())

    def _all_caveats(self) -> list[str]:
        return [*self.caveats(), *self._tracked.caveats()]

    def _announce(self, lost: list[str]) -> None:
        reasons = [*([f"{', '.join(lost[:3])} cannot be saved"] if lost else []), *self._all_caveats()]
        if reasons and self._attempt:
            text = f"A resume may not be exact: {'; '.join(reasons)}."
            add_note(self._attempt.run, f"not-saved-{digest_of(text.encode())[:8]}", text)

    def _leave(self, end: Callable[[], None], *, works_overtime: bool) -> None:
        if not works_overtime:
            end()
            return
        self._overtime = self.step + NUM_WITNESSED_STEPS, end
        if end == self._raise_interrupted:
            self._overtime_limit = self._interruption.raise_after(_MAX_OVERTIME_S)

    def _raise_interrupted(self) -> None:
        self._interruption.stop_raising()  # A second signal must not break into the program's `finally`.
        raise Interrupted

    def _may_simulate_crash(self) -> bool:
        assert self._attempt is not None
        return not was_seen(self._attempt.run, Seen.SIMULATED_CRASH, self._attempt.element)

    def _simulate_crash(self) -> None:
        assert self._attempt is not None and self._recorder is not None
        self.exchange.all_reduce_max(0)  # Each rank has written its fingerprints.
        self._attempt.kill_rank_0_once(self._rank, self._recorder.flush)
        self.exchange.all_reduce_max(0)

    def _vote(self, *, is_last: bool) -> tuple[bool, bool, bool]:
        """Return whether any rank wants to save, any wants buffers, and any was signalled. It is a collective."""
        is_signalled = self._interruption.signal is not None
        votes = self.exchange.gather(
            [self._stop_called_at, self._wants_to_save(), self._wants_buffers(), is_signalled, is_last]
        )
        stops, saves, buffers, signalled, lasts = zip(*votes, strict=True)
        if any(lasts) and not all(lasts):
            raise _uneven_steps_error(lasts.index(True), self.step, f"rank {lasts.index(False)}")
        self._choose_stop_step(stops)
        return any(saves), any(buffers), any(signalled)

    def _choose_stop_step(self, stops: tuple[int | None, ...]) -> None:
        # Timing decides whether the vote comes one or two boundaries after `rt.stop()`, but it must not
        # decide where the loop ends. So unless every rank has called it, the later of the two is taken.
        called = [step for step in stops if step is not None]
        if called and self._stop_at is None:
            self._stop_at = self.step if len(called) == len(stops) else max(self.step, min(called) + 2)

    def _allocate_buffers(self) -> None:
        assert self._checkpoints is not None
        began = time.monotonic()
        self._times.note_buffers()
        self._checkpoints.allocate_buffers()
        self._heartbeat_writer.heartbeat.checkpoint_s += time.monotonic() - began

    def _save(self, *, waits: bool, is_last: bool) -> bool:
        """Return whether there was anything new to save."""
        # A save allocates the buffers itself, except at the first boundary, where nothing new is saved.
        if self.step > self._first_step:
            self._times.note_buffers()
        # The timer is off during the copy, or `StepAgreement` would already schedule the next save.
        began, self._times.saved_at = time.monotonic(), math.inf
        is_new = self._checkpoints is not None and not self._checkpoints.has(self.step)
        if self._checkpoints and self._recorder and is_new:
            stream = {"stream": state} if (state := self._stream_state()) else {}
            own = {"step": self.step, "position": self._data_position | stream, "leave_at": self._stop_at}
            own |= {
                "buckets": self._buckets.orders,
                "caveats": self._all_caveats(),
                "untracked": self._untracked.changed()[:3] if self._untracked else [],
            }
            self._recorder.prover.after_save(self.step)
            self._checkpoints.save(own, waits=waits, is_last=is_last)
            self._announce(self._tracked.lost)
            self._heartbeat_writer.heartbeat.checkpoint_s += time.monotonic() - began
        self._times.saved_at = time.monotonic() if self._checkpoints else math.inf
        return is_new


def _uneven_steps_error(rank: int, step: int, other: str) -> BadInput:
    return BadInput(
        f"The ranks have different numbers of batches: rank {rank} has no step {step}, but {other} has. "
        "Every rank needs the same number of steps or batches."
    )


def _load_next_batch(epochs: Epochs[Any]) -> bool:
    """Return whether there was another batch."""
    with telemetry.span("data_loading"):
        return epochs.has_next()
