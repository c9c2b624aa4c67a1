"""Reprise's training loop, driven by a framework's hooks in place of a `for` statement."""

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any

import torch

from rank_runtime.capture.batch_sources import BatchSource
from rank_runtime.capture.checkpoints.fork_start import not_restored_error
from rank_runtime.capture.randomness import derive_seed, preserving_generators
from rank_runtime.capture.trees import left_out_paths, without_unstorable
from rank_runtime.config.paths import remap_paths
from rank_runtime.loop.rank import Rank
from rank_runtime.record.attempt import Attempt
from rank_runtime.tracking.row_writer import checked_metric

_NAME = "trainer"
_RUN_FOLDER = "<run folder>"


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
        self.saved: dict[str, Any] | None = self._localized(own["state"]) if own else None
        """What the adapter's `get_state` returned for the newest checkpoint, or None if there is none."""
        self.fork = self._loop.fork_start
        """It is set if `saved` is from the run's parent, which may have finished or have had other settings."""
        self.has_parent_finished = bool(self.fork and own.get("has_finished"))
        self.has_finished: bool = own.get("has_finished", False) and not self.fork
        self.settings = rank.tracked.settings
        self._seeds: dict[int, int] = dict(own.get("seeds", {}))

    @property
    def has_started(self) -> bool:
        return self._steps is not None

    def start(
        self,
        objects: dict[str, Any],
        get_state: Callable[[], dict[str, Any]],
        set_state: Callable[[dict[str, Any]], None],
        *,
        num_steps: int | None,
        has_gradients: bool = False,
    ) -> None:
        """Track `objects` and the adapter's own state, restore them, and cross the first boundary.

        `has_gradients` says that a step may use gradients that an earlier one has left.
        """
        self._get_state, self._set_state = get_state, set_state
        # The framework's state holds paths and timings, so it is saved but not fingerprinted.
        self._rank.tracked.add_for_framework(
            {_NAME: self} | objects, uncompared=_NAME, has_gradients=has_gradients
        )
        self._steps = self._loop.until(lambda: self.has_finished, num_steps)
        self.before_step()
        if self.fork and self.fork.is_reseeded:
            self._seeds = {}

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

    def batches(
        self, source: BatchSource, epoch: int, num_taken: int, *, index: int = 0, cycle: int = 0
    ) -> Iterator[Any]:
        """Return the rest of an epoch. `index` tells several loaders apart, and `cycle` their passes in one epoch."""
        if index not in self._seeds:
            self._seeds[index] = (
                self.fork.seed_of(source) if self.fork and self.has_started else source.base_seed()
            )
        if source.caveat:
            self.warn("loader", f"A resume may not be exact: {source.caveat}.")
        return source.epoch(derive_seed(self._seeds[index], index, cycle), epoch, num_taken)

    def warn(self, topic: str, text: str) -> None:
        self._rank.warn(topic, text)

    def state_dict(self) -> dict[str, Any]:
        with preserving_generators():  # This calls the user's hooks, and when it does depends on the clock.
            state = without_unstorable(self._get_state())
        if left_out := left_out_paths(state):
            text = (
                f"A checkpoint cannot hold {', '.join(left_out[:3])}, since it is loaded without pickle. "
                "A resumed attempt keeps the value that the script gives it."
            )
            self.warn("left-out", text)
        root = str(self._attempt.run.root)
        portable = _map_texts(lambda text: text.replace(root, _RUN_FOLDER), state)
        return {"state": portable, "has_finished": self.has_finished, "seeds": self._seeds}

    def load_state_dict(self, own: dict[str, Any]) -> None:
        self._set_state(self._localized(own["state"]))

    def _localized(self, state: Any) -> Any:
        """Point the saved paths at this run. A rerun that starts from a checkpoint must not write into its original."""
        redirects, root = self._attempt.run.facts.own_places, str(self._attempt.run.root)
        return _map_texts(lambda text: remap_paths(text, redirects).replace(_RUN_FOLDER, root), state)


def _map_texts(change: Callable[[str], str], tree: Any) -> Any:
    """Apply `change` to every string in `tree`, the keys of its dicts included."""
    if type(tree) is dict:
        return {_map_texts(change, key): _map_texts(change, value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_map_texts(change, each) for each in tree)
    return change(tree) if isinstance(tree, str) else tree


def give_own_generator(loader: Any) -> None:
    """Keep a validation loader with persistent workers from drawing on the global generator.

    It draws its workers' seed only the first time that it is read, which a resumed attempt would do again.
    """
    loader = getattr(loader, "base_dataloader", loader)
    if getattr(loader, "persistent_workers", False) and getattr(loader, "generator", True) is None:
        loader.generator = torch.Generator().manual_seed(torch.initial_seed())
