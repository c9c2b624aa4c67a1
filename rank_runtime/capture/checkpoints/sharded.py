"""The saving and loading of sharded tensors, such as FSDP's, through `torch.distributed.checkpoint`.

Its own collectives send pickles, so each rank uses it alone, and rank 0 joins their metadata into the usual file.
"""

import pickle
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch

from rank_runtime.capture.tensor_access import is_sharded
from rank_runtime.capture.trees import MARK
from rank_runtime.distributed.exchange import Exchange
from rank_runtime.record.files import write_atomically

METADATA = ".metadata"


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


def save(shards: dict[str, Shard], folder: Path, exchange: Exchange, *, are_staged: bool) -> None:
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

    class Writer(dcp.FileSystemWriter):
        def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
            """Name the files after this rank, which torch does not know."""
            super().set_up_storage_writer(is_coordinator, rank=exchange.rank, use_collectives=False)

    # Copying ahead would call CUDA from the writing thread, even for tensors that are on the host.
    writer = Writer(folder, per_thread_copy_ahead=0)
    meta_tensors = {path: shard.meta_tensor for path, shard in shards.items()}
    _hide_single_process_warning()
    problem = None
    try:
        dcp.save(meta_tensors, storage_writer=writer, planner=Planner(), no_dist=True, use_collectives=False)
    except Exception as error:  # The others must hear of it, or they would wait for this rank.
        problem = str(error)
    for problem_of_a_rank in filter(None, exchange.gather(problem)):
        raise OSError(problem_of_a_rank)
    if exchange.rank == 0:
        _join_metadata(folder, exchange.world_size)


def _join_metadata(folder: Path, world_size: int) -> None:
    import torch.distributed.checkpoint as dcp

    reader = dcp.FileSystemReader(folder)
    whole: Any = reader.read_metadata(rank=0)
    for rank in range(1, world_size):
        part: Any = reader.read_metadata(rank=rank)
        whole.storage_data |= part.storage_data
        whole.planner_data = (whole.planner_data or {}) | (part.planner_data or {})
        for path, tensor in part.state_dict_metadata.items():
            if whole.state_dict_metadata.setdefault(path, tensor) is not tensor:
                whole.state_dict_metadata[path].chunks += tensor.chunks
    write_atomically(folder / METADATA, pickle.dumps(whole))
    for rank in range(world_size):
        (folder / f"__{rank}{METADATA}").unlink()


@cache
def _hide_single_process_warning() -> None:
    warnings.filterwarnings("ignore", "torch.distributed is .*single process")


def load(markers: dict[str, Any], live: Iterable[Any], folder: Path) -> dict[str, Any]:
    """Return the sharded tensors that `markers` stand for, by path.

    A fresh optimizer has no state to load into, so each tensor is created like a `live` one with the same layout.
    """
    import torch.distributed.checkpoint as dcp

    examples = {_layout(tensor): tensor for tensor in live if is_sharded(tensor)}
    # A fork may have a mesh of another size.
    on_any_mesh = {layout.partition(" over ")[0]: tensor for layout, tensor in examples.items()}
    tensors = {}
    for path, each in markers.items():
        example = examples.get(each["layout"], on_any_mesh.get(each["layout"].partition(" over ")[0]))
        if example is None:
            raise RuntimeError(f"{path} was saved as {each['layout']}, and no tracked tensor is sharded so")
        tensors[path] = torch.empty_like(example.detach(), dtype=each["dtype"])
    _hide_single_process_warning()
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors
