"""Starting from another run's checkpoint with changed values, which the checkpoint must not undo."""

import json
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rank_runtime.capture.checkpoints import files
from rank_runtime.capture.checkpoints.flat import Division
from rank_runtime.capture.checkpoints.tracked import TrackedState
from rank_runtime.capture.data.seeded import BatchSource
from rank_runtime.capture.randomness import (
    derive_seed,
    generator_states,
    preserving_generators,
    set_generator_states,
)
from rank_runtime.capture.trees import leaves, map_leaves
from rank_runtime.config.elements import element_label
from rank_runtime.config.ignore_patterns import matching_pattern
from rank_runtime.distributed.exchange import Exchange
from rank_runtime.errors import BadInput
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.facts import Fork
from rank_runtime.record.notes import add_note

_MAX_LISTED = 5
_MIN_SAMPLE, _DEVIATIONS = 32, 10


def not_restored_error(why: str) -> BadInput:
    """The error for a fork that would start from fresh weights."""
    return BadInput(f"This fork cannot load its parent's checkpoint: {why}.")


class ForkStart:
    """An attempt of a fork that has no checkpoint of its own yet. All ranks make the same calls."""

    def __init__(self, attempt: Attempt, fork: Fork, exchange: Exchange) -> None:
        self.step = fork.steps[str(attempt.element)]
        self._attempt, self._fork, self._exchange = attempt, fork, exchange
        self._folder: Path = attempt.run.checkpoints(attempt.element).of_parent
        damages = exchange.gather(files.find_damage(self._folder, exchange, any_world_size=True))
        for damage in filter(None, damages):
            raise not_restored_error(f"in {self._folder}, {damage}")
        self._old_world_size = files.world_size_of(self._folder)
        self._has_new_world = self._old_world_size != exchange.world_size
        self.is_reseeded = False
        """True once the generators have been seeded anew, in place of being restored."""
        self._seed = 0

    def read(self, tracked: TrackedState, live: list[Any], *, only: str | None = None) -> Any:
        """Return the saved state. On another number of ranks, every rank gets rank 0's."""
        if not self._has_new_world:
            return files.Reader(self._folder).state(self._exchange.rank, live, only=only)
        division = None if only else Division(tracked.flat_layouts(), self._exchange)
        return files.Reader(self._folder).state(0, live, only=only, division=division)

    def restore(self, tracked: TrackedState, live: list[Any], ignore: list[str]) -> dict[str, Any]:
        """Load the checkpoint into `tracked`, keep the fork's changes, and return the loop's state."""

        def is_ignored(path: str) -> bool:
            return bool(matching_pattern(ignore, path, is_weight=True))

        own, self._seed = json.loads(tracked.built), torch.initial_seed()
        try:
            saved = self.read(tracked, live)
            parents = json.loads(saved["built"]) if saved.get("built") else None
            is_new_seed = self._fork.has_new_seed or bool(parents and parents["seed"] != own["seed"])
            # On other ranks than the parent's, only rank 0 has its like to compare with.
            self.is_reseeded = self._has_new_world or any(self._exchange.gather(is_new_seed))
            if self._has_new_world:
                self._check_ranks_were_alike(tracked)
            if parents:
                is_redrawn = self.is_reseeded or any(
                    self._exchange.gather(parents["device"] != own["device"])
                )
                self._check_initial_tensors(_differing(parents, own, is_redrawn=is_redrawn), is_ignored)
            generators = generator_states(tracked.device), [each.get_state() for each in tracked.generators()]
            with nullcontext() if parents else checking_overrides_survive(self._fork.changed, tracked):
                tracked.restore(saved, is_fork=True)
                old = parents["settings"] if parents else self._guessed_settings(own["settings"])
                changes = tracked.settings.reapply(old, is_ignored)
        except (RuntimeError, ValueError, KeyError) as error:
            raise not_restored_error(
                " ".join(f"it does not fit. {error}".split())[:600].rstrip(".")
            ) from None
        if changes:
            self.note("settings", f"at step {self.step}, {_listed(changes, '; ')}.")
        if self.is_reseeded:
            self._reseed(tracked, *generators)
        loop: dict[str, Any] = saved["loop"]
        return loop | {"leave_at": None} if loop["leave_at"] == self.step else loop

    def _guessed_settings(self, built: dict[str, Any]) -> dict[str, Any]:
        """An older checkpoint does not say how its objects were built, so the config's old values stand in."""
        olds = {repr(new): old for old, new in self._fork.changed.values() if isinstance(new, float)}
        guessed: dict[str, Any] = map_leaves(lambda _, leaf: olds.get(repr(leaf), leaf), built)
        return guessed

    def _check_initial_tensors(self, differing: list[str], is_ignored: Any) -> None:
        names = [name for name in differing if not is_ignored(name)]
        if not (names := next(filter(None, self._exchange.gather(names[:_MAX_LISTED])), [])):
            return
        text = f"the fork builds {_listed(names)} with other values than its parent did"
        if self._fork.changed and not self._fork.has_new_code:
            raise BadInput(
                f"The checkpoint would undo a change: {text}, and the checkpoint replaces them. Leave out the "
                f"override that does so ({_listed(list(self._fork.changed))}), or keep the checkpoint's values with "
                f"job.verify.ignore=[{names[0].partition('/')[0]}]."
            )
        self.note("initial", f"{text}. The checkpoint replaces them.", is_warning=True)

    def _check_ranks_were_alike(self, tracked: TrackedState) -> None:
        """Refuse weights and optimizer state that the parent's ranks had split among themselves by hand."""
        ranks = range(1 + self._exchange.rank, self._old_world_size, self._exchange.world_size)
        own = {path for rank in ranks for path in files.Reader(self._folder).tensors_of_its_own(rank)}
        own = {path for path in own if not path.startswith(f"tracked/{tracked.uncompared}/")}
        trained = sorted(filter(tracked.is_trained, own))
        found = self._exchange.gather([trained[:1], sorted(own)[:_MAX_LISTED]])
        for path in (path for paths, _ in found for path in paths):
            raise not_restored_error(
                f"each of its {self._old_world_size} ranks has its own {path.removeprefix('tracked/')}, which is "
                "neither replicated nor sharded by FSDP or ZeRO. Keep the number of ranks"
            )
        names = sorted({path.removeprefix("tracked/") for _, paths in found for path in paths})
        text = f"{self._exchange.world_size} rank(s) load the checkpoint of {self._old_world_size}."
        differed = f", such as {_listed(names)}" if names else ""
        self.note("world", f"{text} What a rank had of its own{differed}, all now have from rank 0.")

    def _reseed(self, tracked: TrackedState, states: dict[str, Any], own_states: list[torch.Tensor]) -> None:
        """Seed from what the code has set, so that ranks draw alike or apart as it meant them to.

        The step is mixed in, or the fork would draw the parent's first batches again.
        """
        set_generator_states(states, tracked.device)
        random.seed(derive_seed(random.getrandbits(64), self.step))
        np.random.seed(derive_seed(int(np.random.randint(2**31)), self.step))
        for generator, state in zip(tracked.generators(), own_states, strict=True):
            generator.set_state(state)
        on_gpu = (
            [torch.cuda.default_generators[tracked.device.index]] if tracked.device.type == "cuda" else []
        )
        for generator in (torch.default_generator, *on_gpu, *tracked.generators()):
            generator.manual_seed(derive_seed(generator.initial_seed(), self.step))
        what = "number of ranks" if self._has_new_world else "seed"
        self.note(
            "generators", f"the {what} is new, so the random generators are seeded anew, and not restored."
        )

    def seed_of(self, source: BatchSource) -> int:
        """Return the seed that `source` would have had at step 0, which keeps the shuffle if the seed is the same."""
        with preserving_generators():
            torch.default_generator.manual_seed(self._seed)
            return source.base_seed()

    def keeps_data(self, old_length: int | None, length: int | None) -> bool:
        """Whether a loader may go on just where the parent's stood."""
        return old_length == length and not self._has_new_world and not self._fork.has_new_seed

    def position(self, num_taken: int, old_length: int | None, length: int | None, multiple: int = 1) -> int:
        """Return where to go on in an epoch that had `old_length` batches on a rank, and now has `length`."""
        if length is not None and old_length is None:
            old_length = length * self._exchange.world_size // self._old_world_size
        if not num_taken or (old_length == length and not self._has_new_world):
            return num_taken
        if not length or not old_length:
            self.note("data", f"the loader has no length, so each rank skips {num_taken} batches, as before.")
            return num_taken
        scaled = num_taken * length // old_length // multiple * multiple
        text = f"the parent had read {num_taken} of the epoch's {old_length} batches"
        self.note("data", f"{text}, so the fork goes on after {scaled} of its {length}.")
        return scaled

    def note(self, topic: str, text: str, *, is_warning: bool = False) -> None:
        """Tell the user, in a sentence that follows the element's name."""
        if self._exchange.rank == 0:
            run, element = self._attempt.run, self._attempt.element
            add_note(
                run, f"fork-{topic}-{element}", f"{element_label(element)}: {text}", is_warning=is_warning
            )


def _differing(parents: dict[str, Any], own: dict[str, Any], *, is_redrawn: bool) -> list[str]:
    """Name the initial tensors that differ. Those that are drawn anew must differ in scale, by more than chance."""
    if not is_redrawn:
        return [
            name for name, digest in own["tensors"].items() if parents["tensors"].get(name, digest) != digest
        ]

    def has_other_scale(norm: Any, size: int, old_norm: Any, old_size: int) -> bool:
        if size != old_size or not all(isinstance(each, float) for each in (norm, old_norm)):
            return False
        # A tensor that was not drawn, such as a bias of zeros, has a norm of 0 for sure.
        is_far = size >= _MIN_SAMPLE and abs(norm - old_norm) > _DEVIATIONS / math.sqrt(size) * min(
            norm, old_norm
        )
        return bool(is_far or bool(norm) != bool(old_norm))

    old = parents.get("scales", {})
    return [
        name for name, scale in own["scales"].items() if name in old and has_other_scale(*scale, *old[name])
    ]


def _listed(names: list[str], separator: str = ", ") -> str:
    return separator.join(names[:_MAX_LISTED]) + (f"{separator}and more" if len(names) > _MAX_LISTED else "")


@contextmanager
def checking_overrides_survive(changed: dict[str, list[Any]], tracked: TrackedState) -> Iterator[None]:
    """Raise BadInput if the restore inside the block sets an overridden value back.

    `changed` has the old and the new value of each overridden key.
    """
    before = _plain_values(tracked) if changed else {}
    yield
    after = _plain_values(tracked) if changed else {}
    for key, (old, new) in changed.items():
        for path, built in before.items():
            if path in after and _was_undone(old, new, built, after[path]):
                raise BadInput(
                    f"{key}={new} would have no effect: the checkpoint sets {path} from {built} back to "
                    f"{after[path]}. Leave out that override, or start at step 0."
                )


def _plain_values(tracked: TrackedState) -> dict[str, Any]:
    found = leaves(tracked.compared_states() | {"rt.state": tracked.values()})
    return {path: leaf for path, leaf in found.items() if isinstance(leaf, int | float | str)}


def _was_undone(old: Any, new: Any, built: Any, restored: Any) -> bool:
    if (built, restored) == (new, old):
        return True
    # The code may have scaled the value, as by the number of ranks.
    are_numbers = all(isinstance(each, float) and each for each in (old, new, built, restored))
    return are_numbers and math.isclose(built / restored, new / old)
