"""The way into a script's `Trainer.fit` or `Trainer.train`, and the choice between resuming and only observing it."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Protocol

from rank_runtime.capture.checkpoints.fork_start import not_restored_error
from rank_runtime.config.elements import element_label
from rank_runtime.config.meanings import MAX, MIN
from rank_runtime.config.script import Script
from rank_runtime.distributed.process_group import Placement
from rank_runtime.frameworks.observer import Observer
from rank_runtime.frameworks.trainer_loop import TrainerLoop
from rank_runtime.hooks.libraries import TrainerCall
from rank_runtime.loop import cluster_env
from rank_runtime.loop.rank import Rank
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.entries import Seen
from rank_runtime.record.notes import add_note, add_sighting


class Adapter(Protocol):
    """One call of a framework's training method. `lightning.py` and `huggingface.py` each have an `Adapter`."""

    world_size: int
    is_tuning: bool
    """True if the call only searches for a setting, such as a learning rate, and the real training follows."""

    def obstacle(self) -> str | None:
        """Return what keeps this training from being resumed exactly, if anything does."""

    def run(self, train: Callable[..., Any], new_loop: Callable[[], TrainerLoop], *, resumes: bool) -> Any:
        """Call `train`, which takes further keyword arguments, under a loop. Return what it returns.

        If the attempt `resumes`, any checkpoint that the script passes is left out, since ours comes after it.
        """


@dataclass(frozen=True)
class Framework:
    """A package with a `Trainer` class."""

    name: str
    module: str
    method: str
    checkpoint_argument: str
    adapter_module: str
    first_version: tuple[int, int]
    last_major_version: int
    monitors: Callable[[Any], dict[str, str]]
    """Returns the metrics by which a trainer chooses its best model or stops, each with `min` or `max`."""


def _monitors_of_lightning(trainer: Any) -> dict[str, str]:
    pairs = ((getattr(each, "monitor", None), getattr(each, "mode", None)) for each in trainer.callbacks)
    return {name: mode for name, mode in pairs if isinstance(name, str) and mode in (MIN, MAX)}


def _monitors_of_transformers(trainer: Any) -> dict[str, str]:
    name, mode = trainer.args.metric_for_best_model, MAX if trainer.args.greater_is_better else MIN
    return {"train_loss": MIN, "eval_loss": MIN} | (
        {f"eval_{name.removeprefix('eval_')}": mode} if name else {}
    )


_FRAMEWORKS = (
    Framework(
        "Lightning", "lightning.pytorch", "fit", "ckpt_path", "lightning", (2, 4), 2, _monitors_of_lightning
    ),
    Framework(
        "Lightning", "pytorch_lightning", "fit", "ckpt_path", "lightning", (2, 4), 2, _monitors_of_lightning
    ),
    Framework(
        "transformers",
        "transformers.trainer",
        "train",
        "resume_from_checkpoint",
        "huggingface",
        (4, 57),
        5,
        _monitors_of_transformers,
    ),
)


class Trainers:
    """Stands in for each framework's training method."""

    def __init__(
        self,
        attempt: Attempt,
        script: Script,
        join: Callable[[], Rank],
        observer: Observer,
        on_call: Callable[[], None],
    ) -> None:
        self._on_call = on_call
        self._attempt, self._script, self._join, self._observer = attempt, script, join, observer
        self._place = Placement.from_environment()
        self._num_trainings = 0
        self._takes_given_checkpoint = attempt.run.facts.behaviour.leaves_trainers_bits

    def methods(self) -> dict[tuple[str, str], TrainerCall]:
        """What to call in place of a Trainer's method, by its module and its name."""
        return {(each.module, each.method): partial(self._train, each) for each in _FRAMEWORKS}

    def _train(
        self, framework: Framework, trainer: Any, method: Callable[..., Any], call: inspect.BoundArguments
    ) -> Any:
        def train(**changes: Any) -> Any:
            call.arguments.update(changes)
            return method(*call.args, **call.kwargs)

        self._on_call()
        report = self._attempt.run.cluster_env(self._attempt.element, self._place.rank)
        cluster_env.add_framework(report, framework.name, framework.monitors(trainer))
        if not (adapter := self._adapter_for(framework, trainer, call.arguments)):
            return train()
        self._note(
            "adapted",
            f"{framework.name}'s Trainer is checkpointed, and each resume is checked.",
            is_warning=False,
        )
        try:
            return adapter.run(
                train,
                lambda: TrainerLoop(Rank.current or self._join(), self._attempt),
                resumes=self._has_checkpoint(),
            )
        finally:
            self._observer.go_on_after_loop()

    def _adapter_for(self, framework: Framework, trainer: Any, arguments: dict[str, Any]) -> Adapter | None:
        """Return the adapter for this call. If the call is only observed, say why and return None."""
        if self._script.adapt != "auto" or self._script.resume_if or self._script.signal:
            return None
        version = import_module(framework.module.partition(".")[0]).__version__
        major, minor = map(int, re.findall(r"\d+", f"{version}.0.0")[:2])
        if (major, minor) < framework.first_version or major > framework.last_major_version:
            known = "{}.{} to {}.x".format(*framework.first_version, framework.last_major_version)
            self._warn(f"{framework.name} {version} is outside the versions that Reprise knows, {known}")
            return None
        adapter: Adapter = import_module(f"{__package__}.{framework.adapter_module}").Adapter(
            trainer, arguments
        )
        if adapter.is_tuning:
            return None
        self._num_trainings += 1
        if self._num_trainings > 1:
            self._warn_of_several_trainings()
        elif arguments.get(framework.checkpoint_argument) and not (
            self._has_checkpoint() or self._takes_given_checkpoint
        ):
            text = (
                f"The script passes {framework.checkpoint_argument}, so it resumes by itself and is only observed. "
                "Leave that argument out to have it resumed exactly."
            )
            add_sighting(self._attempt.run, Seen.OWN_CHECKPOINT)
            self._note("resumes-by-itself", text, is_warning=False)
        elif obstacle := self._obstacle(adapter):
            self._warn(obstacle)
        else:
            return adapter
        return None

    def _has_checkpoint(self) -> bool:
        return self._attempt.is_forked or bool(self._attempt.run.checkpoints(self._attempt.element).steps())

    def _obstacle(self, adapter: Adapter) -> str | None:
        if Rank.current and (Rank.current.loop or Rank.current.tracked):
            return "the script has an rt loop or tracks state itself"
        if adapter.world_size != self._place.world_size:
            return f"the Trainer uses {adapter.world_size} process(es), and the job has {self._place.world_size} ranks"
        return adapter.obstacle()

    def _warn(self, obstacle: str) -> None:
        if self._attempt.is_forked:
            raise not_restored_error(obstacle)
        self._note("not-adapted", f"The Trainer is only observed, and starts over after a fault: {obstacle}.")

    def _warn_of_several_trainings(self) -> None:
        # A script may skip a training whose output exists, and the next would then be taken for the first and get
        # its checkpoint. So the supervisor has it start over.
        if self._has_checkpoint():
            text = (
                f"{element_label(self._attempt.element)} has begun a second training. Only the first resumes exactly: "
                "from here on the script is only observed, and starts over after a fault."
            )
            add_sighting(self._attempt.run, Seen.SECOND_TRAINING, self._attempt.element, self._attempt.number)
            self._note(f"second-training-{self._attempt.element}", text)

    def _note(self, topic: str, text: str, *, is_warning: bool = True) -> None:
        if self._place.rank == 0:
            add_note(self._attempt.run, topic, text, is_warning=is_warning)
