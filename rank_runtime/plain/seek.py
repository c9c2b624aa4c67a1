"""Taking a resumed script from its first boundary to the loops and the iterations at which the checkpoint was saved."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from rank_runtime.loop.failures import Inexact
from rank_runtime.plain.iterators import Loaders, exhaust
from rank_runtime.plain.nest import Jump, Running

Stop = dict[str, Any]
"""One loop of a saved route, which goes from the outermost inwards."""


class Seek:
    """Iterations are skipped whole. Only the start of each saved one runs, up to the next loop of the route."""

    def __init__(
        self,
        own: dict[str, Any],
        loaders: Loaders,
        open_again: Callable[[Running, Stop], None],
        *,
        is_fork: bool,
    ) -> None:
        self._route: list[Stop] = own["route"]
        self._has_ended, self._needs_step = own["has_ended"], own["needs_step"]
        self._loaders, self._open_again, self._is_fork = loaders, open_again, is_fork
        self._placed: list[Running] = []
        self._skipped: Running | None = None

    def at_head(self, loops: list[Running]) -> bool:
        """Return True at the saved place. On the way there it may raise `Jump`."""
        keys, route = [each.site.key for each in loops], [stop["site"] for stop in self._route]
        if keys != route[: len(keys)] and not loops[-1].has_stepped:  # It may be a part of loading a batch.
            return False
        self._loaders.stands_in = False
        for level, (loop, stop) in enumerate(zip(loops, self._route, strict=False)):
            is_last = level == len(self._route) - 1
            if (loop.site.key, loop.nth) != (stop["site"], stop["nth"]):
                return self._leave(loop) if loop.has_stepped else False
            if self._has_ended:
                return self._go_to_end(loop, stop)
            if loop.count > stop["count"]:
                raise self.lost()
            if loop.count < stop["count"]:
                # What a step makes when it first runs, such as a meter that a generator prints, must be there.
                if is_last and self._needs_step and not loop.has_stepped:
                    return False
                self._skip(loop, stop["count"] - 1)
            loop.resume(stop, is_outer=not is_last)
            if is_last:
                return True
            if loop not in self._placed:
                self._placed.append(loop)
                if loop is loops[-1]:
                    self._open_again(loop, stop)
        return False

    def at_end(self, loop: Running, *, is_outermost: bool, is_orderly: bool) -> bool:
        """Return True if the saved place is the end of this loop."""
        self._loaders.stands_in &= loop is not self._skipped
        if is_outermost and is_orderly and self._has_ended:
            return True
        if (is_orderly or not sys.exception()) and (
            is_outermost or loop in self._placed or loop is self._skipped
        ):
            raise self.lost()
        return False

    def _go_to_end(self, loop: Running, stop: Stop) -> bool:
        if not self._is_fork:
            self._leave(loop)
        if loop is not self._skipped and loop.count <= stop["count"]:
            self._skip(loop, stop["count"])
        return True

    def _skip(self, loop: Running, count: int) -> NoReturn:
        self._loaders.stands_in, self._skipped = True, loop
        exhaust(loop.skip_to(count), count - loop.count, self._loaders.beat)
        loop.site.skip = Jump
        raise Jump

    def _leave(self, loop: Running) -> NoReturn:
        loop.site.stop = Jump
        raise Jump

    def lost(self) -> Inexact:
        stop = self._route[min(len(self._placed), len(self._route) - 1)]
        return Inexact(
            f"the resumed script does not come to iteration {stop['count']} of its loop at {stop['name']}, where the "
            "checkpoint was saved. That is intact. To have the script start over after a fault, launch it with "
            "script.adapt=observe"
        )
