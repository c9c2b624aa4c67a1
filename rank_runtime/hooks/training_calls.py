"""The calls by which a plain script shows its training: `backward`, a pass over a loader, and what it logs."""

from collections.abc import Callable, Mapping
from functools import wraps
from types import ModuleType
from typing import Any, Protocol

import torch
import wrapt
from torch.utils.data import DataLoader


class TrainingCalls(Protocol):
    """What hears of them."""

    def before_backward(self, loss: Any) -> None: ...

    def after_scaling(self, loss: Any, scaled: Any) -> None: ...

    def open_pass(self, loader: Any) -> Any:
        """Return the iterator that the script is to get, or None for torch's own."""

    def log(self, values: Mapping[str, Any]) -> None: ...


_OWN_ITERS: dict[type, Callable[[Any], Any]] = {}


def own_iter_of(loader: Any) -> Callable[[Any], Any]:
    """Return the `__iter__` that a hook has taken the place of."""
    return next(_OWN_ITERS[base] for base in type(loader).__mro__ if base in _OWN_ITERS)


def watch_training_calls(listener: TrainingCalls) -> None:
    backward, scale = torch.autograd.backward, torch.amp.GradScaler.scale
    # `torch.compile` must trace neither our code nor, on our account, less of the script's.
    before_backward = torch._disable_dynamo(lambda loss: listener.before_backward(loss))

    @wraps(backward)
    def noted_backward(tensors: Any, *arguments: Any, **keywords: Any) -> None:
        before_backward(tensors)
        backward(tensors, *arguments, **keywords)

    @wraps(scale)
    def noted_scale(scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if not torch.compiler.is_compiling():
            listener.after_scaling(outputs, scaled)
        return scaled

    torch.autograd.backward = torch._disable_dynamo(noted_backward, recursive=False)
    torch.amp.GradScaler.scale = noted_scale  # type: ignore[method-assign, assignment]

    def watch_passes(kind: Any) -> None:
        read = _OWN_ITERS[kind] = kind.__iter__
        kind.__iter__ = wraps(read)(lambda loader: listener.open_pass(loader) or read(loader))

    watch_passes(DataLoader)
    wrapt.register_post_import_hook(
        lambda found: watch_passes(found.StatefulDataLoader),
        "torchdata.stateful_dataloader.stateful_dataloader",
    )

    def scalar(tag: str, scalar_value: Any, *_: Any, **__: Any) -> Mapping[str, Any]:
        return {tag: scalar_value}

    def scalars(main_tag: str, tag_scalar_dict: Any, *_: Any, **__: Any) -> Mapping[str, Any]:
        return {main_tag: tag_scalar_dict}

    def after(module: str, method: str, values_of: Callable[..., Mapping[str, Any]]) -> None:
        def wrapper(call: Callable[..., Any], _: object, arguments: Any, keywords: Any) -> Any:
            result = call(*arguments, **keywords)
            listener.log(values_of(*arguments, **keywords))
            return result

        def wrap(found: ModuleType) -> None:
            if hasattr(found, method.partition(".")[0]):
                wrapt.wrap_function_wrapper(found, method, wrapper)

        wrapt.register_post_import_hook(wrap, module)

    for module in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
        after(module, "SummaryWriter.add_scalar", scalar)
        after(module, "SummaryWriter.add_scalars", scalars)
    after("accelerate.accelerator", "Accelerator.log", lambda values, *_, **__: values)
