"""Exact resume for the Hugging Face `Trainer.train`.

The Trainer asks `get_batch_samples` for the batches of each optimizer step, so that call is the boundary between two
steps. On a resume it is given a checkpoint folder with only its counters, from which it finds the epoch and the
step. The first boundary restores all the rest.
"""

import dataclasses
import json
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.data_loader import DataLoaderShard
from accelerate.state import AcceleratorState, GradientState
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler, ExportableState
from transformers.trainer_utils import TrainerMemoryTracker, TrainOutput

from rank_runtime.capture.checkpoints.fork_start import ForkStart
from rank_runtime.capture.checkpoints.settings import Trainability
from rank_runtime.capture.randomness import generator_states, set_generator_states
from rank_runtime.capture.trees import with_left_out
from rank_runtime.frameworks.format_2 import load_module_state
from rank_runtime.frameworks.trainer_loop import TrainerLoop, by_class
from rank_runtime.hooks.objects import replaced

# The Trainer starts these again on a resume, so that the losses it reports would cover only the steps since.
_RUNNING_TOTALS = ("current_flos", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")
# The rest of a `TrainerState` is settings, or names the parent's best checkpoint, which a fork must not delete.
_PROGRESS = ("epoch", "global_step", "total_flos", "num_input_tokens_seen", "log_history")
_SETTINGS = ("train_batch_size", "logging_steps", "eval_steps", "save_steps")
_MACHINERY = (
    Accelerator,
    AcceleratorState,
    GradientState,
    PartialState,
    CallbackHandler,
    TrainerControl,
    TrainerMemoryTracker,
    TrainerState,
)


class _NoStepLeft(Exception):
    """The checkpoint is from the end of the training. The Trainer might take a step all the same."""


class Adapter(TrainerCallback):  # type: ignore[misc]
    """One call of `Trainer.train`. It is also a callback of that Trainer."""

    is_tuning = False

    def __init__(self, trainer: Any, arguments: dict[str, Any]) -> None:
        self._trainer, self._is_trial = trainer, arguments.get("trial") is not None
        # On CPUs, DeepSpeed joins the ranks without Accelerate's knowing.
        is_joined = trainer.is_deepspeed_enabled and torch.distributed.is_initialized()
        self.world_size: int = torch.distributed.get_world_size() if is_joined else trainer.args.world_size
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
        plugin = trainer.accelerator.state.deepspeed_plugin
        obstacles = {
            "DeepSpeed keeps its state on a disk": "'nvme'" in str(getattr(plugin, "deepspeed_config", "")),
            "one process drives several GPUs": trainer.args.n_gpu > 1,
            "it searches for hyperparameters or a batch size": self._is_trial
            or trainer.args.auto_find_batch_size,
            f"{type(trainer).__name__} has a training loop of its own": (
                type(trainer)._inner_training_loop is not Trainer._inner_training_loop
            ),
        }
        return next((text for text, applies in obstacles.items() if applies), None)

    def run(self, train: Callable[..., Any], new_loop: Callable[[], TrainerLoop], **_: bool) -> Any:
        self._loop = loop = new_loop()
        try:
            with self._hooked(), self._resuming() as folder, suppress(_NoStepLeft):
                self._output = train(**{"resume_from_checkpoint": folder} if folder else {})
            self._log_step()
            loop.finish()
            return self._output
        finally:
            loop.close()

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        trainer, handler = self._trainer, self._trainer.callback_handler
        get_batch_samples, training_step = trainer.get_batch_samples, trainer.training_step
        get_train_dataloader, get_eval_dataloader = trainer.get_train_dataloader, trainer.get_eval_dataloader
        on_train_begin = handler.on_train_begin

        def eval_loader(dataset: Any = None, *arguments: Any, **keywords: Any) -> Any:
            loader = get_eval_dataloader(dataset, *arguments, **keywords)
            name = next((key for key, each in _eval_datasets(trainer).items() if dataset is each), dataset)
            name = "eval" if name is None else name
            if isinstance(name, str) and hasattr(loader, "base_dataloader"):
                loader.base_dataloader = self._loop.other_loader(name, loader.base_dataloader)
            return loader

        def begin(*arguments: Any, **keywords: Any) -> Any:
            if saved := self._loop.saved:
                trainer.state.global_step = json.loads(saved["state"])["global_step"]
            return on_train_begin(*arguments, **keywords)

        self._loop.enter(self._roots, _MACHINERY, [trainer.train_dataset, *_eval_datasets(trainer).values()])
        trainer.add_callback(self)
        try:
            with (
                replaced(handler, on_train_begin=begin),
                replaced(
                    trainer,
                    get_batch_samples=lambda theirs, *rest, **named: get_batch_samples(
                        self._next_step(theirs), *rest, **named
                    ),
                    training_step=lambda *arguments, **named: self._add_loss(
                        training_step(*arguments, **named)
                    ),
                    get_train_dataloader=lambda: self._wrap_loader(get_train_dataloader()),
                    get_eval_dataloader=eval_loader,
                ),
            ):
                yield
        finally:
            self._batches = None
            trainer.remove_callback(self)

    def _roots(self) -> dict[str, Any]:
        trainer = self._trainer
        callbacks = by_class([each for each in trainer.callback_handler.callbacks if each is not self])
        return {"model": trainer.model, "trainer": trainer} | callbacks

    def _wrap_loader(self, loader: Any) -> Any:
        """Record the loader, and return what the Trainer is to read. One that only shards is recorded underneath."""
        wrap = partial(self._loop.train_loader, 0, epoch=lambda: self._epoch, sets_epoch=True)
        self._is_ahead = type(loader) is DataLoaderShard and not self._loop.is_seeded
        self._reads_for_trainer = self._loop.is_seeded or (
            hasattr(loader, "base_dataloader") and not self._is_ahead
        )
        if self._is_ahead:
            loader.base_dataloader = wrap(loader.base_dataloader)
        self._loader = loader if self._is_ahead else wrap(loader)
        return loader if self._reads_for_trainer else self._loader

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
            if not self._loop.fork and "num_batches" in saved:
                # The Trainer works out its place from this number, as if each epoch had run to a known end.
                (epoch, num_taken), window = saved["position"], self._trainer.args.gradient_accumulation_steps
                per_epoch = (
                    math.ceil(saved["num_batches"] / window) if saved["num_batches"] else state["max_steps"]
                )
                is_over = self._loop.has_finished
                state["global_step"] = 0 if is_over else epoch * per_epoch + math.ceil(num_taken / window)
            Path(folder, "trainer_state.json").write_text(json.dumps(state, default=_as_plain))
            # It would look for weights in that folder, evaluate the untrained model, or lose its place in the epoch.
            loaders = dict.fromkeys(
                ["_load_from_checkpoint", "_load_optimizer_and_scheduler"], lambda *_: None
            )
            self._until_first_step.enter_context(replaced(self._trainer, **loaders))
            self._until_first_step.enter_context(
                replaced(sys.modules[Trainer.__module__], deepspeed_load_checkpoint=lambda *_, **__: None)
            )
            self._until_first_step.enter_context(
                replaced(self._trainer.args, eval_on_start=False, ignore_data_skip=False)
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
        self._loop.keep_sums(self._trainer.model_wrapped)
        if self._loop.fork:
            state.compute_steps(args, state.max_steps)
            self._loop.has_finished = state.global_step >= state.max_steps
        if self._loop.has_finished:
            self._until_first_step.close()
            self._start()
            raise _NoStepLeft

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self._loop.has_started:
            self._epoch, self._num_taken, self._batches = self._epoch + 1, 0, None
            self._loop.end_epoch()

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

    def _next_step(self, theirs: Iterator[Any]) -> Iterator[Any]:
        """Cross the boundary, and return the batches that are left in this epoch."""
        if not self._loop.has_started:
            self._until_first_step.close()
            if (
                not self._loop.saved and self._trainer.state.global_step
            ):  # The script has given it a checkpoint.
                self._epoch, self._num_taken = self._place_of_step()
                self._batches = self._counted(theirs)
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
            iter(self._loader) if self._reads_for_trainer else theirs
        )
        return self._batches

    def _catch_up(self) -> None:
        assert self._loop.saved is not None
        lengths = self._loop.saved.get("num_batches"), self._num_batches
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(self._epoch)
        is_open = bool(self._num_taken) or not (self._is_ahead or self._reads_for_trainer)
        if self._loop.fork and self._loop.saved["position"][0] != self._epoch:
            is_open = False  # Its parent has finished with an epoch, and the next has not begun.
        self._loop.seek(self._num_taken, is_open=is_open, lengths=lengths)
        batches = iter(self._loader) if is_open else None
        for _ in range(self._num_taken) if batches else ():
            next(batches, None)  # type: ignore[arg-type]
        self._batches = self._counted(batches) if batches else None

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        # A `for` would call `iter` once more.
        while (batch := next(batches, self)) is not self:
            self._num_taken += 1
            yield batch

    def _add_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """Keep our sums of the loss. After a resume, the first loss also brings the Trainer's own sum up to date."""
        self._step_loss = loss.clone() if self._step_loss is None else self._step_loss + loss
        self._unlogged_loss = (
            loss.to(torch.float32, copy=True) if self._unlogged_loss is None else self._unlogged_loss + loss
        )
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
        if trainer.is_deepspeed_enabled:
            objects = {"model": trainer.model_wrapped, "scheduler": trainer.lr_scheduler}
        objects |= {"scaler": trainer.accelerator.scaler} if trainer.accelerator.scaler else {}
        state = vars(trainer.state) | (self._own_state(self._loop.saved) if self._loop.saved else {})
        self._loop.settings.add({"is_trainable": Trainability(trainer.model)})
        self._loop.start(
            objects,
            self._get_state,
            self._set_state,
            catch_up=self._catch_up,
            is_ahead=lambda: self._is_ahead and self._num_taken > 0,
            num_steps=state["max_steps"],
            has_gradients=True,  # The Trainer clears only those of the model.
        )
        if self._loop.has_parent_finished and self._unlogged_loss is not None:
            trainer._total_loss_scalar -= self._unlogged_loss.item()  # It was added as the training ended.
        generators, self._generators_at_stop = self._generators_at_stop, None
        if generators and self._loop.fork and not (self._loop.fork.is_reseeded or self._loop.has_finished):
            set_generator_states(generators, trainer.args.device)

    def _get_state(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            # As text, its long log is one value of the checkpoint and not thousands.
            "state": json.dumps(dataclasses.asdict(trainer.state), default=_as_plain),
            "position": (self._epoch, self._num_taken),
            "totals": {name: getattr(trainer, name) for name in _RUNNING_TOTALS if hasattr(trainer, name)},
            "unlogged_loss": self._unlogged_loss,
            "num_batches": self._num_batches,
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
        # Where the Trainer has its own sum as an attribute, the walk restores that.
        is_walked = hasattr(trainer, "_tr_loss") and "module" not in saved
        self._is_loss_carried_over = self._unlogged_loss is not None and not is_walked
        if "module" in saved:
            load_module_state(saved["module"], trainer.model, trainer.model_wrapped)
            for index, each in enumerate(trainer.callback_handler.callbacks):
                attributes = saved["callbacks"].get(f"{index}-{type(each).__name__}", {})
                vars(each).update(with_left_out(attributes, each.__dict__.copy))
        self._output = saved["output"] and TrainOutput(*saved["output"])

    def _place_of_step(self) -> tuple[int, int]:
        """Return the epoch and the number of its batches at which the Trainer goes on by itself."""
        window, state = self._trainer.args.gradient_accumulation_steps, self._trainer.state
        epoch, steps = divmod(
            state.global_step, math.ceil(self._num_batches / window) if self._num_batches else state.max_steps
        )
        return epoch, steps * window

    def _go_on_from_parent(self, fork: ForkStart) -> None:
        if not self._num_batches:
            self._num_taken = fork.position(self._num_taken, None, None)
            return
        # The Trainer works out its epoch from the step, and the batches have to be those that it expects.
        saved = self._epoch, self._num_taken
        self._epoch, self._num_taken = self._place_of_step()
        if saved not in ((self._epoch, self._num_taken), (self._epoch - 1, self._num_batches)):
            text = (
                f"the Trainer goes on at batch {self._num_taken} of epoch {self._epoch}, as its step has it."
            )
            fork.note("data", f"an epoch now has {self._num_batches} batches, so {text}")


def _eval_datasets(trainer: Any) -> dict[str, Any]:
    return trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"eval": trainer.eval_dataset}


def _as_plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
