"""The object that `rt.context()` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from omegaconf import DictConfig

from rank_runtime.s3.store import JobStore


@dataclass(frozen=True)
class Context:
    """Everything that the user's code can know about the rank it runs in."""

    run_id: str
    element: int
    """The index in the run's array. It is 0 in the reducer."""
    attempt: int
    rank: int
    local_rank: int
    world_size: int
    device: torch.device
    rank_seed: int
    """It depends only on `job.seed` and the rank, so it is the same in every element and every attempt."""
    results_dir: Path
    """The folder for outputs, which all elements and the reducer share."""
    config: DictConfig
    store: JobStore | None
    """The job's S3 store, or None without `job.store.url`."""
    graph_group: dist.ProcessGroup | None = None
    """The consecutive ranks that share a graph, or None without `job.graph_parallel_group_size`."""
    data_group: dist.ProcessGroup | None = None
    """The ranks that have this rank's position in their graph groups, or None if there are no such groups."""
    elements: Sequence[int] = (0,)
    """The indices of the run's elements. A reducer should read these, since a run may have only some of a sweep's."""
