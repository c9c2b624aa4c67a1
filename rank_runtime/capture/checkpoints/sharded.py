"""Sharded tensors, such as FSDP's. A rank saves its piece as any other tensor, with a note of where that belongs."""

import json
import warnings
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from rank_runtime.capture.tensor_access import is_sharded, local_part
from rank_runtime.capture.trees import map_leaves
from rank_runtime.hooks.objects import instances_of

LAYOUTS = "layouts"
Layout = dict[str, Any]
Pieces = Callable[[str], list[tuple[Layout, torch.Tensor]]]
"""Returns each saving rank's piece of the tensor at a path."""


def with_local_pieces(state: dict[str, Any]) -> dict[str, Any]:
    """Return `state` with this rank's piece in place of each DTensor, and their layouts added to any that it has."""
    layouts = dict(state.get(LAYOUTS, {}))

    def take(path: str, leaf: Any) -> Any:
        if not is_sharded(leaf):
            return leaf
        layouts[path] = {
            "shape": leaf.shape,
            "stride": leaf.stride(),
            "offsets": _offsets_of(leaf),
            "placements": [_written(each) for each in leaf.placements],
            "mesh": [leaf.device_mesh.mesh_dim_names, leaf.device_mesh.shape],
        }
        return local_part(leaf)

    pieces: dict[str, Any] = map_leaves(take, state)
    return pieces | {LAYOUTS: json.dumps(layouts)}


def _offsets_of(tensor: Any) -> list[int]:
    (chunk,) = tensor.__create_chunk_list__()
    return list(chunk.offsets)


def _written(placement: Any) -> list[Any]:
    if hasattr(placement, "split_factor"):
        return ["_StridedShard", [placement.dim], {"split_factor": placement.split_factor}]
    if hasattr(placement, "norm_type"):
        return ["_NormPartial", [], {"norm_type": placement.norm_type}]
    if placement.is_shard():
        return ["Shard", [placement.dim], {}]
    return ["Replicate", [], {}] if placement.is_replicate() else ["Partial", [placement.reduce_op], {}]


def assembled(pieces: list[tuple[Layout, torch.Tensor]], offsets: list[int], shape: Any) -> torch.Tensor:
    """Return the block of the whole tensor that has this shape and begins at `offsets`."""
    if any(name.endswith("Partial") for name, _, _ in pieces[0][0].get("placements", ())):
        raise RuntimeError("a tensor was saved before its ranks had summed it")
    block = torch.zeros(shape, dtype=pieces[0][1].dtype, device="cpu")
    for layout, piece in pieces:
        target, source = block, piece
        for axis, (own, its) in enumerate(zip(offsets, layout["offsets"], strict=True)):
            start = max(own, its)
            length = max(0, min(own + shape[axis], its + piece.shape[axis]) - start)
            target = target.narrow(axis, min(start - own, shape[axis]), length)
            source = source.narrow(axis, min(start - its, piece.shape[axis]), length)
        target.copy_(source)
    return block


class Meshes:
    """Makes DTensors again, on the meshes that the program has built."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces

    @cached_property
    def _meshes(self) -> list[Any]:
        return sorted(instances_of(torch.distributed.DeviceMesh), key=lambda mesh: -mesh.size())

    def tensor(self, path: str, layout: Layout, piece: torch.Tensor | None) -> torch.Tensor:
        """Without this rank's own `piece`, or on another mesh, it is put together from all. On none it is whole."""
        from torch.distributed.tensor import DTensor, placement_types
        from torch.distributed.tensor._ops._math_ops import _NormPartial

        kinds = vars(placement_types) | {"_NormPartial": _NormPartial}
        names, shape = layout["mesh"]
        alike = [
            mesh
            for mesh in self._meshes
            if (list(mesh.mesh_dim_names or ()), mesh.ndim) == (names or [], len(shape))
        ]
        if not alike:
            return assembled(self._pieces(path), [0] * len(layout["shape"]), layout["shape"])
        mesh = next((each for each in alike if list(each.shape) == shape), alike[0])
        placements = [kinds[name](*rest, **named) for name, rest, named in layout["placements"]]
        # `from_local` would move the piece to the GPU, which has the live one already.
        whole = {"shape": torch.Size(layout["shape"]), "stride": tuple(layout["stride"])}
        dtype = (self._pieces(path)[0][1] if piece is None else piece).dtype
        empty: Any = DTensor.from_local(torch.empty(0, dtype=dtype, device="meta"), mesh, placements, **whole)  # type: ignore[arg-type]
        if piece is None or list(mesh.shape) != shape:
            (chunk,) = empty.__create_chunk_list__()
            piece = assembled(self._pieces(path), list(chunk.offsets), chunk.sizes)
        return DTensor(piece, empty._spec, requires_grad=False)


def load_older_format(markers: dict[str, Any], live: Iterable[Any], folder: Path) -> dict[str, Any]:
    """Formats 1 and 2 have used `torch.distributed.checkpoint`. Each tensor is made like a `live` one."""
    import torch.distributed.checkpoint as dcp

    examples = {
        f"{tuple(each.shape)} {each.placements} over {tuple(each.device_mesh.shape)}": each
        for each in live
        if is_sharded(each)
    }
    # A fork may have a mesh of another size.
    on_any_mesh = {layout.partition(" over ")[0]: tensor for layout, tensor in examples.items()}
    tensors = {}
    for path, each in markers.items():
        example = examples.get(each["layout"], on_any_mesh.get(each["layout"].partition(" over ")[0]))
        if example is None:
            raise RuntimeError(f"{path} was saved as {each['layout']}, and no tracked tensor is sharded so")
        tensors[path] = torch.empty_like(example.detach(), dtype=each["dtype"])
    warnings.filterwarnings("ignore", "torch.distributed is .*single process")
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors
