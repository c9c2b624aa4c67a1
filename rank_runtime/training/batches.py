"""Resumable epochs over a data loader, for `rt.batches`.

Each batch depends only on the seed, the epoch and its position, and not on what was loaded before it.
"""

import itertools
import multiprocessing
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from rank_runtime.training.interruption import ignore_signals_except_from_parent
from rank_runtime.training.randomness import (
    derive_seed,
    generator_states,
    preserving_generators,
    seed_cpu_generators,
    set_generator_states,
)

T = TypeVar("T")
_END: Any = object()


class Epochs(Generic[T]):
    """The batches of several epochs over a loader. It can start at any saved position."""

    def __init__(self, loader: Iterable[T], num_epochs: int, rank: int) -> None:
        if isinstance(loader, Iterator) and num_epochs > 1:
            raise TypeError("rt.batches got an iterator, which runs only once. Pass the loader itself.")
        self._source: _MapStyleSource | _IterableSource
        self.num_steps: int | None = None
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            self._source = _MapStyleSource(loader, rank)
            with suppress(TypeError):  # A sampler need not know its length.
                self.num_steps = num_epochs * len(loader)
        else:
            self._source = _IterableSource(loader, rank)
        self._num_epochs = num_epochs
        self._position: dict[str, Any] = {}
        self._batches: Iterator[T] | None = None
        self._next: T = _END

    @contextmanager
    def resumed(self, position: dict[str, Any]) -> Iterator[None]:
        """Start at `position`, which is empty or from a checkpoint, and keep it current for the next checkpoint."""
        self._position = position
        if not position:
            position.update(seed=self._source.base_seed(), epoch=0, num_taken=0)
        try:
            yield
        finally:
            self._batches = None
            self._source.close()

    def has_next(self) -> bool:
        """Load the next batch unless one is loaded already, and return whether there is one."""
        position = self._position
        while self._next is _END and position["epoch"] < self._num_epochs:
            if self._batches is None:
                self._batches = self._source.epoch(position["seed"], position["epoch"], position["num_taken"])
            self._next = next(self._batches, _END)
            if self._next is _END:
                self._batches = None
                position.update(epoch=position["epoch"] + 1, num_taken=0)
        return self._next is not _END

    def take(self) -> tuple[int, T]:
        """Return the epoch and the batch that `has_next` has loaded, and advance the position."""
        batch, self._next = self._next, _END
        self._position["num_taken"] += 1
        return self._position["epoch"], batch


class _BatchSource:
    """The base of both ways to read a loader. It sets the epoch and seeds the loader's generators."""

    def __init__(self, loader: Any, rank: int) -> None:
        self._loader = loader
        self._rank = rank
        batch_sampler = getattr(loader, "batch_sampler", None)
        parts = [loader, getattr(loader, "dataset", None), getattr(loader, "sampler", None), batch_sampler]
        self._parts: list[Any] = [*parts, getattr(batch_sampler, "sampler", None)]
        generators = (getattr(part, "generator", None) for part in self._parts)
        self._generators = [generator for generator in generators if isinstance(generator, torch.Generator)]

    def base_seed(self) -> int:
        """Return the seed that the user set last, so that ranks share a shuffle only if they would without Reprise."""
        return self._generators[0].initial_seed() if self._generators else torch.initial_seed()

    def _read(self, source: Iterable[T], seed: int, epoch: int, num_taken: int) -> Iterator[T]:
        """Yield the rest of an epoch. Its random draws neither depend on the training's nor disturb them."""
        with preserving_generators():
            for part in self._parts:
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
            for generator in self._generators:
                generator.manual_seed(derive_seed(seed, epoch))
            seed_cpu_generators(derive_seed(seed, epoch))
            items = itertools.islice(iter(source), num_taken, None)
            own_states = generator_states()
        while True:
            with preserving_generators():
                set_generator_states(own_states)
                item = next(items, _END)
                own_states = generator_states()
            if item is _END:
                return
            yield item

    def close(self) -> None:
        pass


class _MapStyleSource(_BatchSource):
    """Reads a DataLoader over a map-style dataset. Batches that were done are skipped without being loaded."""

    def __init__(self, loader: DataLoader[Any], rank: int) -> None:
        super().__init__(loader, rank)
        self._remaining = _RemainingBatches()
        self._seeded: DataLoader[Any] | None = DataLoader(
            _SeededBatches(loader),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._remaining,
            collate_fn=_identity,
            worker_init_fn=partial(_start_worker, loader.worker_init_fn),
            generator=torch.Generator(),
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
        order = enumerate(self._read(sampler, seed, epoch, num_taken), num_taken)
        self._remaining.batches = (
            (derive_seed(seed, self._rank, epoch, number), indices) for number, indices in order
        )
        self._seeded.generator.manual_seed(derive_seed(seed, self._rank, epoch))
        return iter(self._seeded)

    def close(self) -> None:
        self._seeded = None  # Persistent workers end with their loader.


class _IterableSource(_BatchSource):
    """Reads any other iterable. It cannot seek, so a resume reads the epoch again up to the saved position."""

    def __init__(self, loader: Any, rank: int) -> None:
        if getattr(loader, "persistent_workers", False):
            raise ValueError(
                "rt.batches cannot resume an IterableDataset with persistent_workers=True, "
                "whose workers carry state from epoch to epoch. Set it to False."
            )
        super().__init__(loader, rank)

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

    def __getitem__(self, seed_and_indices: tuple[int, Any]) -> Any:
        seed, indices = seed_and_indices
        with preserving_generators():
            seed_cpu_generators(seed)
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
