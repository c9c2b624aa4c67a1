"""The saving and loading of sharded tensors, such as FSDP's, through `torch.distributed.checkpoint`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist

from rank_runtime.training.tensor_access import is_sharded
from rank_runtime.training.trees import MARK


def is_written_by_another_rank(tensor: Any) -> bool:
    """Return whether a lower rank holds the same shard, as with HSDP, or this rank holds none."""
    if not is_sharded(tensor):
        return False
    place = tensor.device_mesh.get_coordinate()
    return place is None or any(
        index and placement.is_replicate() for index, placement in zip(place, tensor.placements, strict=True)
    )


def _layout(tensor: Any) -> str:
    return f"{tuple(tensor.shape)} {tensor.placements} over {tuple(tensor.device_mesh.shape)}"


def marker(tensor: Any) -> dict[str, Any]:
    """Return the placeholder that stands for a sharded tensor in the rank's own file."""
    return {MARK: "sharded", "layout": _layout(tensor), "dtype": tensor.dtype}


@dataclass(frozen=True)
class Shard:
    """A rank's piece of a tensor."""

    meta_tensor: Any
    """A DTensor with no memory, which says where in the whole the piece belongs."""
    data: torch.Tensor

    @classmethod
    def of(cls, tensor: Any, data: torch.Tensor) -> Self:
        from torch.distributed.tensor import DTensor

        empty = torch.empty_like(data, device="meta")
        place = {"shape": tensor.shape, "stride": tensor.stride()}
        return cls(DTensor.from_local(empty, tensor.device_mesh, tensor.placements, **place), data)


def save(
    shards: dict[str, Shard], folder: Path, group: dist.ProcessGroup | None, *, are_staged: bool
) -> None:
    """Write this rank's shards. All ranks call it. Shards that are not staged are copied to the host one at a time."""
    import torch.distributed.checkpoint as dcp

    class Planner(dcp.DefaultSavePlanner):
        last_copy: torch.Tensor | None = None

        def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
            data = shards[write_item.index.fqn].data
            if are_staged:
                return data
            # The writer asks for one tensor at a time, but holds on to them all until its file is closed.
            if self.last_copy is not None:
                self.last_copy.untyped_storage().resize_(0)
            self.last_copy = data.to("cpu", copy=True)
            return self.last_copy

    # Copying ahead would call CUDA from the writing thread, even for tensors that are on the host.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    meta_tensors = {path: shard.meta_tensor for path, shard in shards.items()}
    try:
        dcp.save(meta_tensors, storage_writer=writer, planner=Planner(), process_group=group)
    except dcp.CheckpointException as error:
        raise OSError(str(next(iter(error.failures.values()))[0])) from error


def load(
    markers: dict[str, Any], live: Iterable[Any], folder: Path, group: dist.ProcessGroup | None
) -> dict[str, Any]:
    """Return the sharded tensors that `markers` stand for, by path. All ranks call it.

    A fresh optimizer has no state to load into, so each tensor is created like a `live` one with the same layout.
    """
    import torch.distributed.checkpoint as dcp

    examples = {_layout(tensor): tensor for tensor in live if is_sharded(tensor)}
    tensors = {}
    for path, each in markers.items():
        if each["layout"] not in examples:
            raise RuntimeError(f"{path} was saved as {each['layout']}, and no tracked tensor is sharded so")
        tensors[path] = torch.empty_like(examples[each["layout"]].detach(), dtype=each["dtype"])
    dcp.load(tensors, checkpoint_id=folder, process_group=group)
    return tensors
