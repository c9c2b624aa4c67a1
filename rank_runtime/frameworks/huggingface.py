"""Exact resume for the Hugging Face `Trainer.train`.

The Trainer asks `get_batch_samples` for the batches of each optimizer step, so that call is the boundary between two
steps. On a resume it is given a checkpoint folder with only its counters, from which it finds the epoch and the
step. The first boundary restores all the rest.
"""

import dataclasses
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput

from rank_runtime.capture.batch_sources import source_for
from rank_runtime.capture.checkpoints.fork_start import ForkStart
from rank_runtime.capture.randomness import generator_states, set_generator_states
from rank_runtime.capture.tensor_access import is_sharded
from rank_runtime.capture.trees import with_left_out
from rank_runtime.frameworks.module_state import Trainability, extra_state, load_extra_state
from rank_runtime.frameworks.trainer_loop import TrainerLoop, give_own_generator
from rank_runtime.hooks.ddp import fix_buckets

# The Trainer starts these again on a resume, so that the losses it reports would cover only the steps since.
_RUNNING_TOTALS = ("current_flos", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")
# The rest of a `TrainerState` is settings, or names the parent's best checkpoint, which a fork must not delete.
_PROGRESS = ("epoch", "global_step", "total_flos", "num_input_tokens_seen", "log_history")
_SETTINGS = ("train_batch_size", "logging_steps", "eval_steps", "save_steps")


class _NoStepLeft(Exception):
    """A fork has been asked for no more steps than its parent took. The Trainer might take one all the same."""


class Adapter(TrainerCallback):  # type: ignore[misc]
    """One call of `Trainer.train`. It is also a callback of that Trainer."""

    is_tuning = False

    def __init__(self, trainer: Any, arguments: dict[str, Any]) -> None:
        self._trainer, self._is_trial = trainer, arguments.get("trial") is not None
        self.world_size: int = trainer.args.world_size
        self._epoch = self._num_taken = 0
        self._num_batches: int | None = None
        self._batches: Iterator[Any] | None = None
        self._step_at_boundary = -1
        self._step_loss: Any = None
        self._unlogged_loss: Any = None
        """The sum of the losses since the Trainer last logged their mean."""
        self._is_loss_carried_over = False
        self._output: TrainOutput | None = None
        self._generators_at_stop: dict[str, Any] | None = None
        """The generators before a closing evaluation, which a longer training would not have had at that step."""

    def obstacle(self) -> str | None:
        trainer = self._trainer
        obstacles = {
            "DeepSpeed keeps state that Reprise cannot save": trainer.is_deepspeed_enabled,
            "the model is sharded": trainer.is_fsdp_enabled
            or any(map(is_sharded, trainer.model.parameters())),
            "one process drives several GPUs": trainer.args.n_gpu > 1,
            "it searches for hyperparameters or a batch size": self._is_trial
            or trainer.args.auto_find_batch_size,
            f"{type(trainer).__name__} has a training loop of its own": (
                type(trainer)._inner_training_loop is not Trainer._inner_training_loop
            ),
        }
        return next((text for text, applies in obstacles.items() if applies), None)

    def run(self, train: Callable[..., Any], new_loop: Callable[[], TrainerLoop]) -> Any:
        self._loop = loop = new_loop()
        try:
            if loop.saved and loop.has_finished:
                self._trainer.create_optimizer_and_scheduler(json.loads(loop.saved["state"])["max_steps"])
                self._start()
            else:
                with self._hooked(), self._resuming() as folder, suppress(_NoStepLeft):
                    self._output = train(resume_from_checkpoint=folder)
                self._log_step()
                loop.finish()
            return self._output
        finally:
            loop.close()

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        trainer = self._trainer
        get_batch_samples, training_step = trainer.get_batch_samples, trainer.training_step
        get_eval_dataloader = trainer.get_eval_dataloader

        def eval_loader(*arguments: Any, **keywords: Any) -> Any:
            give_own_generator(loader := get_eval_dataloader(*arguments, **keywords))
            return loader

        trainer.add_callback(self)
        try:
            with _replaced(
                trainer,
                get_batch_samples=lambda _theirs, *rest, **named: get_batch_samples(
                    self._next_step(), *rest, **named
                ),
                training_step=lambda *arguments, **named: self._add_loss(training_step(*arguments, **named)),
                get_eval_dataloader=eval_loader,
            ):
                yield
        finally:
            self._batches = None
            trainer.remove_callback(self)

    @contextmanager
    def _resuming(self) -> Iterator[str | None]:
        """Yield the folder from which the Trainer takes its counters, or None in a first attempt."""
        with ExitStack() as stack:
            self._until_first_step = stack.enter_context(ExitStack())
            if not (saved := self._loop.saved):
                yield None
                return
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="reprise-trainer-"))
            state = (
                self._fresh_state() | self._own_state(saved) if self._loop.fork else self._own_state(saved)
            )
            Path(folder, "trainer_state.json").write_text(json.dumps(state, default=_as_plain))
            # It would look for weights in that folder, evaluate the untrained model, or lose its place in the epoch.
            self._until_first_step.enter_context(
                _replaced(self._trainer, _load_from_checkpoint=lambda *_: None)
            )
            self._until_first_step.enter_context(
                _replaced(self._trainer.args, eval_on_start=False, ignore_data_skip=False)
            )
            yield folder

    def _fresh_state(self) -> dict[str, Any]:
        """Return the `TrainerState` with which a new training would start."""
        trainer = self._trainer
        callbacks = [*trainer.callback_handler.callbacks, trainer.control]
        state = TrainerState(
            stateful_callbacks=[each for each in callbacks if isinstance(each, ExportableState)],
            **{name: getattr(trainer.args, name) for name in _SETTINGS},
        )
        return dataclasses.asdict(state)

    def _own_state(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Return the saved fields of the `TrainerState` that hold for this run."""
        state: dict[str, Any] = json.loads(saved["state"])
        return {name: state[name] for name in _PROGRESS} if self._loop.fork else state

    def on_train_begin(self, args: Any, state: Any, *_: Any, train_dataloader: Any, **__: Any) -> None:
        with suppress(TypeError):
            self._num_batches = len(train_dataloader)
        if self._loop.fork:
            state.compute_steps(args, state.max_steps)
            if state.global_step >= state.max_steps:
                self._loop.has_finished = True
                self._start()
                raise _NoStepLeft
        self._source = source_for(train_dataloader, self._loop.rank)
        fix_buckets(self._trainer.model_wrapped)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self._loop.has_started:
            self._epoch, self._num_taken, self._batches = self._epoch + 1, 0, None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_due = {
            "steps": bool(state.eval_steps) and state.global_step % state.eval_steps == 0,
            "epoch": self._num_taken == self._num_batches,
        }
        if control.should_training_stop and not is_due.get(args.eval_strategy):
            self._generators_at_stop = generator_states(args.device)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._loop.beat()

    on_substep_end = on_prediction_step

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if self._trainer._globalstep_last_logged == self._trainer.state.global_step:
            self._unlogged_loss = None
        self._loop.log({name: value for name, value in logs.items() if name != "epoch"})

    def _next_step(self) -> Iterator[Any]:
        """Cross the boundary, and return the batches that are left in this epoch."""
        if not self._loop.has_started:
            self._until_first_step.close()
            self._start()
        # After a resume in mid-epoch, version 4 asks for more steps than that epoch has left.
        elif self._num_taken == self._num_batches:
            return iter(())
        # The Trainer asks again in the same step once a stream has ended.
        elif self._trainer.state.global_step != self._step_at_boundary:
            self._log_step()
            self._loop.before_step()
        self._step_at_boundary = self._trainer.state.global_step
        self._batches = self._batches or self._counted(
            self._loop.batches(self._source, self._epoch, self._num_taken)
        )
        return self._batches

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._num_taken += 1
            yield batch

    def _add_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """Keep our sums of the loss. After a resume, the first loss also brings the Trainer's own sum up to date."""
        self._step_loss = loss if self._step_loss is None else self._step_loss + loss
        self._unlogged_loss = loss.float() if self._unlogged_loss is None else self._unlogged_loss + loss
        is_carried_over, self._is_loss_carried_over = self._is_loss_carried_over, False
        return self._unlogged_loss if is_carried_over else loss

    def _log_step(self) -> None:
        # By default the Trainer logs its `loss` only every 500 steps.
        if self._step_loss is not None:
            self._loop.log({"step_loss": self._step_loss})
        self._step_loss = None

    def _start(self) -> None:
        trainer = self._trainer
        objects = {"model": trainer.model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        objects |= {"scaler": trainer.accelerator.scaler} if trainer.accelerator.scaler else {}
        state = vars(trainer.state) | (self._own_state(self._loop.saved) if self._loop.saved else {})
        self._loop.settings.add({"is_trainable": Trainability(trainer.model)})
        self._loop.start(objects, self._get_state, self._set_state, num_steps=state["max_steps"])
        generators, self._generators_at_stop = self._generators_at_stop, None
        if generators and self._loop.fork and not (self._loop.fork.is_reseeded or self._loop.has_finished):
            set_generator_states(generators, trainer.args.device)

    def _callbacks(self) -> dict[str, Any]:
        callbacks = [each for each in self._trainer.callback_handler.callbacks if each is not self]
        return {f"{index}-{type(each).__name__}": each for index, each in enumerate(callbacks)}

    def _get_state(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            # As text, its long log is one value of the checkpoint and not thousands.
            "state": json.dumps(dataclasses.asdict(trainer.state), default=_as_plain),
            "position": (self._epoch, self._num_taken),
            "totals": {name: getattr(trainer, name) for name in _RUNNING_TOTALS if hasattr(trainer, name)},
            "unlogged_loss": self._unlogged_loss,
            "callbacks": {
                name: each.state()["attributes"]
                for name, each in self._callbacks().items()
                if isinstance(each, ExportableState)
            },
            "module": extra_state(trainer.model, trainer.model_wrapped),
            "generators_at_stop": self._generators_at_stop,
            "output": self._output and tuple(self._output),
        }

    def _set_state(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(self._own_state(saved))
        vars(trainer).update(saved["totals"])
        self._epoch, self._num_taken = saved["position"]
        self._unlogged_loss, self._generators_at_stop = (
            saved["unlogged_loss"],
            saved.get("generators_at_stop"),
        )
        if self._loop.fork:
            self._go_on_from_parent(self._loop.fork)
        self._is_loss_carried_over = self._unlogged_loss is not None
        for name, each in self._callbacks().items():
            if attributes := saved["callbacks"].get(name):
                vars(each).update(with_left_out(attributes, each.__dict__.copy))
        load_extra_state(saved["module"], trainer.model, trainer.model_wrapped)
        self._output = saved["output"] and TrainOutput(*saved["output"])

    def _go_on_from_parent(self, fork: ForkStart) -> None:
        trainer = self._trainer
        if self._loop.has_parent_finished and self._unlogged_loss is not None:
            trainer._total_loss_scalar -= self._unlogged_loss.item()  # It was added as the training ended.
        if not self._num_batches:
            self._num_taken = fork.position(self._num_taken, None, None)
            return
        # The Trainer works out its epoch from the step, and the batches have to be those that it expects.
        saved, window = (self._epoch, self._num_taken), trainer.args.gradient_accumulation_steps
        self._epoch, steps = divmod(trainer.state.global_step, math.ceil(self._num_batches / window))
        self._num_taken = steps * window
        if saved not in ((self._epoch, self._num_taken), (self._epoch - 1, self._num_batches)):
            text = (
                f"the Trainer goes on at batch {self._num_taken} of epoch {self._epoch}, as its step has it."
            )
            fork.note("data", f"an epoch now has {self._num_batches} batches, so {text}")


def _as_plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


@contextmanager
def _replaced(target: object, **attributes: Any) -> Iterator[None]:
    """Set attributes on one object for the length of the block."""
    own = {name: vars(target)[name] for name in attributes if name in vars(target)}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - own.keys():
            del vars(target)[name]
        vars(target).update(own)
