"""The ways to read a data loader so that an epoch can start at any batch.

Each batch depends only on the seed, the epoch and its position, and not on what was loaded before it.
"""

import itertools
import multiprocessing
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
import wrapt
from torch.utils.data import DataLoader, IterableDataset

from rank_runtime.capture.data.regrouping import Regrouped, Regrouping
from rank_runtime.capture.randomness import (
    derive_seed,
    generator_states,
    preserving_generators,
    seed_generators,
    set_generator_states,
)
from rank_runtime.distributed.exchange import Exchange
from rank_runtime.hooks.child_processes import ignore_signals_except_from_parent

T = TypeVar("T")
_END: Any = object()


def source_for(
    loader: Any, rank: int, *, sets_epoch: bool = True, calls_own_iter: bool = True
) -> "BatchSource":
    """Return the fastest source that gives the loader's own batches."""
    if is_map_style(loader) and (not calls_own_iter or type(loader).__iter__ is DataLoader.__iter__):
        return _MapStyleSource(loader, rank, sets_epoch)
    base = getattr(loader, "base_dataloader", None)
    is_prepared = (
        type(loader).__name__ == "DataLoaderShard" and type(base) is DataLoader and not loader.skip_batches
    )
    return (_PreparedSource if is_prepared and is_map_style(base) else _ReplayedSource)(
        loader, rank, sets_epoch
    )


def is_map_style(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


class BatchSource(ABC):
    """The base of all ways to read a loader.

    It seeds the loader's generators and, with `sets_epoch`, sets its epoch.
    """

    caveat: str | None = None
    """What may keep a resumed epoch from having the same batches."""
    device: torch.device | None = None
    """The GPU on which the loader may draw too."""
    regrouping: Regrouping | None = None
    """It holds for the epoch in which a fork has begun."""

    def __init__(self, loader: Any, rank: int, sets_epoch: bool, *more_parts: Any) -> None:
        self._sets_epoch = sets_epoch
        self._loader = loader
        self._rank = rank
        batch_sampler = getattr(loader, "batch_sampler", None)
        parts = [loader, getattr(loader, "dataset", None), getattr(loader, "sampler", None), batch_sampler]
        self._parts: list[Any] = [*parts, getattr(batch_sampler, "sampler", None), *more_parts]
        generators = (getattr(part, "generator", None) for part in self._parts)
        self._generators = [generator for generator in generators if isinstance(generator, torch.Generator)]

    @abstractmethod
    def epoch(self, seed: int, epoch: int, num_taken: int) -> Iterator[Any]:
        """Return the batches of an epoch that follow the first `num_taken`."""

    def base_seed(self) -> int:
        """Return the seed that the user set last, so that ranks share a shuffle only if they would without Reprise."""
        return self._generators[0].initial_seed() if self._generators else torch.initial_seed()

    def _read(self, source: Iterable[T], seed: int, epoch: int, num_taken: int) -> Iterator[T]:
        """Yield the rest of an epoch. Its random draws neither depend on the training's nor disturb them."""
        with preserving_generators(self.device):
            for part in self._parts:
                if self._sets_epoch and hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
            for generator in self._generators:
                generator.manual_seed(derive_seed(seed, epoch))
            seed_generators(derive_seed(seed, epoch), self.device)
            items = itertools.islice(iter(source), num_taken, None)
            own_states = generator_states(self.device)
        while True:
            with preserving_generators(self.device):
                set_generator_states(own_states, self.device)
                item = next(items, _END)
                own_states = generator_states(self.device)
            if item is _END:
                return
            yield item

    def close(self) -> None:  # noqa: B027
        """End the worker processes that this source started. By default it has none."""


class _MapStyleSource(BatchSource):
    """Reads a DataLoader over a map-style dataset. Batches that were done are skipped without being loaded."""

    def __init__(self, loader: DataLoader[Any], rank: int, sets_epoch: bool, *more_parts: Any) -> None:
        super().__init__(loader, rank, sets_epoch, *more_parts)
        self._remaining = _RemainingBatches()
        self._seeded: DataLoader[Any] | None = DataLoader(
            _SeededBatches(loader),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._remaining,
            collate_fn=_identity,
            worker_init_fn=partial(_start_worker, loader.worker_init_fn),
            generator=torch.Generator(torch.get_default_device()),
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )

    def epoch(self, seed: int, epoch: int, num_taken: int) -> Iterator[Any]:
        assert self._seeded is not None
        loader = self._loader
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        sampler = Regrouped(sampler, self.regrouping) if self.regrouping else sampler
        order = enumerate(self._read(sampler, seed, epoch, num_taken), num_taken)
        self._remaining.batches = (
            (derive_seed(seed, self._rank, epoch, number), indices) for number, indices in order
        )
        self._seeded.dataset.device = None if self._seeded.num_workers else self.device  # type: ignore[attr-defined]
        self._seeded.generator.manual_seed(derive_seed(seed, self._rank, epoch))
        return iter(self._seeded)

    def close(self) -> None:
        self._seeded = None  # Persistent workers end with their loader.


class _PreparedSource(_MapStyleSource):
    """Reads a loader that accelerate has prepared. That still moves each batch to the device and marks the last one."""

    def __init__(self, loader: Any, rank: int, sets_epoch: bool) -> None:
        self._prepared = loader
        unsharded = getattr(loader.batch_sampler, "batch_sampler", None)
        super().__init__(
            loader.base_dataloader, rank, sets_epoch, unsharded, getattr(unsharded, "sampler", None)
        )

    def base_seed(self) -> int:
        # Each rank takes its share of one shuffle, so all need rank 0's seed.
        return int(Exchange.on_new_group().broadcast(super().base_seed()))

    def epoch(self, seed: int, epoch: int, num_taken: int) -> Iterator[Any]:
        self._prepared.set_epoch(epoch)
        self._prepared.base_dataloader = _WithBatches(self._loader, super().epoch(seed, epoch, num_taken))
        try:
            with preserving_generators():  # It may copy rank 0's generators to the other ranks as it starts.
                first = list(itertools.islice(batches := iter(self._prepared), 1))
        finally:
            self._prepared.base_dataloader = self._loader
        return itertools.chain(first, batches)


class _WithBatches(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A loader that gives the batches of an iterator in place of its own."""

    def __init__(self, loader: Any, batches: Iterator[Any]) -> None:
        super().__init__(loader)
        self._self_batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._self_batches


class _ReplayedSource(BatchSource):
    """Reads any other iterable. A resume reads the epoch again up to the saved position."""

    def __init__(self, loader: Any, rank: int, sets_epoch: bool) -> None:
        super().__init__(loader, rank, sets_epoch)
        if getattr(loader, "persistent_workers", False):
            self.caveat = (
                "the loader has persistent_workers=True, and its workers carry state from epoch to epoch"
            )

    def epoch(self, seed: int, epoch: int, num_taken: int) -> Iterator[Any]:
        return self._read(self._loader, seed, epoch, num_taken)


class _RemainingBatches:
    """A sampler that yields the seed and the indices of each batch that is left in this epoch."""

    batches: Iterator[tuple[int, Any]]

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self.batches


class _SeededBatches:
    """A dataset whose items are whole batches, each loaded under its own seed by whichever worker."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self._collate: Any = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self.device: torch.device | None = None

    def __getitem__(self, seed_and_indices: tuple[int, Any]) -> Any:
        seed, indices = seed_and_indices
        with preserving_generators(self.device):
            seed_generators(seed, self.device)
            if not self._is_batched:
                return self._collate(self.dataset[indices])
            if fetch_all := getattr(self.dataset, "__getitems__", None):
                return self._collate(fetch_all(indices))
            return self._collate([self.dataset[index] for index in indices])


def _identity(batch: T) -> T:
    return batch


def _start_worker(users_function: Callable[[int], None] | None, worker_id: int) -> None:
    if (
        signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
        and multiprocessing.parent_process()
    ):
        ignore_signals_except_from_parent()  # A spawned worker has missed the at-fork hook.
    info: Any = torch.utils.data.get_worker_info()
    # The user's code expects its own dataset here, not our wrapper. WorkerInfo forbids plain assignment.
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users_function:
        users_function(worker_id)
