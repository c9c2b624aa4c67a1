"""An epoch loop that is entered at any place gives the batches of one that was never left."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, WeightedRandomSampler

from rank_runtime.capture.randomness import seed_cpu_generators
from rank_runtime.loop.batches import Epochs


def augmented(index):
    return torch.tensor([index, random.random(), np.random.rand(), torch.rand(1).item()])


class Indexed(Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return augmented(index)


class Streamed(IterableDataset):
    def __iter__(self):
        return map(augmented, random.sample(range(7), 7))


def expects_its_own_dataset(_worker):
    assert type(torch.utils.data.get_worker_info().dataset) is Indexed


class Unsized:
    def __iter__(self):
        return ([random.randrange(7)] for _ in range(4))


LOADERS = {
    "of unknown length": lambda: DataLoader(Indexed(), batch_sampler=Unsized(), num_workers=1),
    "shuffled": lambda: DataLoader(Indexed(), 2, shuffle=True),
    "workers": lambda: DataLoader(
        Indexed(), 2, shuffle=True, num_workers=2, worker_init_fn=expects_its_own_dataset
    ),
    "persistent": lambda: DataLoader(Indexed(), 2, shuffle=True, num_workers=2, persistent_workers=True),
    "generator": lambda: DataLoader(Indexed(), 2, shuffle=True, generator=torch.Generator().manual_seed(5)),
    "distributed": lambda: DataLoader(Indexed(), 1, sampler=DistributedSampler(Indexed(), 2, 1)),
    "weighted": lambda: DataLoader(Indexed(), 2, sampler=WeightedRandomSampler([1.0] * 7, 7)),
    "streamed": lambda: DataLoader(Streamed(), 2),
    "streamed by a worker": lambda: DataLoader(Streamed(), 2, num_workers=1),
}


def read(loader, position, rank=0):
    """Each batch, with the position that a checkpoint just before it would hold."""
    epochs, taken = Epochs(loader, 3, rank), []
    with epochs.resumed(position):
        while epochs.has_next():
            before = dict(position)
            epoch, batch = epochs.take()
            taken.append((before, epoch, batch.tolist()))
            torch.rand(1)  # The training draws too.
    return taken


@pytest.mark.parametrize("kind", LOADERS)
def test_every_place_resumes_exactly(kind):
    seed_cpu_generators(0)
    unbroken = read(LOADERS[kind](), {})

    assert [epoch for _, epoch, _ in unbroken] == [0] * 4 + [1] * 4 + [2] * 4
    orders = [
        [item[0] for _, each, batch in unbroken if each == epoch for item in batch] for epoch in range(3)
    ]
    assert orders[0] != orders[1] != orders[2]
    for step in (1, 4, 7, 11):
        seed_cpu_generators(step)
        assert read(LOADERS[kind](), dict(unbroken[step][0])) == unbroken[step:]


def test_workers_change_nothing_and_the_global_generator_is_left_alone():
    seed_cpu_generators(0)
    without = read(LOADERS["shuffled"](), {})
    after = torch.rand(1)
    seed_cpu_generators(0)
    assert read(LOADERS["workers"](), {}) == without
    seed_cpu_generators(0)
    assert [torch.rand(1) for _ in range(len(without) + 1)][-1] == after


def test_ranks_share_the_order_but_not_the_augmentation():
    seed_cpu_generators(0)
    (_, _, first), (_, _, second) = (read(LOADERS["shuffled"](), {}, rank)[0] for rank in (0, 1))

    assert [item[0] for item in first] == [item[0] for item in second]
    assert first != second


def test_what_cannot_be_resumed_is_refused():
    with pytest.raises(TypeError, match="runs only once"):
        Epochs(iter([1]), 2, 0)
    with pytest.raises(ValueError, match="persistent_workers"):
        Epochs(DataLoader(Streamed(), num_workers=1, persistent_workers=True), 2, 0)
