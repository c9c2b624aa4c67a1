"""Telemetry spans for the forward pass, the backward pass and the optimizer's update.

They come from hooks on the tracked objects. The hooks are plain functions, so that a model which has them can
still be copied and pickled.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from rank_runtime.capture.trees import tensors_in
from rank_runtime.tracking import telemetry

_open: dict[str, telemetry.Span] = {}


def _start(name: str) -> bool:
    """Open a span, and return True. It does nothing if one of that name is open, or while torch is compiling."""
    if torch.compiler.is_compiling() or name in _open:
        return False
    _open[name] = telemetry.Span(name).__enter__()
    return True


def _stop(name: str) -> None:
    if not torch.compiler.is_compiling() and (span := _open.pop(name, None)):
        span.__exit__()


def _before_forward(*_: object) -> None:
    _start("model_forward")


def _after_forward(_module: object, _inputs: object, output: Any) -> None:
    if torch.compiler.is_compiling():
        return
    _stop("model_forward")
    for tensor in tensors_in(output).values():
        if tensor.grad_fn is not None:
            tensor.register_hook(_before_backward)


def _before_backward(_gradient: object) -> None:
    if _start("model_backward"):
        # It is queued twice so that it runs after DDP's callback, which waits for the gradients to be summed.
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(lambda: queue(lambda: _stop("model_backward")))


@contextmanager
def timing(tracked: Iterable[object]) -> Iterator[None]:
    """Keep the hooks on the tracked modules and optimizers during the block, if telemetry is on."""
    with ExitStack() as hooks:
        for each in tracked if telemetry.is_on() else ():
            if isinstance(each, torch.nn.Module) and not isinstance(each, torch.jit.ScriptModule):
                hooks.enter_context(each.register_forward_pre_hook(_before_forward))
                hooks.enter_context(each.register_forward_hook(_after_forward, always_call=True))
            elif isinstance(each, torch.optim.Optimizer) and hasattr(each, "_optimizer_step_pre_hooks"):
                hooks.enter_context(each.register_step_pre_hook(_before_update))
                hooks.enter_context(each.register_step_post_hook(_after_update))
        yield


def _before_update(*_: object) -> None:
    _start("optimizer_update")


def _after_update(*_: object) -> None:
    _stop("optimizer_update")
