"""The state of a model that its `state_dict` lacks, and on which the next step or its metrics depend."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def extra_state(model: torch.nn.Module, wrapper: object) -> dict[str, Any]:
    """`wrapper` is what the framework has wrapped the model in, which may be a DDP."""
    return {
        # Callbacks freeze and unfreeze layers at the start of an epoch, which a resumed attempt may be past.
        "is_trainable": {name: each.requires_grad for name, each in model.named_parameters()},
        "metrics": {
            name: {"state": each.metric_state, "update_count": each.update_count}
            for name, each in _metrics(model).items()
        },
        # DDP skips the broadcast of buffers in the first step after a validation.
        "syncs_buffers": getattr(wrapper, "require_forward_param_sync", True),
    }


def load_extra_state(saved: dict[str, Any], model: torch.nn.Module, wrapper: object) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(saved["is_trainable"].get(name, parameter.requires_grad))
    for name, metric in _metrics(model).items():
        if own := saved["metrics"].get(name):
            for key, value in (own["state"] | {"_update_count": own["update_count"]}).items():
                setattr(metric, key, value)
    if isinstance(wrapper, DistributedDataParallel):
        wrapper.require_forward_param_sync = saved["syncs_buffers"]


def _metrics(model: torch.nn.Module) -> dict[str, Any]:
    """Return the model's torchmetrics objects."""
    return {name: each for name, each in model.named_modules() if hasattr(type(each), "metric_state")}
