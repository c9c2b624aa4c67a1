"""Watching the variables around an `rt` loop. Only what is tracked is restored, so a change in them is a doubt."""

import inspect
from dataclasses import replace
from types import FrameType
from typing import Any

from omegaconf import Container
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, Sampler

from rank_runtime.capture.checkpoints.tracked import TrackedState
from rank_runtime.capture.state.frames import variables_of
from rank_runtime.capture.state.reachable import Change, Reachable, is_reading, shown
from rank_runtime.capture.state.slots import attributes
from rank_runtime.capture.state.walk import REFERENCE, Kind

_SEEDED_OR_REBUILT = (DataLoader, Dataset, Sampler, DistributedDataParallel, Container)
"""A config fills a cache of its own as it is read."""


class Untracked:
    """The variables that the project's running functions have before the loop. Those born in it are temporaries."""

    def __init__(self, tracked: TrackedState) -> None:
        scope = tracked.reachable.scope
        self._frames: list[tuple[FrameType, set[str]]] = []
        frame = inspect.currentframe()
        while frame:
            if scope.owns(frame.f_code):
                self._frames.append((frame, set(_variables_of(frame))))
            frame = frame.f_back
        objects = [*tracked.reachable.look().objects.values(), *tracked.objects(), tracked.namespace]
        objects += (part for each in tracked.objects() for part in attributes(each).values())
        self._variables: dict[str, Any] = {}
        scope = replace(scope, left=_SEEDED_OR_REBUILT, left_ids=set(map(id, objects)), is_quick=True)
        self.reachable = Reachable(self._roots, scope)
        self.reachable.mark_start({})

    def _roots(self) -> dict[str, Any]:
        for frame, first in reversed(self._frames):
            self._variables.update(
                {name: each for name, each in _variables_of(frame).items() if name in first}
            )
        return {"variables": self._variables}

    def changed(self) -> list[str]:
        saved = self.reachable.save({})

        def is_state(text: str) -> bool:
            held = saved.nodes[text[1:]] if text.startswith(REFERENCE) else None
            return held.kind is not Kind.LEFT if held else not is_reading(text, saved.clocks)

        names = (
            shown(name, key if node.kind is Kind.OPEN else "").removeprefix("variables.")
            for name, node in saved.nodes.items()
            for key in node.changes
            if node.change(key) is Change.IN_TRAINING
            and not node.is_born
            and is_state(node.texts.get(key, ""))
        )
        return list(dict.fromkeys(names))


def _variables_of(frame: FrameType) -> dict[str, Any]:
    found = frame.f_globals | variables_of(frame)
    return {name: each for name, each in found.items() if not name.startswith("__")}
