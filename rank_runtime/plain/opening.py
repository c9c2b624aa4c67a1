"""The state at the head of an outer iteration. A resume runs that iteration's start again, which must do as it did."""

import time
from typing import Any

from rank_runtime.capture.checkpoints.tracked import TrackedState
from rank_runtime.capture.randomness import generator_states, set_generator_states
from rank_runtime.capture.state.frames import dead_variables, set_variable, variables_of
from rank_runtime.capture.state.reachable import Saved
from rank_runtime.capture.state.walk import Kind
from rank_runtime.plain.nest import Running
from rank_runtime.plain.process import process_state, take_down

_NUMBERS = (int, float, bool)
_FREE_S, _SHARE_OF_TIME = 0.25, 0.003
"""Where outer iterations are too short to pay for a walk each, some keep only their numbers and generators."""


class Openings:
    """Notes them as the script trains, and brings one back."""

    def __init__(self, tracked: TrackedState) -> None:
        self._tracked = tracked
        self._began_at, self._spent_s = time.monotonic(), 0.0

    def note(self, loop: Running) -> None:
        tracked, now = self._tracked, time.monotonic()
        numbers = {name: each for name, each in variables_of(loop.frame).items() if type(each) in _NUMBERS}
        loop.opening = {"numbers": numbers, "generators": generator_states(tracked.device)}
        if self._spent_s < _FREE_S + _SHARE_OF_TIME * (now - self._began_at):
            loop.opening["reachable"] = tracked.reachable.snapshot(is_small=True).stored(
                tracked.places.portable
            )
            loop.opening["process"] = process_state(tracked.places)
            self._spent_s += time.monotonic() - now

    def bring_back(self, loop: Running, checkpoint: dict[str, Any], *, is_fork: bool) -> None:
        """What is too large for an opening is as in the checkpoint."""
        tracked, opening = self._tracked, loop.opening or {}
        for saved in (checkpoint, opening) if "reachable" in opening else (checkpoint,):
            tracked.restore_reachable(saved, _iterators, is_fork=is_fork)
        if "process" in opening:
            take_down(opening["process"], tracked.places)
        elif opening and not is_fork:
            dead, now = dead_variables(loop.frame.f_code, loop.frame.f_lasti), variables_of(loop.frame)
            for name, value in opening["numbers"].items():
                if name not in dead and repr(now.get(name)) != repr(value):
                    set_variable(loop.frame, name, value)
        if opening:
            set_generator_states(opening["generators"], tracked.device)


def _iterators(saved: Saved) -> tuple[str, ...]:
    """They are taken to their places later, which would overshoot if their state were there already."""
    nodes = saved.nodes.items()
    return tuple(
        name for name, node in nodes if node.kind is Kind.ITERATOR or node.type_name == "builtins:generator"
    )
