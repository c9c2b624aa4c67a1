"""What FSDP and DeepSpeed keep of a model on one rank. A resume has as many ranks, so each saves just that.

Their own `state_dict` would gather the whole model on every rank. None of them is imported here.
"""

from typing import Any

import torch

from rank_runtime.capture.state.atoms import for_each_class
from rank_runtime.capture.tensor_access import is_sharded, local_part
from rank_runtime.capture.trees import tensors_in

_PACKAGES = ("torch.distributed.fsdp.", "torch.distributed.device_mesh.", "deepspeed.")
_SETTINGS = ("deepspeed.runtime.lr_schedules", "deepspeed.runtime.fp16.loss_scaler")
_MASTERS = (
    "single_partition_of_fp32_groups",
    "fp32_partitioned_groups_flat",
    "fp32_groups_flat_partition",
    "fp32_groups_flat",
    "fp32_groups",
)
"""Where each of DeepSpeed's optimizers has the weights that it updates."""
_HOLDERS = ("optimizer", "lr_scheduler", "loss_scaler", "loss_scale_config", *_MASTERS)


@for_each_class
def _bases(kind: type) -> set[str]:
    return {base.__name__ for base in kind.__mro__ if f"{base.__module__}.".startswith(_PACKAGES)}


def is_engine(found: Any) -> bool:
    return "DeepSpeedEngine" in _bases(type(found))


def is_flattening(module: Any) -> bool:
    return "FullyShardedDataParallel" in _bases(type(module))


def is_wrapper(kind: type) -> bool:
    """True of what they put around a model or an optimizer."""
    return bool({"FullyShardedDataParallel", "DeepSpeedEngine", "DeepSpeedOptimizer"} & _bases(kind))


@for_each_class
def is_machinery(kind: type) -> bool:
    """True of the objects that only move shards around. A first step builds them again."""
    is_trained = issubclass(kind, torch.nn.Module | torch.optim.Optimizer) or "DeepSpeedOptimizer" in _bases(
        kind
    )
    return f"{kind.__module__}.".startswith(_PACKAGES) and not (is_trained or kind.__module__ in _SETTINGS)


def is_state(name: str, value: Any) -> bool:
    """A wrapper's other attributes are buffers for one step's gradients, and flags that say what is in those."""
    return name in (*_HOLDERS, "training") or (type(value) in (int, float) and not name.startswith("_"))


def is_split(parameter: Any) -> bool:
    marks = ("_is_flat_param", "_fsdp_flattened", "ds_tensor")
    return is_sharded(parameter) or any(hasattr(parameter, each) for each in marks)


def reshard(model: Any) -> None:
    """After an evaluation, FSDP's root has its whole weights, which would hide the shards and outlive a restore.

    Its next step then gathers them again, so all ranks must call this at the same points. It is only for a model
    that is trained: a teacher's root stays gathered for good, and the program may change that copy or its shards.
    """
    for module in model.modules():
        if "FSDPModule" in _bases(type(module)):
            module.reshard()
        elif is_flattening(module) and module._is_root is not None:
            handle = module._handle
            if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(True)


def hidden_shards(module: Any) -> list[torch.Tensor]:
    """Return the parameters that the optimizer has, which `parameters` does not give while they are gathered."""
    group = module._get_fsdp_state()._fsdp_param_group if "FSDPModule" in _bases(type(module)) else None
    return [each.sharded_param for each in group.fsdp_params] if group else []


def release_gathered(module: Any) -> None:
    """The same, for ZeRO-3 too. That is slow, and matters only before a restore."""
    reshard(module)
    if is_engine(module):
        module.empty_partition_cache()


def inner_optimizer(engine: Any) -> Any:
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def masters_of(engine: Any) -> list[torch.Tensor]:
    return [*tensors_in([getattr(engine.optimizer, "__dict__", {}).get(name) for name in _MASTERS]).values()]


def local_state(module: torch.nn.Module) -> dict[str, Any] | None:
    """Return this rank's tensors by name, or None if the module's own `state_dict` has them so."""
    kinds = set(map(type, module.modules()))
    if not any({"FullyShardedDataParallel", "DeepSpeedEngine"} & _bases(kind) for kind in kinds):
        return None
    state: dict[str, Any] = {name: local_part(each) for name, each in module.named_parameters()}
    state |= {name: each.detach() for name, each in module.named_buffers()}
    if is_engine(module) and (optimizer := inner_optimizer(module)):
        masters = masters_of(module)
        stepped = masters or [each for group in optimizer.param_groups for each in group["params"]]
        state["masters"] = [each.detach() for each in masters]
        state["optimizer"] = [dict(optimizer.state.get(each, {})) for each in stepped]
    return state


def obstacle_in(module: Any) -> str | None:
    is_on_disk = is_engine(module) and any(
        getattr(module.optimizer, name, False) for name in ("swap_optimizer", "params_in_nvme_and_cpu")
    )
    return "DeepSpeed keeps its state on a disk" if is_on_disk else None


def caveat_of(found: Any) -> str | None:
    optimizer = inner_optimizer(found) if is_engine(found) else found
    is_in_c = "DeepSpeedCPUAdam" in _bases(type(optimizer))
    return (
        "DeepSpeedCPUAdam keeps the powers of its betas in C++, so the last bits may differ"
        if is_in_c
        else None
    )
