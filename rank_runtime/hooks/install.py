"""Putting a rank's hooks in place. Those on files and forks must come before torch is loaded, and so come apart."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rank_runtime.hooks.child_processes import shield_forked_children
from rank_runtime.hooks.files import trail_hooks
from rank_runtime.hooks.files.writes import watch_writes
from rank_runtime.hooks.imports import import_from_snapshot
from rank_runtime.outputs.journal import Journal
from rank_runtime.record.attempt import Attempt


@dataclass
class Listeners:
    """What the hooks on libraries call. A hook without a listener is not installed."""

    trainers: dict[tuple[str, str], Callable[..., Any]] = field(default_factory=dict)
    around_optimizer_step: tuple[Callable[..., None], Callable[..., None]] | None = None
    hydra_job: tuple[Callable[[Callable[..., Any]], Any], Callable[[], None]] | None = None
    """The function that runs the job, and the one to call before `hydra.compose`."""
    wandb_init: Callable[..., Any] | None = None
    """It gets `wandb.init`, and the arguments and the keywords for that."""
    plain_loop: Any = None
    """The `PlainTraining` that hears of the script's loops, steps and logs."""
    is_one_process: bool = False


def install_before_torch(attempt: Attempt) -> None:
    """Call it before any thread starts."""
    watch_writes(attempt.run, attempt.element, attempt.run.config["job"]["verify"].get("shared_paths", []))
    trail_hooks.install(attempt)
    shield_forked_children()


def install(attempt: Attempt, listeners: Listeners) -> None:
    """Call it once our own imports are done, which a user's `config.py` or `random.py` could else shadow."""
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    from rank_runtime.hooks import libraries, rewriting, training_calls, variables

    run, code = attempt.run, attempt.run.code_of(attempt.element)
    import_from_snapshot(Path(run.facts.live_root), code, run.facts.start_folder)
    variables.install(Journal(run, attempt.element), f"{code}/")
    for (module, method), call in listeners.trainers.items():
        libraries.wrap_trainer(module, method, call)
    if plain := listeners.plain_loop:
        rewriting.rewrite_loops(plain.is_projects, plain.nest.new_site, plain.give_way_to_rt)
        training_calls.watch_training_calls(plain)
        register_optimizer_step_pre_hook(plain.before_optimizer_step)
        register_optimizer_step_post_hook(plain.after_optimizer_step)
    if listeners.around_optimizer_step:
        register_optimizer_step_pre_hook(listeners.around_optimizer_step[0])
        register_optimizer_step_post_hook(listeners.around_optimizer_step[1])
    if listeners.is_one_process:
        libraries.keep_accelerate_undistributed()
    if listeners.hydra_job:
        libraries.replace_hydra_main(*listeners.hydra_job)
    if listeners.wandb_init:
        libraries.wrap_wandb_init(listeners.wandb_init)
