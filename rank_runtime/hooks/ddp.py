"""Changing a DDP that a framework has built."""

from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rank_runtime.distributed.data_parallel import FixedBuckets, average_one_by_one


def fix_buckets(model: object, *, is_backward_in_forward: bool = False) -> None:
    """Make a stock DDP that a framework has built sum as those of `rt.data_parallel` do. Anything else is left alone.

    Lightning's manual optimization runs the backward pass inside DDP's forward, where `FixedBuckets` cannot work.
    """
    ddp: Any = getattr(model, "_orig_mod", model)  # That is where `torch.compile` keeps the module.
    if (
        type(ddp) is not DistributedDataParallel
        or ddp.process_group != dist.group.WORLD
        or dist.get_world_size() < 3
    ):
        return
    if ddp.static_graph or (is_backward_in_forward and not ddp.find_unused_parameters):
        with suppress(RuntimeError):  # DDP allows one hook, and the user's has priority.
            ddp.register_comm_hook(ddp.process_group, average_one_by_one)
    elif not ddp.find_unused_parameters:
        # Unpickling is DDP's way to build its reducer again. That drops the communication hook.
        hooks = ddp._comm_hooks
        ddp.__setstate__(ddp.__getstate__() | {"find_unused_parameters": True, "_comm_hooks": []})
        for hook, state in hooks:
            ddp.register_comm_hook(state, hook)
        ddp.__class__ = FixedBuckets
        vars(ddp).update(_allows_unused=False, _is_first_sync=True)
