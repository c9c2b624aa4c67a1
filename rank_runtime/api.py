"""The functions behind `rt`. They also work under plain `python` and `torchrun`, where nothing is saved."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel

from rank_runtime.capture.checkpoints.files import Reader
from rank_runtime.capture.data.recorded import RecordedLoader
from rank_runtime.distributed.data_parallel import wrap
from rank_runtime.frameworks.accelerate import track_accelerator
from rank_runtime.loop.batches import Epochs
from rank_runtime.loop.loop import Loop
from rank_runtime.loop.rank import Context, current_rank
from rank_runtime.tracking import telemetry

T = TypeVar("T")


def context() -> Context:
    """Return this rank's number, device, config and folders."""
    return current_rank().context


def data_parallel(model: torch.nn.Module, **options: Any) -> DistributedDataParallel:
    """Wrap `model` in a DDP whose sums do not depend on the step at which it was started.

    `options` are `DistributedDataParallel`'s own. Call it on every rank, with the model on `context().device`.
    """
    rank = current_rank()
    with telemetry.span("model_initialization"):
        return wrap(model, rank.context.device, options, rank.behaviour)


def track(**objects: Any) -> None:
    """Save and restore these with every checkpoint. Call it before the loop, with the same names on all ranks.

    Each needs `state_dict()` and `load_state_dict()`, or is a `torch.Generator`.
    """
    current_rank().tracked.add(objects)


def state(**initial: Any) -> SimpleNamespace:
    """Return an object whose attributes are saved with every checkpoint, and restored when the loop starts."""
    return current_rank().tracked.add_values(initial)


def steps(num_steps: int) -> Iterator[int]:
    """Restore the newest checkpoint, then yield the rest of `range(num_steps)`. Every rank must run it."""
    items = _new_loop().over_steps(num_steps)
    return _SizedIterator(items, max(0, num_steps)) if isinstance(num_steps, int) else items


def batches(loader: Iterable[T], epochs: int = 1) -> Iterator[tuple[int, int, T]]:
    """Like `steps`, but yields `(epoch, step, batch)`; `step` keeps counting across epochs.

    It sets the sampler's epoch and seeds the shuffle and every batch, so that a resumed epoch goes on with
    the batches, and the random augmentation, that an unbroken one would have had.
    """
    rank = current_rank()
    with telemetry.span("data_loader_initialization"):
        scope, beat = rank.tracked.reachable.scope, rank.heartbeat_writer.beat
        source = Epochs(
            loader,
            epochs,
            rank.context.rank,
            rank.behaviour,
            rank.context.device,
            lambda each: RecordedLoader(each, scope, rank.context.device, beat),
        )
        items = _new_loop().over_batches(source)
        return items if source.num_steps is None else _SizedIterator(items, source.num_steps)


def _new_loop() -> Loop:
    rank = current_rank()
    if rank.behaviour.adapts_frameworks:
        track_accelerator(rank.tracked)
    return rank.new_loop()


class _SizedIterator(Iterator[T]):
    """A loop that tells a progress bar its total number of steps."""

    def __init__(self, items: Generator[T], length: int) -> None:
        self._items, self._length = items, length
        self.close = items.close

    def __next__(self) -> T:
        return next(self._items)

    def __len__(self) -> int:
        return self._length


def log(values: dict[str, Any] | None = None, /, *, step: int | None = None, **named: Any) -> None:
    """Record numbers or one-element tensors at the current step, without waiting for the GPU.

    Code that owns its loop passes `step`. Names such as "val/loss" go in the mapping.
    """
    current_rank().log(values | named if values else named, step)


def stop() -> None:
    """End the loop on all ranks at one step.

    That is the current step if every rank calls this during it. If only some do, it is the next step,
    since the others may have begun that already.
    """
    loop = current_rank().loop
    if loop is None or current_rank().has_frameworks_loop:
        raise RuntimeError("rt.stop() ends an rt.steps or rt.batches loop, and none has begun")
    loop.stop()


def load_checkpoint(folder: str | Path) -> dict[str, Any]:
    """Return the tracked state in a checkpoint's folder, by name, on the CPU. Frozen and sharded tensors are whole."""
    return Reader(Path(folder)).whole()


def heartbeat() -> None:
    """Tell the supervisor that a long piece of work, such as an evaluation, has not stalled."""
    current_rank().heartbeat_writer.beat()


def span(name: str, /, **metrics: Any) -> AbstractContextManager[object]:
    """Time a block, as in `with rt.span("validation_loop"):`. It does nothing unless telemetry is on."""
    return telemetry.span(name, **metrics)
