"""What a plain loop takes its data from: the passes over torch's loaders, and generators."""

import collections
import contextlib
import copy
import io
import itertools
import operator
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from types import GeneratorType
from typing import Any, ClassVar

import numpy as np
import torch

from rank_runtime.capture.data.recorded import RecordedLoader
from rank_runtime.capture.state.frames import iterators_in
from rank_runtime.capture.state.leaves import sampled_digest
from rank_runtime.capture.state.slots import ATTRIBUTE, Slots, Walked
from rank_runtime.capture.state.walk import Scope, recipe_of
from rank_runtime.hooks.training_calls import own_iter_of
from rank_runtime.record.files import digest_of

_SAY_EVERY_S = 30
_MAX_TRIES, _NUM_SAMPLED = 100_000, 32
_KEPT = "_reprise_recorded"


class Loaders:
    """Records each pass that the script begins. While it `stands_in`, one batch takes the place of all others."""

    def __init__(self, project: str, device: Callable[[], torch.device], beat: Callable[[], None]) -> None:
        self._scope = Scope(project, follows_variables=False, is_plain=True)
        self._device, self.beat = device, beat
        self.stands_in = False
        self.stand_ins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.newest: Callable[[], Batches | None] = lambda: None
        Batches.loaders = self

    def recorded(self, loader: Any) -> RecordedLoader:
        """Only persistent workers carry anything from one pass to the next."""
        return self.persistent(loader) or RecordedLoader(
            loader, self._scope, self._device(), self.beat, own_iter_of(loader)
        )

    def persistent(self, loader: Any) -> RecordedLoader | None:
        return getattr(vars(loader).get("_iterator"), _KEPT, None)

    def keep(self, recorded: RecordedLoader) -> None:
        if recorded.loader.persistent_workers and (workers := recorded.loader._iterator) is not None:
            setattr(workers, _KEPT, recorded)


class Batches(Walked, Iterator[Any]):
    """What `iter(loader)` returns. In all else it is torch's own iterator."""

    loaders: ClassVar[Loaders]
    recorded: RecordedLoader | None = None
    _items: Any = None
    _num_taken = 0

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        if not self.loaders.stands_in:
            self._open()

    def slots(self) -> Slots:
        return ((ATTRIBUTE, name, each) for name, each in vars(self).items() if name == "loader")

    def _open(self, saved: dict[str, Any] | None = None, *, is_fork: bool = False) -> None:
        recorded = self.recorded = self.loaders.recorded(self.loader)
        self._items = recorded.go_on(saved, is_fork=is_fork) if saved else recorded.begin()
        self.loaders.keep(recorded)
        if not self.loader.persistent_workers:  # The workers end with this object, as they would without us.
            weakref.finalize(self, recorded.release).atexit = False

    def go_on(self, saved: dict[str, Any], *, is_fork: bool) -> None:
        if self.recorded and not self.loader.persistent_workers:
            self.recorded.release()
        self._open(saved, is_fork=is_fork)

    @cached_property
    def _length(self) -> int:
        return operator.length_hint(self.loader, sys.maxsize)

    def __next__(self) -> Any:
        loaders = self.loaders
        self._num_taken += 1
        if loaders.stands_in:
            if self._num_taken > self._length:
                raise StopIteration
            if (stand_in := loaders.stand_ins.get(self.loader)) is not None:
                return _copied(stand_in)
        if self._items is None:
            self._open()
        loaders.beat()
        batch, loaders.newest = next(self._items), weakref.ref(self)
        if loaders.stands_in:
            loaders.stand_ins[self.loader] = _copied(batch)
        return batch

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._items.batches if self._items else object(), name)


def _copied(batch: Any) -> Any:
    """The script may take a batch apart."""
    if type(batch) in (list, tuple):
        return type(batch)(map(_copied, batch))
    return batch if isinstance(batch, torch.Tensor) else copy.copy(batch)


def advance(generator: Any, num_missing: int, place: Any, beat: Callable[[], None]) -> None:
    """Take a generator to its saved place. Only what `next` has taken was counted, so the rest is found by trial."""
    exhaust(itertools.islice(generator, max(0, num_missing)), num_missing, beat)
    for _ in range(_MAX_TRIES):
        if place_of(generator) == place or next(generator, advance) is advance:
            return
        beat()


def digest_of_items(iterator: Any) -> str:
    """Return a digest of a sample of what an iterator of Python's own goes through, and of how far it counts."""

    def describe(each: Any) -> Any:
        if type(each) in (list, tuple):
            return [describe(item) for item in each[:: len(each) // _NUM_SAMPLED + 1]]
        if isinstance(each, np.ndarray | torch.Tensor):
            return each.dtype == object or sampled_digest(each)
        if type(each) is itertools.count or type(each) in (int, float, range):
            return repr(each)
        if type(each) is itertools.chain or type(each) is itertools.islice:
            return describe(iterators_in(each)[:1])
        has_recipe = hasattr(type(each), "__next__") and type(each) is not itertools.cycle
        return describe((recipe_of(each) or ())[1:]) if has_recipe else None

    return digest_of(repr(describe(iterators_in(iterator)[-1:])).encode())


def exhaust(items: Iterator[Any], total: int, beat: Callable[[], None]) -> None:
    """Take items that were taken before. What their generators print has been printed."""
    said_at = time.monotonic()
    for number in range(0, total, 100):
        with contextlib.redirect_stdout(io.StringIO()):
            collections.deque(zip(range(100), items, strict=False), maxlen=0)
        beat()
        if time.monotonic() > said_at + _SAY_EVERY_S:
            print(f"reprise: has taken {number} of {total} items again", flush=True)
            said_at = time.monotonic()


def place_of(iterator: Any) -> Any:
    """Return what shows where a generator stands, as far as its variables do not."""
    if isinstance(iterator, GeneratorType):
        inner = filter(None, map(place_of, iterators_in(iterator)))
        return [iterator.gi_frame and iterator.gi_frame.f_lineno, *sorted(inner, key=repr)]
    if type(iterator).__module__ not in ("builtins", "itertools"):
        return None
    count = iterator.__reduce__()[1][1] if type(iterator) is enumerate else operator.length_hint(iterator)
    return [count, *filter(None, map(place_of, iterators_in(iterator)))]
