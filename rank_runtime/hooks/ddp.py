"""Making a DDP that a framework has built sum in the same order after a resume."""

from contextlib import suppress
from typing import Any

import torch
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


def has_static_graph(model: object) -> bool:
    ddp: Any = getattr(model, "_orig_mod", model)
    return isinstance(ddp, DistributedDataParallel) and ddp.static_graph and dist.get_world_size() > 2


class StockBuckets:
    """The buckets of the stock DDPs among some named objects. All ranks make the same calls.

    On three ranks or more the order of a sum depends on the buckets, which DDP regroups after its first step.
    """

    def __init__(self, objects: dict[str, Any], saved: dict[str, list[int]]) -> None:
        self.orders = dict(saved)
        """The indices of each one's parameters, in the order of its regrouped buckets."""
        self._waiting: dict[str, Any] = {
            name: each
            for name, each in objects.items()
            if issubclass(type(each), DistributedDataParallel) and _regroups(each)
        }
        for name in sorted(self._waiting.keys() & saved.keys()):
            _regroup(self._waiting.pop(name), saved[name])

    def update(self) -> None:
        """Note the order of each that has had a backward pass. It would regroup just so as its next step begins."""
        for name, ddp in sorted(self._waiting.items()):
            with suppress(RuntimeError):  # Its backward pass is yet to come.
                ddp._has_rebuilt_buckets |= ddp.reducer._rebuild_buckets()
            if ddp._has_rebuilt_buckets:
                self.orders[name] = _order_now(self._waiting.pop(name))


def _regroups(ddp: Any) -> bool:
    is_stock = hasattr(ddp, "reducer") and not ddp.find_unused_parameters and not ddp.static_graph
    return is_stock and dist.get_world_size(ddp.process_group) > 2


def _order_now(ddp: Any) -> list[int]:
    indices = {each.data_ptr(): index for index, each in enumerate(ddp.module.parameters())}
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    return [indices[each.data_ptr()] for bucket in buckets for each in bucket.parameters()]


def _regroup(ddp: Any, order: list[int]) -> None:
    """Show a new DDP a backward pass in which the gradients come in that order, since it has no other way in."""
    if sorted(order) != sorted(_order_now(ddp)):  # A fork trains other parameters.
        return
    parameters = list(ddp.module.parameters())
    sparse = {id(each.weight) for each in ddp.modules() if getattr(each, "sparse", False) is True}
    ordered = [parameters[index] for index in order]
    before = [(each.requires_grad, each.grad) for each in ordered]
    for parameter in ordered:
        parameter.grad = None
    with torch.enable_grad():
        link = torch.zeros((), device=ordered[0].device)  # On one device, one thread runs the chain in order.
        for parameter in reversed(ordered):
            link = _ZeroGradient.apply(link, parameter.requires_grad_(), id(parameter) in sparse)
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
        link.backward()
    for parameter, (was_trained, gradient) in zip(ordered, before, strict=True):
        parameter.requires_grad_(was_trained).grad = gradient
    ddp._has_rebuilt_buckets |= ddp.reducer._rebuild_buckets()


class _ZeroGradient(torch.autograd.Function):
    """A link of a chain, which gives its parameter a gradient before the next link runs."""

    @staticmethod
    def forward(context: Any, link: torch.Tensor, parameter: torch.Tensor, is_sparse: bool) -> torch.Tensor:
        context.parameter, context.is_sparse = parameter, is_sparse
        return link.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        zeros = torch.zeros_like(context.parameter)
        return gradient, zeros.to_sparse(1) if context.is_sparse else zeros, None
