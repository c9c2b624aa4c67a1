"""The state of a model that its `state_dict` lacks, and on which the next step or its metrics depend."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


class Trainability:
    """Which of a model's parameters are trained."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, bool]:
        return {name: each.requires_grad for name, each in self._model.named_parameters()}

    def load_state_dict(self, saved: dict[str, bool]) -> None:
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(saved.get(name, parameter.requires_grad))


def extra_state(model: torch.nn.Module, wrapper: object) -> dict[str, Any]:
    """`wrapper` is what the framework has wrapped the model in, which may be a DDP."""
    return {
        # Callbacks freeze and unfreeze layers at the start of an epoch, which a resumed attempt may be past.
        "is_trainable": Trainability(model).state_dict(),
        "metrics": {
            name: {"state": each.metric_state, "update_count": each.update_count}
            for name, each in _metrics(model).items()
        },
        # DDP skips the broadcast of buffers in the first step after a validation.
        "syncs_buffers": getattr(wrapper, "require_forward_param_sync", True),
    }


def load_extra_state(saved: dict[str, Any], model: torch.nn.Module, wrapper: object) -> None:
    Trainability(model).load_state_dict(saved["is_trainable"])
    for name, metric in _metrics(model).items():
        if own := saved["metrics"].get(name):
            for key, value in (own["state"] | {"_update_count": own["update_count"]}).items():
                setattr(metric, key, value)
    if isinstance(wrapper, DistributedDataParallel):
        wrapper.require_forward_param_sync = saved["syncs_buffers"]


def _metrics(model: torch.nn.Module) -> dict[str, Any]:
    """Return the model's torchmetrics objects."""
    return {name: each for name, each in model.named_modules() if hasattr(type(each), "metric_state")}
