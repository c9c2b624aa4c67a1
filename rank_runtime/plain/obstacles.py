"""What keeps a plain script from being resumed. Its ranks must agree on that, and may not all come to ask."""

import json
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rank_runtime.capture.fingerprints.tensors import start_fingerprints
from rank_runtime.capture.state import sharding
from rank_runtime.capture.state.reachable import shown
from rank_runtime.frameworks.observer import smallest_of

_MAX_WAIT = timedelta(seconds=120)
_APART = "its ranks do not train one model in step"


def obstacle_among(found: dict[str, Any], parameters: dict[str, torch.Tensor], lost: list[str]) -> str | None:
    """`found` has the objects that the training can reach, and `lost` names those that cannot be saved."""
    if not parameters:
        return "its variables do not lead to what it trains"
    for name, each in found.items():
        if obstacle := sharding.obstacle_in(each):
            return obstacle
        if issubclass(type(each), DistributedDataParallel) and each._join_config.enable:
            return f"{shown(name)} lets its ranks have different numbers of steps"
    return f"{', '.join(lost[:3])} cannot be saved" if lost else None


def agreed_obstacle(
    own: str | None, parameters: dict[str, torch.Tensor], world_size: int, number: int
) -> str | None:
    """Return the same on all ranks. It uses the store, since a collective would hang if only some of them train."""
    if world_size == 1:
        return own
    if not dist.is_initialized() or dist.get_world_size() != world_size:
        return own or "its ranks have no process group"
    store = dist.PrefixStore(f"reprise-training-{number}", dist.distributed_c10d._get_default_store())
    # The ranks of a sharded model have nothing in common, and cannot but train in step.
    smallest = (
        {} if own or any(map(sharding.is_split, parameters.values())) else dict([smallest_of(parameters)])
    )
    digests = [each["digest"] for each in start_fingerprints(smallest)().values()]
    store.set(str(dist.get_rank()), json.dumps([own, digests]))
    if dist.get_rank() == 0:
        answer: str | None = _APART
        with suppress(RuntimeError):
            store.wait(keys := list(map(str, range(world_size))), _MAX_WAIT)
            reasons, weights = zip(*map(json.loads, store.multi_get(keys)), strict=True)
            answer = next(filter(None, reasons), None if weights.count(digests) == world_size else _APART)
    else:
        answer = _APART
        with suppress(RuntimeError):
            store.wait(["answer"], _MAX_WAIT)
    # The first answer holds.
    agreed: str | None = json.loads(store.compare_set("answer", "", json.dumps(answer)))
    return agreed
