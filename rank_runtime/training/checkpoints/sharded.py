"""Tensors that are spread over the ranks, as FSDP's are, go through `torch.distributed.checkpoint`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rank_runtime.training.checkpoints.trees import MARK


def is_sharded(leaf: Any) -> bool:
    # Importing the class takes a second, and nothing can be one before the user's code has done that.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(leaf, module.DTensor)


def _layout(tensor: Any) -> str:
    return f"{tuple(tensor.shape)} {tensor.placements} over {tuple(tensor.device_mesh.shape)}"


def marker(tensor: Any) -> dict[str, Any]:
    return {MARK: "sharded", "layout": _layout(tensor), "dtype": tensor.dtype}


def save(tensors: dict[str, Any], folder: Path, group: dist.ProcessGroup | None) -> None:
    import torch.distributed.checkpoint as dcp

    try:
        dcp.save(tensors, checkpoint_id=folder, process_group=group)
    except dcp.CheckpointException as error:
        raise OSError(str(next(iter(error.failures.values()))[0])) from error


def load(
    markers: dict[str, Any], live: Iterable[Any], folder: Path, group: dist.ProcessGroup | None
) -> dict[str, Any]:
    """A fresh optimizer has no state to load into, so each tensor is made like a live one of its layout."""
    import torch.distributed.checkpoint as dcp

    examples = {_layout(tensor): tensor for tensor in live if is_sharded(tensor)}
    tensors = {}
    for path, each in markers.items():
        if each["layout"] not in examples:
            raise RuntimeError(f"{path} was saved as {each['layout']}, and no tracked tensor is sharded so")
        tensors[path] = torch.empty_like(examples[each["layout"]].detach(), dtype=each["dtype"])
    dcp.load(tensors, checkpoint_id=folder, process_group=group)
    return tensors
