"""Dividing anew the flat pieces of FSDP's first version and of ZeRO, for a fork on another number of ranks.

A piece consists of segments. One after another, all ranks' first segments make a whole, with some padding at its end.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist

from rank_runtime.capture.checkpoints.sharded import Layout, Pieces, assembled
from rank_runtime.capture.state import sharding
from rank_runtime.capture.tensor_access import local_part
from rank_runtime.distributed.exchange import Exchange

_MAX_PADDING = 64
"""In values a rank."""


def flat_layouts(objects: dict[str, Any], parameters: list[torch.Tensor]) -> dict[str, Layout]:
    """Return those of the tracked objects' pieces, by path. Each names the weights that it is divided `like`."""
    layouts, of_weights = {}, {}
    for name, module in objects.items():
        for key, weights, segments in _pieces_of(module) if isinstance(module, torch.nn.Module) else ():
            path = f"tracked/{name}/{key}"
            of_weights[id(weights)] = layouts[path] = {
                "like": path,
                "segments": segments,
                "own_shape": local_part(weights).shape,
            }

    def add(path: str, weights: torch.Tensor, values: dict[str, Any]) -> None:
        for key, each in values.items() if id(weights) in of_weights else ():
            if isinstance(each, torch.Tensor) and each.shape == weights.shape:
                layouts[f"{path}/{key}"] = of_weights[id(weights)]

    for index, each in enumerate(parameters if layouts else ()):
        add("gradients", each, {str(index): each.grad})
    for name, each in objects.items() if layouts else ():
        if sharding.is_engine(each):
            for index, weights in enumerate(sharding.masters_of(each)):
                add(
                    f"tracked/{name}/optimizer/{index}",
                    weights,
                    sharding.inner_optimizer(each).state.get(weights, {}),
                )
        elif isinstance(each, torch.optim.Optimizer):
            for index, weights in enumerate(one for group in each.param_groups for one in group["params"]):
                add(f"tracked/{name}/state/{index}", weights, each.state.get(weights, {}))
    return layouts


def _pieces_of(module: Any) -> Iterator[tuple[str, torch.Tensor, list[int]]]:
    """Yield nothing unless the model is divided among all ranks, and in no other way too."""
    if sharding.is_engine(module):
        if not module.zero_optimization() or module.dp_world_size != dist.get_world_size():
            return
        for index, each in enumerate(sharding.masters_of(module)):
            parts = (
                module.optimizer.fp16_partitioned_groups[index]
                if module.zero_optimization_stage() == 3
                else [each]
            )
            yield f"masters/{index}", each, [part.numel() for part in parts]
    else:
        wrappers = [each for each in module.modules() if sharding.is_flattening(each)]
        if not wrappers or not all(map(_divides_among_all, wrappers)):
            return
    for name, each in module.named_parameters():
        if sharding.is_split(each):
            yield name, each, [local_part(each).numel()]


def _divides_among_all(wrapper: Any) -> bool:
    is_full = wrapper.sharding_strategy.name in ("FULL_SHARD", "SHARD_GRAD_OP")
    return dist.get_world_size() == 1 or (is_full and wrapper.world_size == dist.get_world_size())


class Division:
    """How the fork's ranks have divided the model. All of them make one."""

    def __init__(self, layouts: dict[str, Layout], exchange: Exchange) -> None:
        self._own = {path: each for path, each in layouts.items() if each["like"] == path}
        self._everyone = exchange.gather({path: each["segments"] for path, each in self._own.items()})
        self._rank = exchange.rank

    def piece(self, path: str, like: str, pieces: Pieces) -> torch.Tensor:
        if like not in self._own:
            raise RuntimeError(f"{like} is no longer divided among all ranks")
        saved = [piece.reshape(-1).split(layout["segments"]) for layout, piece in pieces(path)]
        parts = []
        for index, segments in enumerate(zip(*saved, strict=True)):
            lengths = [each[like][index] for each in self._everyone]
            *starts, total = accumulate(map(len, segments), initial=0)
            if abs(total - sum(lengths)) > _MAX_PADDING * max(len(lengths), len(segments)):
                raise RuntimeError(f"{path} had {total} values, and now has {sum(lengths)}")
            placed = [({"offsets": [start]}, each) for start, each in zip(starts, segments, strict=True)]
            parts.append(assembled(placed, [sum(lengths[: self._rank])], [lengths[self._rank]]))
        return torch.cat(parts).reshape(self._own[like]["own_shape"])
