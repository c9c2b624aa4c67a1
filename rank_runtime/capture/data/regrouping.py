"""Going on in an epoch with another number of ranks or another batch size, with no sample skipped or repeated.

That is possible where all ranks take turns at one order of the samples, which does not depend on their number.
"""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler

Regrouping = tuple[int, int]
"""How many of the epoch's samples the parent has used, and as how many batches that counts."""


@dataclass(frozen=True)
class _Turns:
    batch_size: int
    rank: int = 0
    world_size: int = 1
    are_by_sample: bool = False

    def place(self, batch: int, index: int) -> int:
        inside = (
            index * self.world_size + self.rank if self.are_by_sample else self.rank * self.batch_size + index
        )
        return batch * self.batch_size * self.world_size + inside


def _turns_of(batches: Any) -> _Turns | None:
    if type(batches).__name__ == "BatchSamplerShard" and batches.batch_size:  # That is Accelerate's.
        size = batches.batch_size // (batches.num_processes if batches.split_batches else 1)
        return _Turns(size, batches.process_index, batches.num_processes)
    if type(batches) is not BatchSampler:
        return None
    if isinstance(sampler := batches.sampler, DistributedSampler):
        return _Turns(batches.batch_size, sampler.rank, sampler.num_replicas, are_by_sample=True)
    return _Turns(batches.batch_size)


def samples_in_a_batch(loader: Any) -> int | None:
    """Return how many all ranks take together, or None if that is not known."""
    turns = _turns_of(getattr(loader, "batch_sampler", None))
    return turns.batch_size * turns.world_size if turns else None


def plan_regrouping(loader: Any, num_samples: int | None, count: int) -> Regrouping | None:
    """`count` batches are to be passed over. There is no plan if that is just right, or too far off to make up for."""
    if not (num_samples and (size := samples_in_a_batch(loader))):
        return None
    slack = max(2, (operator.length_hint(loader) - count) / 4)
    return (num_samples, count) if 0 < abs(num_samples / size - count) <= slack else None


@dataclass(frozen=True)
class Regrouped(Iterable[list[Any]]):
    """As many batches as the sampler has. Those after the count share the unused samples evenly."""

    batches: Any
    plan: Regrouping

    def __iter__(self) -> Iterator[list[Any]]:
        (num_samples, count), turns, batches = self.plan, _turns_of(self.batches), list(self.batches)
        assert turns is not None
        yield from batches[:count]
        unused = [
            sample
            for number, batch in enumerate(batches)
            for index, sample in enumerate(batch)
            if turns.place(number, index) >= num_samples
        ]
        for part in np.array_split(range(len(unused)), len(batches) - count) if batches[count:] else ():
            # Each rank must take a step, so in the very last one it may have to repeat a sample.
            yield [unused[index] for index in part] or batches[-1][-1:]
