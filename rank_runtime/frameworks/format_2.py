"""What a Trainer needs to go on from a checkpoint of format 2, and to give the bits of a run of that format."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from rank_runtime.capture.data.recorded import Proxy
from rank_runtime.capture.data.seeded import BatchSource
from rank_runtime.capture.randomness import derive_seed


class SeededLoader:
    """Stands in for a `RecordedLoader`. Its batches are seeded, as those of `rt.batches` are."""

    last_batch = None

    def __init__(
        self, loader: Any, source: BatchSource, index: int, seeds: dict[int, int], epoch: Callable[[], int]
    ) -> None:
        self.loader, self.proxy, self._source = loader, Proxy(loader, self._open), source
        self._index, self._seeds, self._epoch = index, seeds, epoch
        self._num_to_skip = self._cycle = 0
        self.caveat = self._source.caveat

    def _open(self) -> Iterator[Any]:
        length = 0
        with suppress(TypeError, NotImplementedError):
            length = len(self.loader)
        skipped = min(self._num_to_skip, length or self._num_to_skip)
        cycle, self._cycle, self._num_to_skip = (
            self._cycle,
            self._cycle + bool(length),
            self._num_to_skip - skipped,
        )
        yield from itertools.repeat(None, skipped)
        if self._index not in self._seeds:
            self._seeds[self._index] = self._source.base_seed()
        yield from self._source.epoch(
            derive_seed(self._seeds[self._index], self._index, cycle), self._epoch(), skipped
        )

    def end_epoch(self) -> None:
        self._cycle = 0

    def state(self, **_: Any) -> None:
        return None

    def skip(self, count: int, *_: Any, **__: Any) -> None:
        self._num_to_skip, self._cycle = count, 0


def give_own_generator(loader: Any) -> None:
    """Keep a validation loader with persistent workers from drawing on the global generator."""
    if getattr(loader, "persistent_workers", False) and getattr(loader, "generator", True) is None:
        loader.generator = torch.Generator().manual_seed(torch.initial_seed())


def load_module_state(saved: dict[str, Any], model: torch.nn.Module, wrapper: object) -> None:
    """Restore what that format has of a model in place of the walk."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(saved["is_trainable"].get(name, parameter.requires_grad))
    for name, metric in model.named_modules():
        if own := saved["metrics"].get(name):
            vars(metric).update(own["state"], _update_count=own["update_count"])
    if isinstance(wrapper, DistributedDataParallel):
        wrapper.require_forward_param_sync = saved["syncs_buffers"]
