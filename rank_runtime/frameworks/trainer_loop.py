"""Reprise's training loop, driven by a framework's hooks in place of a `for` statement."""

import itertools
import sys
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

from rank_runtime.capture.checkpoints.fork_start import not_restored_error
from rank_runtime.capture.data.recorded import Proxy, RecordedLoader
from rank_runtime.capture.data.seeded import source_for
from rank_runtime.capture.randomness import preserving_generators
from rank_runtime.capture.state.reachable import Reachable
from rank_runtime.capture.state.walk import Scope
from rank_runtime.capture.trees import without_unstorable
from rank_runtime.frameworks.format_2 import SeededLoader, give_own_generator
from rank_runtime.hooks import ddp
from rank_runtime.loop.rank import Rank
from rank_runtime.record.attempt import Attempt
from rank_runtime.tracking.row_writer import checked_metric

_NAME = "trainer"


class TrainerLoop:
    """An adapter calls `start` once, `before_step` at each later boundary, `finish` at the end, and always `close`.

    The newest checkpoint is used twice. `saved` is there from the beginning, so that the adapter can take the
    framework to the right epoch. `start` then restores everything, after the framework's own start-up hooks, which
    may have reset some of it.
    """

    def __init__(self, rank: Rank, attempt: Attempt) -> None:
        self.rank = rank.context.rank
        self._rank, self._attempt = rank, attempt
        self._loop = rank.new_loop(is_frameworks=True)
        self._steps: Generator[int] | None = None
        own = self._loop.read_ahead(_NAME) or {}
        if attempt.is_forked and not own:
            raise not_restored_error("it is not a Trainer's")
        self.saved: dict[str, Any] | None = (
            _map_texts(rank.tracked.places.localized, own["state"]) if own else None
        )
        """What the adapter's `get_state` returned for the newest checkpoint, or None if there is none."""
        self.fork = self._loop.fork_start
        """It is set if `saved` is from the run's parent, which may have finished or have had other settings."""
        self.has_parent_finished = bool(self.fork and own.get("has_finished"))
        self.has_finished: bool = own.get("has_finished", False) and not self.fork
        self.settings = rank.tracked.settings
        self.is_seeded = not rank.behaviour.leaves_trainers_bits
        self.take_signals = rank.interruption.take_signals
        self.train_loaders: dict[int, RecordedLoader | SeededLoader] = {}
        self._other_loaders: dict[str, RecordedLoader] = {}
        self._saved_loaders: dict[Any, Any] = {}
        self._seeds: dict[int, int] = dict(own.get("seeds", {}))
        self._is_ahead: Callable[[], bool] = bool
        self._loop.last_batch = lambda: [each.last_batch for each in self.train_loaders.values()]
        self._loop.caveats = lambda: [each.caveat for each in self.train_loaders.values() if each.caveat]

    def enter(
        self, roots: Callable[[], dict[str, Any]], machinery: tuple[type, ...], data: list[Any]
    ) -> None:
        """Say where the program's state is found, before the framework starts up. Its `machinery` is not walked."""

        def all_roots() -> dict[str, Any]:
            loaders = {f"loader{index or ''}": each.loader for index, each in self.train_loaders.items()}
            return roots() | loaders | {"__main__": sys.modules["__main__"]}

        tracked = self._rank.tracked
        tracked.reachable = Reachable(all_roots, Scope(tracked.project, machinery, data=data))
        tracked.reachable.mark_entry()

    def keep_sums(self, model: object, *, is_backward_in_forward: bool = False) -> None:
        """Fix the buckets of a DDP where the loop cannot bring back its own."""
        if self.is_seeded or ddp.has_static_graph(model):
            ddp.fix_buckets(model, is_backward_in_forward=is_backward_in_forward)
        if not self.is_seeded and ddp.has_static_graph(model):
            text = (
                "To resume exactly with static_graph=True, each gradient is summed by itself. So the last bits differ "
                "from those under torchrun, which script.adapt=observe keeps."
            )
            self._rank.warn("static-graph", text)

    def train_loader(self, index: int, loader: Any, epoch: Callable[[], int], *, sets_epoch: bool) -> Any:
        """Return what the framework must read in place of its training loader. The last two serve format 2."""
        loader = loader.__wrapped__ if type(loader) is Proxy else loader
        if index not in self.train_loaders or self.train_loaders[index].loader is not loader:
            self.train_loaders[index] = (
                SeededLoader(
                    loader, source_for(loader, self.rank, sets_epoch=sets_epoch), index, self._seeds, epoch
                )
                if self.is_seeded
                else self._recorded(loader)
            )
        return self.train_loaders[index].proxy

    def other_loader(self, name: str, loader: Any) -> Any:
        """The same for an evaluation's. Only persistent workers have state from one evaluation to the next."""
        if self.is_seeded:
            give_own_generator(loader)
        if self.is_seeded or type(loader) is Proxy or not getattr(loader, "persistent_workers", False):
            return loader
        if name not in self._other_loaders or self._other_loaders[name].loader is not loader:
            self._other_loaders[name] = self._recorded(loader)
            if self.has_started:
                self._other_loaders[name].resume_later(self._saved_loaders.pop(name, None))
        return self._other_loaders[name].proxy

    def _recorded(self, loader: Any) -> RecordedLoader:
        tracked = self._rank.tracked
        return RecordedLoader(
            loader, tracked.reachable.scope, tracked.device, self._rank.heartbeat_writer.beat
        )

    def seek(self, num_taken: int, *, is_open: bool, lengths: tuple[int | None, int | None]) -> None:
        """Bring the loaders to the saved place. `lengths` has the epoch's number of batches, as saved and now."""
        is_same = not self.fork or self.fork.keeps_data(*lengths)
        for index, loader in self.train_loaders.items():
            saved = self._saved_loaders.pop(index, None)
            if isinstance(loader, RecordedLoader) and is_same and (saved or not is_open):
                loader.resume(saved, is_open=is_open, is_fork=bool(self.fork))
            elif is_open:
                loader.skip(num_taken, saved, is_fork=bool(self.fork))
        self._saved_loaders = self._saved_loaders if is_same else {}
        for name, other in self._other_loaders.items():
            other.resume_later(self._saved_loaders.pop(name, None))

    def end_epoch(self) -> None:
        for loader in self.train_loaders.values():
            loader.end_epoch()

    @property
    def has_started(self) -> bool:
        return self._steps is not None

    def start(
        self,
        objects: dict[str, Any],
        get_state: Callable[[], dict[str, Any]],
        set_state: Callable[[dict[str, Any]], None],
        *,
        catch_up: Callable[[], None],
        is_ahead: Callable[[], bool],
        num_steps: int | None,
        has_gradients: bool,
        anew_in_forks: tuple[str, ...] = (),
    ) -> None:
        """Track `objects` and the adapter's own state, restore them, and cross the first boundary.

        In a restore, `catch_up` must call `seek` and take the epoch's batches again. `is_ahead` tells whether the
        framework has fetched the next batch already.
        `has_gradients` says that a step may use gradients that an earlier one has left.
        """
        self._get_state, self._set_state, self._is_ahead = get_state, set_state, is_ahead
        self._rank.tracked.catch_up = None if self.has_finished else catch_up
        self._rank.tracked.anew_in_forks = anew_in_forks
        # The framework's state holds paths and timings, so it is saved but not fingerprinted.
        self._rank.tracked.add_for_framework(
            {_NAME: self} | objects, uncompared=_NAME, has_gradients=has_gradients
        )
        self._steps = self._loop.until(lambda: self.has_finished, num_steps)
        self.before_step()

    def before_step(self) -> None:
        """Cross a boundary. After a signal, it saves and raises `Interrupted`."""
        assert self._steps is not None
        next(self._steps, None)

    def finish(self) -> None:
        """Save the last checkpoint. An attempt that finds it skips the training, and runs only the code after it."""
        if self._steps and not self.has_finished:
            self.has_finished = True
            self.before_step()

    def close(self) -> None:
        if self._steps:
            self._steps.close()
        self._rank.interruption.give_signals_back()
        self._loop.last_batch, self._loop.caveats = tuple, list
        self._rank.tracked.clear()  # The script may want the model's memory for something else.

    def beat(self, *_arguments: Any, **_keywords: Any) -> None:
        """Show that the rank is alive between two boundaries, as in a long validation. Any hook can be set to it."""
        if self._loop.is_running:
            self._rank.heartbeat_writer.beat()

    def log(self, values: dict[str, Any]) -> None:
        """Record the values that are metrics at the current step. Frameworks also log images and tables."""
        metrics = {}
        for name, value in values.items():
            with suppress(TypeError):
                metrics[name] = checked_metric(name, value)
        if metrics and self._loop.is_running:
            self._rank.log(metrics, None)

    def state_dict(self) -> dict[str, Any]:
        with preserving_generators():  # This calls the user's hooks, and when it does depends on the clock.
            state = without_unstorable(self._get_state())
        loaders = {index: each.state(is_ahead=self._is_ahead()) for index, each in self.train_loaders.items()}
        return {
            "state": _map_texts(self._rank.tracked.places.portable, state),
            "has_finished": self.has_finished,
            "loaders": self._saved_loaders
            | loaders
            | {name: each.state() for name, each in self._other_loaders.items()},
            "seeds": self._seeds,
        }

    def load_state_dict(self, own: dict[str, Any]) -> None:
        self._saved_loaders = dict(own.get("loaders", {}))
        self._set_state(_map_texts(self._rank.tracked.places.localized, own["state"]))


def _map_texts(change: Callable[[str], str], tree: Any) -> Any:
    """Apply `change` to every string in `tree`, the keys of its dicts included."""
    if type(tree) is dict:
        return {_map_texts(change, key): _map_texts(change, value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_map_texts(change, each) for each in tree)
    return change(tree) if isinstance(tree, str) else tree


def by_class(callbacks: list[Any]) -> dict[str, Any]:
    """Name callbacks so that each keeps its name in an attempt that has another more."""
    named: dict[str, Any] = {}
    for each in callbacks:
        name = type(each).__name__
        named[
            next(filter(lambda free: free not in named, (f"{name}{n or ''}" for n in itertools.count())))
        ] = each
    return named
