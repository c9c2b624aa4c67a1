"""Resumable epochs over a data loader, for `rt.batches`."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import torch

from rank_runtime.capture.checkpoints.fork_start import ForkStart
from rank_runtime.capture.data.recorded import Proxy, RecordedLoader
from rank_runtime.capture.data.regrouping import plan_regrouping, samples_in_a_batch
from rank_runtime.capture.data.seeded import BatchSource, is_map_style, source_for
from rank_runtime.capture.data.streams import keeper_of
from rank_runtime.record.versions import Behaviour

T = TypeVar("T")
_END: Any = object()


class _SeekingSource(BatchSource):
    """Reads a loader that has a `state_dict`, or whose stream has one."""

    def __init__(self, loader: Any, rank: int, recorded: RecordedLoader) -> None:
        super().__init__(loader, rank, sets_epoch=True)
        self.recorded = recorded
        self.saved: dict[str, Any] | None = None

    def epoch(self, seed: int, epoch: int, num_taken: int) -> Iterator[Any]:
        saved, self.saved = self.saved, None
        if not (saved and num_taken):
            return self._read(Proxy(self._loader, self.recorded.begin), seed, epoch, num_taken)

        def go_on() -> Iterator[Any]:
            rest = self.recorded.go_on(saved)
            # A boundary comes after its step's batch has been loaded.
            return itertools.chain([self.recorded.last_batch] * (saved["num_taken"] - num_taken), rest)

        return self._read(Proxy(self._loader, go_on), seed, epoch, 0)


class Epochs(Generic[T]):
    """The batches of several epochs over a loader. It can start at any saved position."""

    def __init__(
        self,
        loader: Iterable[T],
        num_epochs: int,
        rank: int,
        behaviour: Behaviour = Behaviour(),  # noqa: B008
        device: torch.device | None = None,
        record: Callable[[Any], RecordedLoader] | None = None,
    ) -> None:
        calls_own_iter = behaviour.calls_loaders_own_iter
        if isinstance(loader, Iterator) and num_epochs > 1:
            raise TypeError("rt.batches got an iterator, which runs only once. Pass the loader itself.")
        if getattr(loader, "persistent_workers", False) and not is_map_style(loader):
            raise ValueError(
                "rt.batches cannot resume an IterableDataset with persistent_workers=True, "
                "whose workers carry state from epoch to epoch. Set it to False."
            )
        self._source = source_for(loader, rank, calls_own_iter=calls_own_iter)
        self.caveat = self._source.caveat
        is_own = not hasattr(loader, "base_dataloader") and not self.caveat
        if record and calls_own_iter and is_own and keeper_of(loader) is not None:
            self._source = _SeekingSource(loader, rank, record(loader))
        self._source.device = device if behaviour.seeds_batches_on_gpu else None
        self._length: int | None = None
        with suppress(TypeError):  # A sampler need not know its length.
            self._length = len(loader) if is_map_style(loader) else None  # type: ignore[arg-type]
        self.num_steps = None if self._length is None else num_epochs * self._length
        self._loader, self._num_epochs = loader, num_epochs
        self._position: dict[str, Any] = {}
        self._batches: Iterator[T] | None = None
        self._next: T = _END
        self.last: T = _END

    @contextmanager
    def resumed(self, position: dict[str, Any], fork: ForkStart | None = None) -> Iterator[None]:
        """Start at `position`, which is empty or from a checkpoint, and keep it current for the next checkpoint."""
        self._position = position
        if not position:
            position.update(seed=self._source.base_seed(), epoch=0, num_taken=0)
        elif fork:
            position["stream"] = (
                position.get("stream") if fork.keeps_data(position.get("length"), self._length) else None
            )
            num_samples = position["num_taken"] * (position.get("samples_in_a_batch") or 0)
            is_moved = not fork.keeps_data(position.get("length"), self._length)
            position["num_taken"] = fork.position(position["num_taken"], position.get("length"), self._length)
            if is_moved:
                position["regrouping"] = plan_regrouping(self._loader, num_samples, position["num_taken"])
            position["seed"] = fork.seed_of(self._source) if fork.is_reseeded else position["seed"]
        position["length"], stream = self._length, position.pop("stream", None)
        position["samples_in_a_batch"] = samples_in_a_batch(self._loader)
        if isinstance(self._source, _SeekingSource):
            self._source.saved = stream
        try:
            yield
        finally:
            self._batches = None
            self._source.close()

    def stream_state(self) -> dict[str, Any] | None:
        return self._source.recorded.state() if isinstance(self._source, _SeekingSource) else None

    def has_next(self) -> bool:
        """Load the next batch unless one is loaded already, and return whether there is one."""
        position = self._position
        while self._next is _END and position["epoch"] < self._num_epochs:
            if self._batches is None:
                self._source.regrouping = position.get("regrouping")
                self._batches = self._source.epoch(position["seed"], position["epoch"], position["num_taken"])
            self._next = next(self._batches, _END)
            if self._next is _END:
                self._batches = None
                position.update(epoch=position["epoch"] + 1, num_taken=0, regrouping=None)
        return self._next is not _END

    def take(self) -> tuple[int, T]:
        """Return the epoch and the batch that `has_next` has loaded, and advance the position."""
        self.last, self._next = self._next, _END
        self._position["num_taken"] += 1
        return self._position["epoch"], self.last
