"""Graph-parallel groups: consecutive ranks share a graph, and ranks at the same place in theirs share data."""

import torch.distributed as dist


def make_groups(size: int | None) -> tuple[dist.ProcessGroup | None, dist.ProcessGroup | None]:
    """This rank's graph group and its data group. Every rank must call it."""
    if size is None:
        return None, None
    ranks = range(dist.get_world_size())
    graph, _ = dist.new_subgroups_by_enumeration(
        [list(ranks[first : first + size]) for first in ranks[::size]]
    )
    data, _ = dist.new_subgroups_by_enumeration([list(ranks[first::size]) for first in range(size)])
    return graph, data
