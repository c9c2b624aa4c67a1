"""A DistributedDataParallel whose sums do not depend on the step at which it was started.

On three ranks or more, the order in which a gradient is summed depends on its place in its bucket. Stock DDP
regroups its buckets after its first steps, so a resumed run sums in another order than an unbroken one. It
leaves them alone only if it is built with `find_unused_parameters=True`, and so this one always is. Whether it
really searches for unused parameters is then a separate choice.
"""

import dataclasses
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from rank_runtime.record.versions import Behaviour


def wrap(
    model: torch.nn.Module, device: torch.device, options: dict[str, Any], behaviour: Behaviour
) -> DistributedDataParallel:
    """Return the kind of DDP that resumes exactly with these options."""
    options = {"device_ids": [device] if device.type == "cuda" else None} | options
    if not behaviour.fixes_ddp_buckets:
        options.setdefault("find_unused_parameters", True)
        return DistributedDataParallel(model, **options)
    would_regroup = options.get("static_graph") or not options.get("find_unused_parameters", True)
    if would_regroup and dist.get_world_size(options.get("process_group")) < 3:
        return DistributedDataParallel(model, **options)  # A sum of two numbers has only one order.
    return (_StaticGraph if options.get("static_graph") else FixedBuckets)(model, **options)


class FixedBuckets(DistributedDataParallel):
    """A DDP that never regroups its buckets, and allows unused parameters unless it is told not to.

    Reentrant activation checkpoints hide their parameters from DDP's search of the graph, and DDP fails when their
    gradients arrive after all. So for such a model it expects every gradient, and marks as unused those that are
    still missing after the backward pass.
    """

    _gradient_watcher: "_GradientWatcher | None" = None

    def __init__(self, module: torch.nn.Module, find_unused_parameters: bool = True, **options: Any) -> None:
        super().__init__(module, find_unused_parameters=True, **options)
        self._allows_unused = find_unused_parameters
        self._is_first_sync = True

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_is_first_sync": True, "_gradient_watcher": None}

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        # There is no reducer if every parameter's all-reduce is delayed.
        if not (torch.is_grad_enabled() and self.require_backward_grad_sync and hasattr(self, "reducer")):
            return super().forward(*inputs, **keywords)
        if self._is_first_sync:
            self._silence_unused_parameters_warning()
        # This is set back after the call, since DDP's `join` reads it to learn which collectives the reducer makes.
        self.find_unused_parameters = self._allows_unused and not self._gradient_watcher
        try:
            output = super().forward(*inputs, **keywords)
        finally:
            self.find_unused_parameters = True
        self._prepare_for_backward(output)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _prepare_for_backward(self, output: Any) -> None:
        if self._is_first_sync and self._allows_unused and _has_reentrant_checkpoint(output):
            self._gradient_watcher = _GradientWatcher(self.module)
        self._is_first_sync = False
        if self._gradient_watcher or not self._allows_unused:
            self._expect_every_gradient()
        if self._gradient_watcher:
            self._gradient_watcher.watch(output)

    def _expect_every_gradient(self) -> None:
        """Make the reducer expect a gradient for each parameter, by having it search a graph that uses them all."""
        self.reducer.prepare_for_backward([_DependOnAll.apply(*self.module.parameters())])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _silence_unused_parameters_warning(self) -> None:
        """Trigger torch's warning about `find_unused_parameters` where it can be filtered out.

        Torch warns once per process when a search finds nothing unused. It prints that from C++, past Python's
        filters, unless the search runs inside an autograd function.
        """
        with warnings.catch_warnings(action="ignore"):
            _CallInAutograd.apply(self._expect_every_gradient)


class _GradientWatcher:
    """Finds the parameters that a backward pass missed, and gives them the undefined gradient that means unused."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._missing = missing = set[int]()
        for index, parameter in enumerate(self._parameters):
            get_gradient_edge(parameter).node.register_hook(lambda *_, index=index: missing.discard(index))

    def watch(self, output: Any) -> None:
        self._missing.update(range(len(self._parameters)))
        for tensor in _tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda _: _at_end_of_backward(self._fill_in))

    def _fill_in(self) -> None:
        missing = [self._parameters[index] for index in sorted(self._missing)]
        self._missing.clear()
        with torch.enable_grad():
            if (joined := _DependOnAll.apply(*missing)).requires_grad:
                joined.backward(joined.detach())


def _at_end_of_backward(function: Callable[[], None]) -> None:
    """Call `function` when the running backward pass ends. Torch's API for it is private, but DDP uses it too."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


class _DependOnAll(torch.autograd.Function):
    """An autograd node that depends on all its inputs, and gives each of them an undefined gradient."""

    @staticmethod
    def forward(_context: Any, *_parameters: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(context: Any, *_gradients: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)


class _CallInAutograd(torch.autograd.Function):
    """Calls a function inside an autograd function, where torch turns C++ warnings into Python ones."""

    @staticmethod
    def forward(_context: Any, function: Any) -> None:
        with torch.enable_grad():
            function()


def _has_reentrant_checkpoint(output: Any) -> bool:
    """Search the graph for a CheckpointFunction, as torch, DeepSpeed, FairScale and Megatron all name theirs."""
    waiting = [tensor.grad_fn for tensor in _tensors_in(output)]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            waiting += (following for following, _ in node.next_functions)
    return False


def _tensors_in(output: Any) -> list[torch.Tensor]:
    """Return the tensors in a model's output. It searches the same containers as DDP, dataclasses included."""
    if dataclasses.is_dataclass(output):
        output = [getattr(output, field.name) for field in dataclasses.fields(output)]
    if isinstance(output, dict | list | tuple):
        parts = output.values() if isinstance(output, dict) else output
        return [tensor for part in parts for tensor in _tensors_in(part)]
    return [output] if isinstance(output, torch.Tensor) else []


class _StaticGraph(DistributedDataParallel):
    """A DDP for `static_graph=True`. Its buckets are always regrouped, so it sums each gradient by itself."""

    _has_started = False

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if not self._has_started:
            self._has_started = True
            with suppress(RuntimeError):  # DDP allows one hook, and the user's has priority.
                self.register_comm_hook(self.process_group, average_one_by_one)
        return super().forward(*inputs, **keywords)


def average_one_by_one(
    group: dist.ProcessGroup, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    buffer = bucket.buffer().div_(group.size())
    gradients = [buffer] if buffer.is_sparse else bucket.gradients()
    sums = [dist.all_reduce(gradient, group=group, async_op=True).get_future() for gradient in gradients]

    def when_all_are_done(_last: object) -> torch.Tensor:
        results = [each.wait() for each in sums]
        return results[0][0] if buffer.is_sparse else buffer

    return sums[-1].then(when_all_are_done)  # type: ignore[no-any-return]
