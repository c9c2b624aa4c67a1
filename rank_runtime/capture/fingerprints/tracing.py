"""The tracing behind `reprise rerun --locate`, which finds the first module whose result differs."""

from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from rank_runtime.capture.fingerprints.host import digest_and_norm
from rank_runtime.capture.tensor_access import dense_values
from rank_runtime.capture.trees import tensors_in


def _digest(value: Any) -> str:
    return "".join(digest_and_norm(dense_values(tensor))[0][:12] for tensor in tensors_in(value).values())


class Tracer:
    """Hooks every module, and records digests of inputs, outputs and gradients in the order they are computed."""

    def __init__(self, roots: dict[str, torch.nn.Module]) -> None:
        self._names = {
            module: name
            for prefix, root in roots.items()
            for name, module in root.named_modules(prefix=prefix)
        }
        self._events: list[list[str]] = []
        register_module_forward_pre_hook(self._before_forward)
        register_module_forward_hook(self._after_forward)
        for module in self._names:
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.requires_grad:
                    parameter.register_hook(partial(self._record, module, f"gradient of {name}"))

    def take(self) -> list[list[str]]:
        """Return `[module, what, digest]` for each event since the last call."""
        events, self._events = self._events, []
        return events

    def _record(self, module: torch.nn.Module, what: str, value: Any) -> None:
        self._events.append([self._names.get(module, type(module).__name__), what, _digest(value)])

    def _before_forward(self, module: torch.nn.Module, inputs: Any) -> None:
        if next(module.children(), None) is None:
            self._record(module, "input", inputs)
            for tensor in tensors_in(inputs).values():
                if tensor.grad_fn is not None:
                    tensor.register_hook(partial(self._record, module, "gradient of the input"))

    def _after_forward(self, module: torch.nn.Module, _inputs: Any, output: Any) -> None:
        self._record(module, "output", output)
