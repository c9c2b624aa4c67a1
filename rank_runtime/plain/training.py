"""Reprise's training loop, driven by the heads of a plain script's own loops."""

import os
import sys
import time
import weakref
from collections.abc import Callable, Generator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from rank_runtime.capture.checkpoints.fork_start import not_restored_error
from rank_runtime.capture.data.regrouping import samples_in_a_batch
from rank_runtime.capture.fingerprints.tensors import initial_values
from rank_runtime.capture.state.frames import set_variable, variables_of
from rank_runtime.capture.state.walk import is_in
from rank_runtime.distributed.process_group import Placement
from rank_runtime.frameworks.observer import Observer, sample_of
from rank_runtime.hooks.objects import instances_of
from rank_runtime.loop.failures import Inexact
from rank_runtime.loop.loop import Loop, PartDone
from rank_runtime.loop.outputs import end_start, show_files
from rank_runtime.loop.rank import Rank
from rank_runtime.loop.recorder import Recorder
from rank_runtime.plain.iterators import Batches, Loaders
from rank_runtime.plain.metrics import Metrics
from rank_runtime.plain.nest import Jump, Nest, Running
from rank_runtime.plain.obstacles import agreed_obstacle, obstacle_among
from rank_runtime.plain.opening import Openings
from rank_runtime.plain.seek import Seek, Stop
from rank_runtime.plain.state import NAME, PlainState, is_held_by_loop
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.notes import add_note
from rank_runtime.tracking.heartbeat_writer import HeartbeatWriter

_BEAT_EVERY_S = 0.2


class PlainTraining:
    """A training lasts as long as the outermost loop around its steps. A script may have several, one after another."""

    def __init__(
        self,
        attempt: Attempt,
        *,
        device: Callable[[], torch.device],
        heartbeat_writer: HeartbeatWriter,
        join: Callable[[], Rank],
        recorder: Callable[[], Recorder],
        observer: Observer,
    ) -> None:
        self._attempt, self._join, self._recorder, self._observer = attempt, join, recorder, observer
        self._heartbeat_writer, self._beat_at = heartbeat_writer, 0.0
        self._place = Placement.from_environment()
        self.project = os.path.abspath(attempt.run.code_of(attempt.element))
        self.nest = Nest(self, self.project)
        self._loaders = Loaders(self.project, device, self._beat)
        self._metrics = Metrics()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_new_optimizer, self._num_collectives = False, 0
        self._has_no_optimizer: bool | None = None
        self._ends: list[int | None] = []
        self._loop: Loop | None = None
        self._state: PlainState | None = None
        self._steps: Generator[int] | None = None
        self._seek: Seek | None = None
        self._saved: Any = None
        """The checkpoint that the seek leads to."""
        self._newest: Any = None
        """The checkpoint that this attempt resumes from, until it has."""
        self._is_repeating = False
        """True in a training that has left no checkpoint, and lies before the one that has."""
        self._ending: BaseException | None = None
        self._waits_for_rt = self._has_seen_start = False

    @cached_property
    def _openings(self) -> Openings:
        return Openings(self._recorder().tracked)

    def is_catching_up(self) -> bool:
        return self._newest is not None

    def is_projects(self, file: str) -> bool:
        return is_in(file, self.project) and not self.nest.is_off

    def before_backward(self, loss: Any) -> None:
        if self.nest.is_main_thread():
            self._metrics.add_loss(loss)
            if self._place.world_size > 1:
                self._num_collectives = self._heartbeat_writer.num_collectives()
            self.nest.note_backward()
            if self._has_no_optimizer is None and self.nest.loops:
                self._has_no_optimizer = not instances_of(Optimizer)
            if self._has_no_optimizer:  # The script updates its weights by hand.
                self.nest.note_step()

    def after_scaling(self, loss: Any, scaled: Any) -> None:
        self._metrics.note_scaling(loss, scaled)

    def before_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Note the weights that the script starts with. By its first boundary it has trained them."""
        if (
            self._loop
            or torch.compiler.is_compiling()
            or self._has_seen_start
            or not self.nest.is_main_thread()
        ):
            return
        self._has_seen_start = True
        weights = (each for group in optimizer.param_groups for each in group["params"])
        named = {f"initial/{index}": each for index, each in enumerate(weights) if not is_lazy(each)}
        self._recorder().tracked.initial = initial_values(named)

    def after_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self._waits_for_rt and self._observer.has_stepped_twice:
            self._waits_for_rt = False
            if not (Rank.current and Rank.current.loop):
                text = "The script imports rank_runtime, so only an rt loop is saved, and these steps are in none."
                self._note("no-rt-loop", text, is_warning=False)
        if not self.nest.is_main_thread():
            return
        self._has_no_optimizer = False
        if self._place.world_size > 1 and self._is_of_one_rank(optimizer):
            self._metrics.drop_loss()
            self._beat()
            return
        self._metrics.after_optimizer_step()
        if not (self._state and optimizer in self._state.optimizers):
            self._stepped.add(optimizer)
            self._has_new_optimizer |= bool(self._state)
        self._observer.is_provisional = self.nest.note_step()
        if not self.nest.loops and not self._loop and self._observer.has_stepped_twice:
            self._stand_back("its steps are in no `for` or `while` of the project's own code")
        self._beat()

    def _is_of_one_rank(self, optimizer: Optimizer) -> bool:
        """One rank alone may train a probe. If its steps counted, the ranks' boundaries would no longer meet."""
        is_new = self._loop and not (self._state and optimizer in self._state.optimizers)
        is_alone = self._num_collectives == self._heartbeat_writer.num_collectives()
        return bool(is_new and optimizer not in self._stepped and is_alone)

    def open_pass(self, loader: Any) -> Batches | None:
        return Batches(loader) if self.nest.is_main_thread() and not torch.compiler.is_compiling() else None

    def log(self, values: Mapping[str, Any]) -> None:
        if self.nest.is_main_thread():
            self._metrics.add(values)

    def _beat(self) -> None:
        """Show that the rank is alive between two boundaries, as in a long validation."""
        if (self._steps or self._seek) and time.monotonic() > self._beat_at:
            self._beat_at = time.monotonic() + _BEAT_EVERY_S
            self._heartbeat_writer.beat()

    def at_head(self, loop: Running, *, is_boundary: bool) -> None:
        if self._ending:  # A bare `except` has swallowed it.
            raise self._ending
        loop.head_offset, loop.head_time = loop.frame.f_lasti, time.time()
        if is_boundary and not self._state and not self._is_repeating:
            self._begin(loop)
        elif is_boundary and self._steps:
            self._cross_boundary()
        else:
            self._beat()
        if self._state and self._seek:
            with self._state.held():
                if self._seek.at_head(self.nest.loops):
                    self._arrive(loop)
        if self._state and self._steps and self.nest.has_inner_boundaries(loop):
            with self._state.held():
                self._openings.note(loop)

    def at_end(self, loop: Running, *, is_orderly: bool) -> None:
        is_outermost, state = loop is self.nest.loops[0], self._state
        if state and self._seek and self._seek.at_end(loop, is_outermost=is_outermost, is_orderly=is_orderly):
            state.has_ended = True
            with state.held():
                self._arrive(loop)
        elif is_outermost and state and self._steps and is_orderly and not self._ending:
            state.has_ended = True
            self._cross_boundary()
        if is_outermost and (state or self._is_repeating):
            self._end(has_checkpoint=bool(state and state.has_ended))
        self.nest.has_open_step &= not is_outermost

    def _begin(self, loop: Running) -> None:
        """Call it at a training's first boundary."""
        if Rank.current and Rank.current.loop and not self._loop:  # It has come by `rt` through a library.
            self.nest.turn_off()
            return
        tracked = self._recorder().tracked
        state = PlainState(self.nest, self._loaders, tracked, self._ends)
        with state.held():
            found = state.find_trained(list(self._stepped))
            parameters = state.named_parameters()
            own = obstacle_among(found, parameters, state.reachable.lost_now())
            if obstacle := agreed_obstacle(own, parameters, self._place.world_size, len(self._ends)):
                self._stand_back(obstacle)
                return
            if not self._loop and not self._open_loop(loop):
                return
            self._observer.stand_back()
            self._saved = self._checkpoint_of_this_training()
            self._is_repeating = bool(self._newest and not self._saved)
            if self._is_repeating:
                return
            self._state, tracked.reachable, self._has_new_optimizer = state, state.reachable, False
            tracked.add_for_framework({}, uncompared=NAME, has_gradients=True)
            state.add_settings(found)
            del found, parameters
            if self._saved:
                self._start_seek(state)
                return
            self._start(state)
        self._cross_boundary()

    def _open_loop(self, first: Running) -> bool:
        loop = (Rank.current or self._join()).new_loop(is_frameworks=True)
        self._newest = loop.checkpoints().read_newest()
        if self._newest and NAME not in self._newest["tracked"]:  # These steps come before a Trainer's.
            self._newest, self._loop = None, loop
            self.give_way(has_saved=False)
            return False
        self._loop = loop
        loop.last_batch = lambda: (
            (each := self._loaders.newest()) and each.recorded and each.recorded.last_batch
        )
        loop.caveats = lambda: self._state.caveats() if self._state else []
        text = f"The script's loop at {first.site.name} is checkpointed, and each resume is checked."
        self._note("adapted", text, is_warning=False)
        return True

    def _checkpoint_of_this_training(self) -> Any:
        assert self._loop is not None
        ends = self._newest["tracked"][NAME]["ends"] if self._newest else []
        if len(self._ends) >= len(ends):
            self._ends[:] = ends if self._newest else self._ends
            self._loop.checkpoints().pinned = [each for each in self._ends if each is not None]
            return self._newest
        step = ends[len(self._ends)]
        return None if step is None or self._loop.fork_start else self._loop.checkpoints().read(step)

    def _start_seek(self, state: PlainState) -> None:
        assert self._loop is not None
        is_fork = bool(self._loop.fork_start)

        def open_again(loop: Running, stop: Stop) -> None:
            self._show_files(stop["time"])
            self._openings.bring_back(loop, self._saved, is_fork=is_fork)

        own, batches = self._saved["tracked"][NAME], self._loaders.newest()
        size = samples_in_a_batch(batches.loader) if batches and is_fork else None
        for saved, _ in own["passes"].values():
            if size and is_held_by_loop(saved, own) and size != saved["samples_in_a_batch"]:
                # The count only numbers the iterations. The first step has begun the second.
                own["route"][-1]["count"] = max(
                    2, (saved["num_samples"] - saved["samples_in_a_batch"]) // size
                )
        end_start()
        self._heartbeat_writer.heartbeat.loop_began_at = None
        state.reachable.mark_entry()
        self._seek = Seek(own, self._loaders, open_again, is_fork=is_fork)
        self.nest.is_seeking = True

    def _show_files(self, until: float) -> None:
        assert self._loop is not None and Rank.current is not None
        show_files(self._attempt, until, Rank.current.tracked.reachable.flushable, self._loop.exchange)

    def _arrive(self, loop: Running) -> None:
        state, saved, fork = self._state, self._saved, self._loop and self._loop.fork_start
        assert state is not None and self._loop is not None
        self._seek, self._saved, self.nest.is_seeking, self.nest.has_open_step = None, None, False, False
        own = saved["tracked"][NAME]
        # A fork that goes on after its parent's last iteration has the next one's item already.
        goes_on = own["has_ended"] and not state.has_ended
        kept = {
            name: each
            for name, each in variables_of(loop.frame).items()
            if goes_on and name in loop.site.targets
        }
        self._loop.differences = state.prepare(saved, fork or None, self._beat)
        self._metrics.take()
        self._has_new_optimizer = False
        if saved is self._newest:
            self._newest = None
            self._start(state)
        else:
            self._recorder().tracked.restore(saved)
            self._show_files(own["saved_at"])
        for name, value in kept.items():
            set_variable(loop.frame, name, value)
        if state.fetches_again:
            state.fetches_again, loop.site.skip = False, Jump
            raise Jump

    def _start(self, state: PlainState) -> None:
        assert self._loop is not None
        self._recorder().sample = sample_of(state.named_parameters, lambda: state.version)
        self._steps = self._loop.until(lambda: state.has_ended, None)
        self._advance()

    def _cross_boundary(self) -> None:
        assert self._state is not None and Rank.current is not None
        if values := self._metrics.take():
            Rank.current.log(values, None)
        with self._state.held():
            if self._has_new_optimizer:
                self._has_new_optimizer = False
                self._state.find_trained(list(self._stepped))
            if (site := self.nest.loops[-1].site).has_inner_loops or self._state.has_ended:
                self._state.drop_unreached(f"{site.key} {self._state.has_ended}")
            self._advance()

    def _advance(self) -> None:
        assert self._steps is not None
        try:
            next(self._steps, None)
        except BaseException as error:
            self._ending = error
            raise

    def _end(self, *, has_checkpoint: bool) -> None:
        assert self._loop is not None and Rank.current is not None
        if self._steps:
            if sys.exception() is None or isinstance(sys.exception(), SystemExit):
                self._end_last_step()
            self._steps.close()
        self._ends.append(self._loop.step if has_checkpoint else None)
        self._loop.checkpoints().pinned = [each for each in self._ends if each is not None]
        self._loop.step += bool(self._steps and not has_checkpoint and self.nest.has_open_step)
        self._state = self._steps = self._seek = self._recorder().sample = None
        self._is_repeating = self.nest.is_seeking = False
        self._stepped.clear()
        Rank.current.tracked.clear()
        self._observer.go_on_after_loop()

    def _end_last_step(self) -> None:
        """A `return` or an exit ends it with no boundary."""
        assert self._loop is not None and Rank.current is not None
        if values := self._metrics.take():
            Rank.current.log(values, None)
        self._loop.checkpoints().wait()  # The script may destroy its process group next.

    def finish(self) -> None:
        """Call it when the script has ended without an error."""
        if self._ending and not isinstance(self._ending, PartDone):
            raise self._ending
        if self._newest:
            raise (
                not_restored_error("the script has ended before it")
                if self._attempt.is_forked
                else _never_resumed()
            )
        if self._loop and Rank.current and (values := self._metrics.take(with_losses=False)):
            Rank.current.log(values, None)

    def give_way_to_rt(self) -> None:
        self._waits_for_rt |= not self.nest.is_off
        self.give_way()

    def give_way(self, *, has_saved: bool = True) -> None:
        """The script has a Trainer or uses `rt`, whose loop is the one to checkpoint. All ranks call it."""
        if self.nest.is_off:
            return
        self.nest.turn_off()
        self._observer.is_provisional = False
        if self._loop and Rank.current:
            if self._steps:
                self._steps.close()
            Rank.current.drop_loop(with_records=has_saved)
            self._loop = self._state = self._steps = self._seek = (
                self._newest
            ) = self._recorder().sample = None
            self._observer.begin_anew()

    def _stand_back(self, obstacle: str) -> None:
        if self._attempt.is_forked:
            raise not_restored_error(obstacle)
        self.nest.turn_off()
        self._observer.is_provisional = False
        after = "goes on from the end of its last training" if self._loop else "starts over"
        self._note("not-adapted", f"The script is only observed, and {after} after a fault: {obstacle}.")

    def _note(self, topic: str, text: str, *, is_warning: bool = True) -> None:
        if self._place.rank == 0:
            add_note(self._attempt.run, topic, text, is_warning=is_warning)


def _never_resumed() -> Inexact:
    return Inexact("the resumed script has ended before the training in which its checkpoint was saved")
