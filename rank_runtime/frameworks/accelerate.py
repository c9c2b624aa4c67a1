"""What a loop with accelerate's prepared objects needs, beyond its `rt` lines, to resume exactly."""

import sys
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from rank_runtime.capture.checkpoints.tracked import TrackedState
from rank_runtime.hooks.ddp import fix_buckets
from rank_runtime.hooks.objects import instances_of


def track_accelerator(tracked: TrackedState) -> None:
    """If the program has an Accelerator, track it and fix the buckets of its models. Call it before the loop."""
    if not tracked or tracked.has_loop_started or not (module := sys.modules.get("accelerate.accelerator")):
        return
    if accelerators := instances_of(module.Accelerator):
        models = instances_of(DistributedDataParallel)
        for model in models:
            fix_buckets(model)
        tracked.add({"accelerator": _AcceleratorState(accelerators[0], models)})


class _AcceleratorState:
    """Its place in the window of gradient accumulation, and its gradient scaler."""

    def __init__(self, accelerator: Any, models: list[DistributedDataParallel]) -> None:
        self._accelerator, self._models = accelerator, models

    def state_dict(self) -> dict[str, Any]:
        scaler = self._accelerator.scaler
        return {
            "step": self._accelerator.step,
            "scaler": scaler and scaler.state_dict(),
            # DDP skips the broadcast of buffers after a step that only accumulates.
            "syncs_buffers": all(each.require_forward_param_sync for each in self._models),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._accelerator.step = saved["step"]
        if saved["scaler"]:
            self._accelerator.scaler.load_state_dict(saved["scaler"])
        for model in self._models:
            model.require_forward_param_sync = saved["syncs_buffers"]
