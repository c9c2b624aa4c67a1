"""The ways into a script that was not written for Reprise: its Trainer's method, `hydra.main` and `wandb.init`."""

import inspect
import os
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import hydra
import torch
import wrapt
from omegaconf import DictConfig

TrainerCall = Callable[[Any, Callable[..., Any], inspect.BoundArguments], Any]
"""It gets the trainer, its own method, and the script's arguments for that."""


def wrap_trainer(module_name: str, method_name: str, call: TrainerCall) -> None:
    """Wrap the method of the module's `Trainer`, as soon as the script imports that."""

    def wrapper(method: Callable[..., Any], trainer: Any, arguments: Any, keywords: Any) -> Any:
        return call(trainer, method, inspect.signature(method).bind(*arguments, **keywords))

    def wrap(module: ModuleType) -> None:
        if hasattr(module, "Trainer"):  # The project may have a module of its own by that name.
            wrapt.wrap_function_wrapper(module.Trainer, method_name, wrapper)

    wrapt.register_post_import_hook(wrap, module_name)


def keep_accelerate_undistributed() -> None:
    """With LOCAL_RANK it takes one rank on a GPU for distributed, and then refuses `device_map="auto"`."""

    asked_for_fsdp: list[bool] = []

    def note_fsdp(method: Callable[..., None], settings: Any, arguments: Any, keywords: Any) -> None:
        asked_for_fsdp.append(bool(settings.fsdp))
        method(*arguments, **keywords)

    def start(method: Callable[..., None], _state: Any, arguments: Any, keywords: Any) -> None:
        shards = any(asked_for_fsdp) or "true" in (
            os.environ.get(f"ACCELERATE_USE_{name}", "").lower() for name in ("DEEPSPEED", "FSDP")
        )
        hidden = None if shards or torch.distributed.is_initialized() else os.environ.pop("LOCAL_RANK", None)
        try:
            method(*arguments, **keywords)
        finally:
            os.environ.update({"LOCAL_RANK": hidden} if hidden else {})

    wrapt.register_post_import_hook(
        lambda module: wrapt.wrap_function_wrapper(module, "PartialState.__init__", start), "accelerate.state"
    )

    wrapt.register_post_import_hook(
        lambda module: wrapt.wrap_function_wrapper(module, "TrainingArguments.__post_init__", note_fsdp),
        "transformers.training_args",
    )


def replace_hydra_main(
    run_job: Callable[[Callable[..., Any]], Any], before_compose: Callable[[], None]
) -> None:
    """Hand a function that `hydra.main` decorates to `run_job`, when it is first called without a config."""
    hydra_main, hydra_compose = hydra.main, hydra.compose

    def compose(*arguments: Any, **keywords: Any) -> DictConfig:
        before_compose()
        return hydra_compose(*arguments, **keywords)

    def main(*arguments: Any, **keywords: Any) -> Callable[..., Any]:
        hydra_main(*arguments, **keywords)  # It sets the version whose defaults the app wants.

        def decorate(task: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(task)
            def decorated(config: DictConfig | None = None) -> Any:
                if config is not None:
                    return task(config)
                hydra.main = hydra_main
                return run_job(task)

            return decorated

        return decorate

    hydra.main, hydra.compose = main, compose


def wrap_wandb_init(call: Callable[..., Any]) -> None:
    def wrap(module: ModuleType) -> None:
        if hasattr(module, "init"):  # Without the package, its folder of logs is imported in its place.
            wrapt.wrap_function_wrapper(
                module, "init", lambda init, _, arguments, options: call(init, arguments, options)
            )

    wrapt.register_post_import_hook(wrap, "wandb")
