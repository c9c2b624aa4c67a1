"""An iterator that notes what its items depend on, so that a later attempt can read them again."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from rank_runtime.capture.fingerprints.generators import generator_digests
from rank_runtime.capture.state.leaves import set_generator, state_of_generator

MAX_MARKS = 1000
_END: Any = object()


def global_generators(device: torch.device | None = None) -> dict[str, Any]:
    """Return them by the names that `generator_digests` has."""
    found = {
        "python": random.random.__self__,  # type: ignore[attr-defined]
        "numpy": np.random.rand.__self__,  # type: ignore[attr-defined]
        "torch": torch.default_generator,
    }
    is_on_gpu = device is not None and device.type == "cuda"
    return found | (
        {"cuda": torch.cuda.default_generators[device.index or 0]} if device and is_on_gpu else {}
    )


@dataclass
class Recording:
    """Call 0 is `iter`, and each later one is `next`."""

    num_calls: int = 0
    marks: dict[int, dict[str, str]] = field(default_factory=dict)
    """The state of a global generator before a call that drew from it, if anything else had drawn since the last."""
    snapshots: dict[int, Any] = field(default_factory=dict)
    """The program's objects before the first two calls, which is where an epoch is shuffled."""
    has_all_marks: bool = True


class Tape(Iterator[Any]):
    """The items of one pass over `source`, just as they would be without it."""

    def __init__(self, source: Iterable[Any], device: torch.device, snapshot: Callable[[], Any]) -> None:
        self.recording = Recording()
        self._source, self._device, self._snapshot = source, device, snapshot
        self._generators = global_generators(device)
        self._left_at: dict[str, str] = {}
        """The digest of each generator after our last draw from it."""
        self._states: dict[str, tuple[str, str]] = {}
        self._items: Iterator[Any] = iter(())
        self._may_draw_later = not _draws_only_at_first(source)

    def start(self) -> Self:
        self._items = self._call(iter, self._source)
        return self

    def __next__(self) -> Any:
        if (item := self._call(next, self._items, _END)) is _END:
            raise StopIteration
        return item

    def _call(self, function: Any, *arguments: Any) -> Any:
        recording = self.recording
        if recording.num_calls >= 2 and not self._may_draw_later:
            recording.num_calls += 1
            return function(*arguments)
        before = generator_digests(self._device)
        if recording.num_calls < 2:
            recording.snapshots[recording.num_calls] = self._snapshot()
        for name, digest in before.items():
            if digest != self._left_at.get(name) and digest != self._states.get(name, "-")[0]:
                self._states[name] = digest, state_of_generator(self._generators[name])
        result = function(*arguments)
        for name, digest in generator_digests(self._device).items():
            if digest != before[name]:
                if before[name] != self._left_at.get(name):
                    recording.marks.setdefault(recording.num_calls, {})[name] = self._states[name][1]
                    if len(recording.marks) > MAX_MARKS:  # A stream that seeks needs only the newest.
                        recording.has_all_marks = False
                        del recording.marks[next(iter(recording.marks))]
                self._left_at[name] = digest
        recording.num_calls += 1
        return result

    def replay(self, recording: Recording, restore: Callable[[Any], None], first: int = 1) -> Iterator[Any]:
        """Make the recorded calls again, in place of `start`, and yield their items. It changes the generators.

        If the source has been told to seek, the calls of `next` before the `first` are left out.
        """
        self.recording = recording
        for call in itertools.chain([0], range(first, recording.num_calls)):
            if call < 2 and first == 1:
                restore(recording.snapshots.get(call))
                # A fork has taken only some of its parent's objects, and its own resume will take all.
                recording.snapshots = recording.snapshots | {call: self._snapshot()}
            for name, state in recording.marks.get(call, {}).items():
                if name in self._generators:
                    set_generator(self._generators[name], state)
            if not call:
                self._items = iter(self._source)
            elif (item := next(self._items, _END)) is not _END:
                yield item


def _draws_only_at_first(source: Any) -> bool:
    """Watching the generators is a quarter of what a step costs, and torch's usual samplers have no need of it."""
    if type(source) is BatchSampler:
        return _draws_only_at_first(source.sampler)
    return type(source) in (SequentialSampler, DistributedSampler) or (
        type(source) is RandomSampler and source.generator not in global_generators().values()
    )
