"""Exact resume for Lightning's `Trainer.fit`, in `lightning` and `pytorch_lightning` alike.

Lightning's own resume replays an epoch's data from its start, and skips or repeats hooks. So it is never told that
it resumes. It starts the saved epoch as any other, and the checkpoint is restored just before it fetches a batch.

That is also the boundary between two steps. All of the last step is over by then, validation included, and
nothing of the next has begun. A step is one window of gradient accumulation.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import torch

from rank_runtime.capture.randomness import generator_states, preserving_generators, set_generator_states
from rank_runtime.frameworks.lightning_state import TrainerState, ended_with_its_epoch
from rank_runtime.frameworks.trainer_loop import TrainerLoop
from rank_runtime.hooks.objects import replaced


class Adapter:
    """One call of `Trainer.fit`."""

    def __init__(self, trainer: Any, arguments: dict[str, Any]) -> None:
        self._trainer, self._model = trainer, arguments["model"]
        packages = (base.__module__.partition(".")[0] for base in type(trainer).__mro__)
        self._package = import_module(
            "pytorch_lightning" if "pytorch_lightning" in packages else "lightning.pytorch"
        )
        self.world_size: int = trainer.world_size
        callbacks = self._package.callbacks
        finders = (callbacks.LearningRateFinder, callbacks.BatchSizeFinder)
        self.is_tuning = any(type(each) in finders and each._early_exit for each in trainer.callbacks)
        self._unsupported_callbacks = (*finders, callbacks.StochasticWeightAveraging, callbacks.ModelPruning)
        self._given_checkpoint = arguments.get("ckpt_path")
        self._num_skipped = 0
        """The batches of this epoch that Lightning has counted and not fetched, having loaded a checkpoint itself."""
        self._loads: dict[str, Any] = {}
        """The epoch and the generators with which the program last built its training and its validation loaders."""
        self._num_loaders = 0
        self._num_batches_at_boundary = -1
        self._loss: torch.Tensor | None = None
        self._logged: dict[str, Any] = {}

    def obstacle(self) -> str | None:
        strategy, known = self._trainer.strategy, self._package.strategies
        sharded = known.FSDPStrategy, known.ModelParallelStrategy
        if not isinstance(strategy, (known.SingleDeviceStrategy, known.DDPStrategy, *sharded)):
            return f"{type(strategy).__name__} keeps state that Reprise cannot save"
        if isinstance(strategy, known.DeepSpeedStrategy) and "'nvme'" in str(strategy.config):
            return "DeepSpeed keeps its state on a disk"
        if "MultiProcessing" in type(strategy.launcher).__name__:
            return "its strategy trains in processes of its own"
        for callback in self._trainer.callbacks:
            if isinstance(callback, self._unsupported_callbacks):
                return (
                    f"{type(callback).__name__} changes the training in ways that a checkpoint does not hold"
                )
        step = getattr(self._model, "training_step", None)
        if step and "dataloader_iter" in inspect.signature(step).parameters:
            return "training_step reads its batches itself"
        return None

    def run(self, train: Callable[..., Any], new_loop: Callable[[], TrainerLoop], *, resumes: bool) -> Any:
        trainer, self._new_loop, self._resumes = self._trainer, new_loop, resumes
        self._callback = self._package.callbacks.LambdaCallback(
            setup=self._on_setup,
            on_fit_start=self._on_fit_start,
            # Lightning's own handler calls a collective, and exits without saving.
            on_sanity_check_start=lambda *_: self._loop.take_signals(),
            on_train_start=lambda *_: self._loop.take_signals(),
            on_train_epoch_start=self._on_epoch_start,
            on_train_batch_end=self._on_batch_end,
            on_validation_batch_end=lambda *_, **__: self._loop.beat(),
            on_train_epoch_end=self._on_epoch_end,
        )
        trainer.callbacks.insert(0, self._callback)
        fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        process, advance = trainer.strategy.process_dataloader, epoch.advance
        try:
            with (
                replaced(
                    trainer.strategy, process_dataloader=lambda loader: self._wrap_loader(process(loader))
                ),
                replaced(fit, setup_data=partial(self._load, "train", fit, fit.setup_data)),
                replaced(
                    epoch.val_loop,
                    setup_data=partial(self._load, "val", epoch.val_loop, epoch.val_loop.setup_data),
                ),
                replaced(fit, run=partial(self._fit, fit.run)),
                replaced(epoch, advance=partial(self._advance, advance)),
            ):
                return train(**{"ckpt_path": None} if resumes else {})
        finally:
            trainer.callbacks[:] = [each for each in trainer.callbacks if each is not self._callback]
            if "_loop" in vars(self):
                self._loop.close()

    def _on_setup(self, *_: Any, **__: Any) -> None:
        """The process group exists from here on, on every rank."""
        self._state = state = TrainerState(self._trainer, self._package, self._callback)
        self._loop.enter(state.roots, state.machinery(), [])
        if self._resumes and self._given_checkpoint and not self._loop.saved:
            raise RuntimeError("No checkpoint of this run is whole, so it must start over from ckpt_path.")

    @cached_property
    def _loop(self) -> TrainerLoop:
        return self._new_loop()

    @property
    def _progress(self) -> Any:
        return self._trainer.fit_loop.epoch_loop.batch_progress

    def _on_fit_start(self, trainer: Any, model: Any) -> None:
        self._loop.keep_sums(trainer.strategy.model, is_backward_in_forward=not model.automatic_optimization)
        self._loop.settings.add(self._state.with_settings())
        if saved := self._loop.saved:
            self._state.prepare_to_resume(self._own(saved))
            trainer.should_stop = self._loop.has_finished

    def _own(self, saved: dict[str, Any]) -> dict[str, Any]:
        fork, has_finished = self._loop.fork, self._loop.has_parent_finished
        return self._state.for_fork(saved, fork, has_parent_finished=has_finished) if fork else saved

    def _on_epoch_start(self, *_: Any) -> None:
        loop = self._loop
        # That parent's checkpoint lies between two epochs, so it is restored before the user's hooks start this one.
        if (
            loop.saved
            and loop.has_parent_finished
            and ended_with_its_epoch(loop.saved)
            and not loop.has_started
        ):
            self._start(is_in_epoch=False)
            self._trainer.fit_loop.epoch_progress.increment_ready()
            self._num_batches_at_boundary = self._progress.total.ready

    def _on_batch_end(self, _trainer: Any, _model: Any, output: Any, *_: Any) -> None:
        # Lightning has divided it by the number of batches in a step.
        if isinstance(loss := output.get("loss") if isinstance(output, dict) else None, torch.Tensor):
            self._loss = loss.detach().clone() if self._loss is None else self._loss + loss.detach()

    def _on_epoch_end(self, *_: Any) -> None:
        self._num_skipped = 0
        self._loop.end_epoch()
        self._state.add_saved_sums(is_epoch_over=True)

    def _fit(self, run: Callable[[], None]) -> None:
        """The last checkpoint must come before Lightning moves the model to the CPU."""
        run()
        if self._loop.has_finished or (self._loop.fork and not self._loop.has_started):
            self._loop.has_finished = True
            self._start()
        elif self._loop.has_started:
            self._log_step()
            self._loop.finish()

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        self._before_fetch()
        advance(fetcher)

    def _before_fetch(self) -> None:
        """Cross a boundary if one is due."""
        if self._progress.total.ready == self._num_batches_at_boundary:
            return
        if not self._loop.has_started:
            self._num_skipped = self._progress.current.ready
            self._start()
        else:
            self._state.add_saved_sums(is_epoch_over=False)
            if self._progress.current.ready % self._trainer.accumulate_grad_batches:
                self._loop.beat()
                return
            self._log_step()
            self._loop.before_step()
        self._num_batches_at_boundary = self._progress.total.ready

    def _start(self, *, is_in_epoch: bool = True) -> None:
        trainer = self._trainer
        estimate = trainer.estimated_stepping_batches if trainer.train_dataloader is not None else 0
        self._loop.start(
            self._state.objects(),
            lambda: self._state.get() | {"loads": self._loads, "num_skipped": self._num_skipped},
            self._set_state,
            catch_up=partial(self._catch_up, is_in_epoch),
            is_ahead=lambda: bool(getattr(trainer.fit_loop._data_fetcher, "batches", None)),
            num_steps=int(estimate) if 0 < estimate < math.inf else None,
            has_gradients=not trainer.lightning_module.automatic_optimization,
            anew_in_forks=self._state.anew_in_forks(),
        )
        self._logged = dict(trainer.callback_metrics)

    def _set_state(self, saved: dict[str, Any]) -> None:
        self._state.set(self._own(saved))
        self._num_skipped = saved.get("num_skipped", 0)

    def _catch_up(self, is_in_epoch: bool) -> None:
        """Let Lightning's fetcher take the epoch's batches again, so that it knows when the epoch ends."""
        assert self._loop.saved is not None
        num_taken = self._progress.current.ready - self._num_skipped
        lengths = self._loop.saved.get("num_batches"), self._state.num_batches()
        self._loop.seek(num_taken, is_open=is_in_epoch, lengths=lengths)
        if is_in_epoch:
            fetcher = iter(self._trainer.fit_loop._data_fetcher)
            fetcher.fetched += self._num_skipped
            for _ in range(num_taken):
                next(fetcher, None)

    def _load(self, stage: str, loop: Any, setup_data: Callable[[], None]) -> None:
        """Let Lightning ask for new loaders. A resumed attempt's first are built as the saved ones were."""
        self._num_loaders = 0
        epochs = self._trainer.fit_loop.epoch_progress.current
        saved = (
            (self._loop.saved or {}).get("loads", {}).get(stage) if loop._combined_loader is None else None
        )
        load = saved or {"epoch": self._trainer.current_epoch, "generators": generator_states()}
        counts = dict.fromkeys(["processed", "completed"], load["epoch"]) if saved else {}
        with preserving_generators() if saved else nullcontext(), replaced(epochs, **counts):
            set_generator_states(load["generators"])
            setup_data()
        if self._num_loaders:
            self._loads[stage] = load

    def _wrap_loader(self, loader: Any) -> Any:
        trainer, index = self._trainer, self._num_loaders
        self._num_loaders += 1
        if trainer.training:
            return self._loop.train_loader(index, loader, lambda: trainer.current_epoch, sets_epoch=False)
        return self._loop.other_loader(f"validation{index}", loader)

    def _log_step(self) -> None:
        """Record what the model has logged since the last boundary. Lightning keeps older values in the same dict."""
        metrics = dict(self._trainer.callback_metrics)
        new = {name: value for name, value in metrics.items() if not _is_same(value, self._logged.get(name))}
        self._loop.log(new if self._loss is None or "loss" in metrics else {"loss": self._loss} | new)
        self._logged, self._loss = metrics, None


def _is_same(new: Any, old: Any) -> bool:
    """Lightning returns a new view of an unchanged value each time. Comparing the values would wait for the GPU."""
    if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor):
        return new.data_ptr() == old.data_ptr()
    return new is old
