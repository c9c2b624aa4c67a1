"""The JSON collectives between ranks."""

import weakref

import pytest
import torch.distributed as dist

from rank_runtime.distributed.exchange import Exchange


@pytest.fixture
def exchange():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield Exchange(dist.group.WORLD)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("call", "collective", "answer"),
    [("all_reduce_max", "all_reduce", [7]), ("gather", "all_gather", [7]), ("broadcast", "broadcast", 7)],
)
def test_the_last_tensors_are_not_left_for_gloos_thread_to_free(
    exchange, monkeypatch, call, collective, answer
):
    """If that thread frees one while Python shuts down, a rank that has finished aborts."""
    sent, real = [], getattr(dist, collective)

    def watched(tensors, *arguments, **options):
        sent.append(weakref.ref(tensors[0] if isinstance(tensors, list) else tensors))
        return real(tensors, *arguments, **options)

    monkeypatch.setattr(dist, collective, watched)

    assert getattr(exchange, call)(7) == answer
    for _ in range(10):  # Gloo's threads move on to other work.
        dist.barrier()
    assert {tensor() is not None for tensor in sent} == {True}
