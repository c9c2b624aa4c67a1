"""The project's loops that are running, and at which of their heads one step ends and the next begins."""

import itertools
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import length_hint
from types import FrameType, GeneratorType
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from torch.compiler import is_compiling

_MAX_IDLE = 20
"""After so many quick iterations or runs with no step in them, a loop is left at full speed."""
_QUICK_ITERATION_S, _QUICK_RUN_S = 0.002, 10
_MAX_MINOR_ITERATIONS = 100


class Jump(BaseException):
    """Raised at a head to leave the rest of an iteration undone. The loop that it is meant for catches it."""


class Listener(Protocol):
    """It hears of the loops in the main thread."""

    def at_head(self, loop: "Running", *, is_boundary: bool) -> None:
        """An iteration begins, and has its item."""

    def at_end(self, loop: "Running", *, is_orderly: bool) -> None:
        """The loop has ended. That is orderly if the code after it comes next."""


@dataclass(eq=False)
class Running:
    """One run of a loop, from its `for` or `while` to its end."""

    site: "Site"
    frame: FrameType
    nth: int
    """How often the same loop has run before, in this iteration of the one around it."""
    source: Iterator[Any] | None = None
    began_at: float = field(default_factory=time.monotonic)
    has_stepped: bool = False
    num_entering: int = 0
    """The number of its iterations in which a training loop has run."""
    head_offset: int = 0
    head_time: float = 0.0
    opening: dict[str, Any] | None = None
    """The little that is kept of the state at the head of this iteration."""
    _ticks: Iterator[bool] = field(default_factory=lambda: itertools.repeat(True, sys.maxsize))
    _inner: tuple[int, Counter[str]] = (-1, Counter())
    _entered_in: int = 0

    @property
    def count(self) -> int:
        """The number of iterations that have begun."""
        return sys.maxsize - length_hint(self._ticks)

    def tick(self) -> None:
        next(self._ticks)

    def counted(self) -> Iterator[Any]:
        """Return the items of `source`. They are counted in C, which costs next to nothing."""
        assert self.source is not None
        return itertools.compress(self.source, self._ticks)

    def skip_to(self, count: int) -> Iterator[Any]:
        """Take items until `count` iterations have begun. The caller must exhaust the result."""
        return itertools.islice(self.counted() if self.source else self._ticks, max(0, count - self.count))

    def resume(self, saved: dict[str, Any], *, is_outer: bool) -> None:
        """Take over what `saved` had returned for the iteration that has now begun."""
        self.num_entering, self.head_time, self.opening = (
            saved["num_entering"],
            saved["time"],
            saved["opening"],
        )
        self._entered_in = self.count if is_outer else 0
        self.has_stepped = self.site.has_trained = self.site.is_on = True
        self.site.has_inner_loops |= is_outer

    def saved(self, *, is_outer: bool) -> dict[str, Any]:
        return {
            "site": self.site.key,
            "name": self.site.name,
            "nth": self.nth,
            "count": self.count,
            "num_entering": self.num_entering,
            "time": self.head_time,
            "opening": self.opening if is_outer else None,
        }

    def next_nth(self, site: "Site") -> int:
        if self._inner[0] != self.count:
            self._inner = self.count, Counter()
        self._inner[1][site.key] += 1
        return self._inner[1][site.key] - 1

    def note_inner_training(self) -> None:
        self.num_entering += self._entered_in != self.count
        self._entered_in = self.count


class Site:
    """A loop in the project's code, or a call of `next`. The rewritten code uses the attributes without underscore."""

    passes = Jump
    """A bare `except` must let it pass."""

    def __init__(self, nest: "Nest", name: str, key: str, targets: list[str]) -> None:
        self.name, self.key, self.targets, self._nest = name, key, targets, nest
        self.is_on = self.has_trained = self.has_inner_loops = self.has_long_inner_loops = False
        self.skip: Any = ()
        self.stop: Any = ()
        """One of the two is `Jump` while that is under way for this loop."""
        self._running: Running | None = None
        self._num_idle_runs = self._num_idle_heads = 0

    def turn_off(self) -> None:
        """From now on the rewritten code calls functions in C that do nothing."""
        self.is_on, self._running = False, None
        vars(self).update(enter=tuple, after=tuple, leave=tuple, enter_for=itertools.chain)

    def enter_for(self, items: Iterable[Any]) -> Iterable[Any]:
        if is_compiling() or not (loop := self._open(sys._getframe(1))):
            return items
        loop.source = itertools.chain(items)  # It calls `iter` once, as the loop would.
        return loop.counted()

    def enter(self) -> None:
        if not is_compiling():
            self._open(sys._getframe(1))

    def _open(self, frame: FrameType) -> Running | None:
        loops = self._nest.loops
        if self._running or self._nest.is_busy or not self._nest.is_main_thread():
            return None
        self._running = Running(self, frame, loops[-1].next_nth(self) if loops else 0)
        if loops and self.has_trained:
            loops[-1].note_inner_training()
        loops.append(self._running)
        self.is_on, self._num_idle_heads = True, 0
        return self._running

    def head(self) -> None:
        if is_compiling() or not (loop := self._running) or loop.frame is not sys._getframe(1):
            return
        is_idle = not (self.has_trained or self._nest.is_seeking)
        # The count of a `while` must not depend on whether it was quick enough to be left alone.
        if not loop.source and not (is_idle and self._num_idle_heads >= _MAX_IDLE):
            loop.tick()
        self.skip = self.stop = ()
        if is_idle:
            self._num_idle_heads += 1
            if self._num_idle_heads == _MAX_IDLE:
                self.is_on = time.monotonic() - loop.began_at > _MAX_IDLE * _QUICK_ITERATION_S
        self._nest.at_head(loop)

    def after(self) -> None:
        if not is_compiling() and (loop := self._running) and loop.frame is sys._getframe(1):
            self._close(loop, is_orderly=True)

    def leave(self) -> None:
        if not is_compiling() and (loop := self._running) and loop.frame is sys._getframe(1):
            self._close(loop, is_orderly=False)

    def _close(self, loop: Running, *, is_orderly: bool) -> None:
        self.skip = self.stop = ()
        try:
            self._nest.is_busy = True
            self._nest.listener.at_end(loop, is_orderly=is_orderly)
        finally:
            self._nest.is_busy = False
            self._running, self.is_on = None, False
            self._nest.forget(loop)
        self._num_idle_runs += time.monotonic() - loop.began_at < _QUICK_RUN_S
        if self._num_idle_runs >= _MAX_IDLE and not self.has_trained and not self._nest.is_seeking:
            self.turn_off()

    def pull(self, source: Any) -> Any:
        if type(source) is GeneratorType and not is_compiling():
            self._nest.pulled[source] = self._nest.pulled.get(source, 0) + 1
        return source


class Nest:
    """A training loop is one that encloses a step. The first of their heads to follow a step is a boundary."""

    def __init__(self, listener: Listener, project: str) -> None:
        self.listener, self._project = listener, project
        self.loops: list[Running] = []
        self.pulled: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        """How often the project has called `next` on each generator."""
        self.main_sites: set[str] = set()
        """The loops that step by themselves, or not in each iteration. A loop in one is only a part of its step."""
        self.is_seeking = self.has_open_step = self.is_off = False
        self.is_busy = False
        """True while the listener acts. The loops that run on its account are not the training's."""
        self._sites: list[Site] = []
        self._around_backward: list[Running] | None = None
        self._thread = threading.get_ident()
        os.register_at_fork(after_in_child=self.turn_off)

    def new_site(self, file: str, line: int, label: str, targets: list[str]) -> Site:
        file = os.path.relpath(file, self._project)
        self._sites.append(site := Site(self, f"{file}:{line}", f"{file} {label}", targets))
        if self.is_off:
            site.turn_off()
        return site

    def turn_off(self) -> None:
        self.is_off, self.loops, self._around_backward = True, [], None
        for site in self._sites:
            site.turn_off()

    def is_main_thread(self) -> bool:
        return threading.get_ident() == self._thread and not self.is_off

    def note_backward(self) -> None:
        self._around_backward = self.loops[:]

    def note_step(self) -> bool:
        """Return whether the step is in any loop."""
        # A loop that has begun since the backward pass only goes through the optimizers.
        around = self._around_backward or self.loops
        for outer, loop in zip([None, *around], around, strict=False):
            loop.has_stepped = loop.site.has_trained = loop.site.is_on = True
            if outer:
                outer.site.has_inner_loops = True
                outer.note_inner_training()
                if outer.num_entering < outer.count:
                    self.main_sites.add(outer.site.key)
        self.main_sites.update(each.site.key for each in around[-1:])
        self.has_open_step = bool(around)
        return self.has_open_step

    def forget(self, loop: Running) -> None:
        """Let go of a loop that has ended, and so of its frame and its items."""
        for loops in (self.loops, self._around_backward or []):
            if loop in loops:
                loops.remove(loop)

    def has_inner_boundaries(self, loop: Running) -> bool:
        """Whether a checkpoint is likely to be saved inside this iteration, by what the earlier ones have shown."""
        site = loop.site
        return site.has_inner_loops and (site.key not in self.main_sites or site.has_long_inner_loops)

    def at_head(self, loop: Running) -> None:
        is_boundary = self.has_open_step and loop.has_stepped
        if is_boundary and loop is not self.loops[0] and loop.count <= _MAX_MINOR_ITERATIONS:
            # Between these heads may lie a graph, or a branch that a resume would not take again.
            is_boundary = self.loops[self.loops.index(loop) - 1].site.key not in self.main_sites
        for outer in self.loops[:-1] if is_boundary and loop.count > _MAX_MINOR_ITERATIONS else ():
            outer.site.has_long_inner_loops = True
        self.has_open_step &= not is_boundary
        try:
            self.is_busy = True
            self.listener.at_head(loop, is_boundary=is_boundary)
        finally:
            self.is_busy = False
