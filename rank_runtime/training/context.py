"""What `rt.context()` returns."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from omegaconf import DictConfig

from rank_runtime.s3.store import JobStore


@dataclass(frozen=True)
class Context:
    run_id: str
    element: int
    """0 in the reducer."""
    attempt: int
    rank: int
    local_rank: int
    world_size: int
    device: torch.device
    rank_seed: int
    """Made from `job.seed` and the rank, so it is the same in every element and every attempt."""
    results_dir: Path
    """Shared by the elements and the reducer."""
    config: DictConfig
    store: JobStore | None
    """None without `job.store.url`."""
    graph_group: dist.ProcessGroup | None = None
    """With `job.graph_parallel_group_size`: the consecutive ranks that share a graph."""
    data_group: dist.ProcessGroup | None = None
    """And the ranks at the same place in their graph groups."""
