"""Observing any torch script through the global optimizer hooks: its step, its speed and its parameters' fingerprints.

A step is one call of an optimizer's `step`. The observer only reads, joins no process group, and never has a rank
watched for stalls, since a script may spend hours between two steps.
"""

import gc
import math
import os
import time
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch.optim import Optimizer

from rank_runtime.capture.fingerprints.tensors import start_fingerprints
from rank_runtime.capture.fingerprints.tracing import Tracer
from rank_runtime.capture.state.sharding import is_split
from rank_runtime.capture.tensor_access import local_part
from rank_runtime.hooks.objects import instances_of
from rank_runtime.loop.loop import PartDone
from rank_runtime.loop.rank import Rank
from rank_runtime.loop.recorder import Recorder
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.notes import add_note
from rank_runtime.record.rows import Row
from rank_runtime.tracking.heartbeat_writer import HeartbeatWriter

_SMALL_MODEL_BYTES = 16 << 20
_NUM_DENSE_STEPS = 200
"""A small model is fingerprinted whole after each of its first steps."""
_MAX_SEARCHES = 8
"""A search for modules walks all of Python's objects, and some scripts make a new optimizer for every batch."""


class Observer:
    """Counts a script's steps, and records fingerprints after each. It stands back while one of our loops does that."""

    def __init__(
        self, attempt: Attempt, rank: int, heartbeat_writer: HeartbeatWriter, recorder: Callable[[], Recorder]
    ) -> None:
        self._attempt, self._rank, self._recorder = attempt, rank, recorder
        self._heartbeat_writer = heartbeat_writer
        self._step: int | None = None
        """The number of the step that is under way. It is None until the first has ended."""
        self._is_step_known = True
        self._digest_before: str | None = None
        self._names: weakref.WeakKeyDictionary[Optimizer, list[str]] = weakref.WeakKeyDictionary()
        self._num_searches = 0
        self._stepping: int | None = None
        self._is_after_loop = self._has_failed = False
        self._tracer: Tracer | None = None
        self._roots: dict[str, weakref.ref[torch.nn.Module]] = {}
        self._began_at = 0.0
        self.is_provisional = False
        """True if the script's loop may be checkpointed from its next boundary on."""
        self.has_stepped_twice = False
        self.before_step, self.after_step = self._hook(self._before_step), self._hook(self._after_step)

    def go_on_after_loop(self) -> None:
        """Observe again once a framework's training has ended, and count on from its last step."""
        if Rank.current and Rank.current.loop:
            self._is_after_loop, self._step, self._is_step_known = True, Rank.current.loop.step, True
            self._names.clear()

    def stand_back(self) -> None:
        self._is_after_loop = False

    def begin_anew(self) -> None:
        self._is_after_loop, self._step = False, None

    def finish(self) -> None:
        """Record the number of steps, and the parameters that are still in use. Call it when the script has ended."""
        if self._step is not None and self._is_active() and (self._names or not self._is_after_loop):
            gc.collect()  # Which optimizers are left must not depend on when the collector last ran.
            parameters = {
                name: each
                for optimizer in list(self._names)
                for name, each in self._parameters(optimizer).items()
            }
            row: Row = {"step": None, "tensors": start_fingerprints(parameters)()}
            self._recorder().add_observed(
                row | ({"state": {"steps": self._step}} if self._is_step_known else {})
            )

    def _is_active(self) -> bool:
        has_loop = Rank.current and Rank.current.loop and not self._is_after_loop
        return not (has_loop or self._has_failed) and os.getpid() == self._heartbeat_writer.heartbeat.pid

    def _hook(self, act: Callable[[Optimizer], None]) -> Callable[..., None]:
        def hook(optimizer: Optimizer, *_: Any) -> None:
            if torch.compiler.is_compiling() or not self._is_active() or _is_capturing_a_graph():
                return
            try:
                act(optimizer)
            # A stranger's optimizer can hold anything, and must train all the same.
            except Exception as error:
                self._has_failed = True
                add_note(
                    self._attempt.run, "observer", f"The script's steps are no longer observed: {error!r}"
                )

        return hook

    def _before_step(self, optimizer: Optimizer) -> None:
        # An optimizer may step another inside its own step. Only the outer one counts.
        if self._stepping is None:
            self._stepping = id(optimizer)
        if self._step is None and self._stepping == id(optimizer):
            self._began_at = time.time()
            self._digest_before = self._digest_of_smallest(optimizer) if self._attempt.number else None

    def _after_step(self, optimizer: Optimizer) -> None:
        if self._stepping != id(optimizer):
            return
        self._stepping = None
        if self._step is None:
            self._step = self._find_first_step(optimizer)
            if self._is_step_known:
                heartbeat = self._heartbeat_writer.heartbeat
                heartbeat.first_step, heartbeat.loop_began_at = self._step, self._began_at
        else:
            self.has_stepped_twice = True
        step, self._step = self._step, self._step + 1
        if self._is_step_known:
            self._record(optimizer, step)
        self._show_progress()
        if not (Rank.current or (self.is_provisional and not self.has_stepped_twice)):
            if step == self._attempt.part.interrupt_at:
                self._attempt.kill_rank_0_once(self._rank, self._recorder().flush)
            if self._step == self._attempt.part.end_step:
                raise PartDone

    def _find_first_step(self, optimizer: Optimizer) -> int:
        """Return the number of this attempt's first step. A script that resumes by itself does not tell it.

        It is found by the fingerprints of earlier attempts: this step either repeats one of theirs, or follows one.
        """
        if not self._attempt.number:
            return 0
        name, after = self._smallest(optimizer)[0], self._digest_of_smallest(optimizer)
        repeated, followed, num_earlier = [], [], 0
        for row in self._recorder().earlier_observed():
            num_earlier = row["step"] + 1
            digest = row["tensors"].get(name, {}).get("digest")
            repeated += [row["step"]] if digest == after else []
            followed += [row["step"] + 1] if digest == self._digest_before else []
        matches = repeated or followed
        self._is_step_known = not num_earlier or len(matches) == 1 or matches[:1] == [0]
        if not self._is_step_known:
            return num_earlier
        self._recorder().drop_observed(from_step=matches[0] if matches else 0)
        return matches[0] if matches else 0

    def _record(self, optimizer: Optimizer, step: int) -> None:
        """Fingerprint all parameters at some steps, and the smallest at the others: a difference soon reaches it."""
        parameters, recorder = self._parameters(optimizer), self._recorder()
        is_whole = (step < _NUM_DENSE_STEPS and _is_small(parameters)) or recorder.wants_tensors(step)
        fingerprints = start_fingerprints(parameters if is_whole else dict([self._smallest(optimizer)]))
        row: Row = {"step": step, "state": {}} | self._trace(step)
        recorder.add_observed(lambda: row | {"tensors": fingerprints()})
        if (
            step == 0
        ):  # If a kill took all rows with it, the next attempt would believe that it is the first to step.
            recorder.flush()

    def _trace(self, step: int) -> Row:
        """In a replay for `rerun --locate`, return this step's trace. Modules are known only once a step has ended."""
        trace_from = self._attempt.part.trace_from
        if self._tracer:
            return {"trace": self._tracer.take()}
        if trace_from is not None and step + 1 >= trace_from:
            self._tracer = Tracer(
                {name: root for name, each in self._roots.items() if (root := each()) is not None}
            )
        return {}

    def _show_progress(self) -> None:
        heartbeat = self._heartbeat_writer.heartbeat
        if not (Rank.current and Rank.current.counts_own_steps):
            heartbeat.step, heartbeat.step_began_at, heartbeat.num_steps = self._step, time.time(), None
            self._heartbeat_writer.step_timer.add(self._step or 0, heartbeat.step_began_at)
            self._heartbeat_writer.write()

    def _smallest(self, optimizer: Optimizer) -> tuple[str, torch.Tensor]:
        return smallest_of(self._parameters(optimizer))

    def _digest_of_smallest(self, optimizer: Optimizer) -> str:
        name, parameter = self._smallest(optimizer)
        return str(start_fingerprints({name: parameter})()[name]["digest"])

    def _parameters(self, optimizer: Optimizer) -> dict[str, torch.Tensor]:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if len(self._names.get(optimizer, ())) != len(parameters):
            known, names = self._search_for_names(), dict[str, None]()
            for index, each in enumerate(parameters):
                name = known.get(id(each), f"{type(optimizer).__name__}/parameter{index}")
                names[f"{name}#{index}" if name in names else name] = None
            self._names[optimizer] = list(names)
        return dict(zip(self._names[optimizer], parameters, strict=True))

    def _search_for_names(self) -> dict[int, str]:
        """Return a name such as `Net/encoder.weight` for each parameter of any module, by the parameter's id."""
        self._num_searches += 1
        if self._num_searches > _MAX_SEARCHES:
            return {}
        # A module whose constructor is still running has no tables yet.
        modules = [each for each in instances_of(torch.nn.Module) if "_modules" in vars(each)]
        children = {id(child) for each in modules for child in each.children()}
        roots = sorted(
            (each for each in modules if id(each) not in children), key=lambda each: type(each).__name__
        )
        self._roots = {type(root).__name__: weakref.ref(root) for root in roots}
        return {
            id(each): f"{type(root).__name__}/{name}"
            for root in roots
            for name, each in root.named_parameters()
        }


def smallest_of(parameters: dict[str, torch.Tensor]) -> tuple[str, torch.Tensor]:
    return min(
        parameters.items(),
        key=lambda pair: (not pair[1].requires_grad, local_part(pair[1]).numel() or math.inf),
    )


def _is_small(parameters: dict[str, torch.Tensor]) -> bool:
    values = parameters.values()
    return not any(map(is_split, values)) and sum(each.nbytes for each in values) < _SMALL_MODEL_BYTES


def sample_of(
    parameters: Callable[[], dict[str, torch.Tensor]], version: Callable[[], int]
) -> Callable[[int], dict[str, torch.Tensor]]:
    """Return the choice of the parameters to fingerprint after a step. They change only when `version` does."""

    @lru_cache(maxsize=1)
    def choice(_version: int) -> tuple[bool, dict[str, torch.Tensor]]:
        named = parameters()
        return _is_small(named), dict([smallest_of(named)]) if named else {}

    def sample(step: int) -> dict[str, torch.Tensor]:
        is_small, smallest = choice(version())
        return parameters() if is_small and step < _NUM_DENSE_STEPS else smallest

    return sample


def _is_capturing_a_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
