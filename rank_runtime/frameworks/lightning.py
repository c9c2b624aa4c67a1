"""Exact resume for Lightning's `Trainer.fit`, in `lightning` and `pytorch_lightning` alike.

Lightning's own resume replays an epoch's data from its start, and skips or repeats hooks. So it is never told that
it resumes. It starts the saved epoch as any other, and the first request for a batch restores the checkpoint.

That request is also the boundary between two steps. All of the last step is over by then, validation included, and
nothing of the next has begun. A step is one window of gradient accumulation.
"""

import inspect
import math
import signal
import threading
from collections.abc import Callable, Iterator
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
import wrapt

from rank_runtime.capture.batch_sources import BatchSource, source_for
from rank_runtime.capture.trees import leaves
from rank_runtime.frameworks.lightning_state import TrainerState, ended_with_its_epoch
from rank_runtime.frameworks.trainer_loop import TrainerLoop, give_own_generator
from rank_runtime.hooks.ddp import fix_buckets

_END: Any = object()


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
        self._is_in_epoch = False
        self._num_batches_at_boundary = -1
        self._loss: torch.Tensor | None = None
        self._logged: dict[str, Any] = {}

    def obstacle(self) -> str | None:
        strategy, known = self._trainer.strategy, self._package.strategies
        if isinstance(strategy, known.DeepSpeedStrategy) or not isinstance(
            strategy, known.SingleDeviceStrategy | known.DDPStrategy
        ):
            return f"{type(strategy).__name__} keeps state that Reprise cannot save"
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

    def run(self, train: Callable[..., Any], new_loop: Callable[[], TrainerLoop]) -> Any:
        trainer, self._new_loop = self._trainer, new_loop
        self._handler = signal.getsignal(signal.SIGTERM)
        callback = self._package.callbacks.LambdaCallback(
            setup=lambda *_, **__: self._loop,  # The process group exists from here on, on every rank.
            on_fit_start=self._on_fit_start,
            on_sanity_check_start=self._take_signal_back,
            on_train_start=self._take_signal_back,
            on_train_epoch_start=self._on_epoch_start,
            on_train_batch_start=self._on_batch_start,
            on_train_batch_end=self._on_batch_end,
            on_validation_batch_end=lambda *_, **__: self._loop.beat(),
            on_train_epoch_end=self._on_epoch_end,
            on_fit_end=self._on_fit_end,
        )
        trainer.callbacks.insert(0, callback)
        process = trainer.strategy.process_dataloader
        trainer.strategy.process_dataloader = lambda loader: self._wrap_loader(process(loader))
        try:
            return train()
        finally:
            self._is_in_epoch = False
            del trainer.strategy.process_dataloader
            trainer.callbacks[:] = [each for each in trainer.callbacks if each is not callback]
            if "_loop" in vars(self):
                self._loop.close()

    @cached_property
    def _loop(self) -> TrainerLoop:
        return self._new_loop()

    @cached_property
    def _state(self) -> TrainerState:
        return TrainerState(self._trainer, self._package)

    @property
    def _progress(self) -> Any:
        return self._trainer.fit_loop.epoch_loop.batch_progress

    def _on_fit_start(self, trainer: Any, model: Any) -> None:
        fix_buckets(trainer.strategy.model, is_backward_in_forward=not model.automatic_optimization)
        self._loop.settings.add(self._state.with_settings())
        if saved := self._loop.saved:
            self._state.prepare_to_resume(self._own(saved))
            trainer.should_stop = self._loop.has_finished

    def _own(self, saved: dict[str, Any]) -> dict[str, Any]:
        fork, has_finished = self._loop.fork, self._loop.has_parent_finished
        return self._state.for_fork(saved, fork, has_parent_finished=has_finished) if fork else saved

    def _take_signal_back(self, *_: Any) -> None:
        """Undo Lightning's SIGTERM handler, which calls a collective inside the handler and exits without saving."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler)

    def _on_epoch_start(self, *_: Any) -> None:
        self._is_in_epoch, loop = True, self._loop
        # That parent's checkpoint lies between two epochs, so it is restored before the user's hooks start this one.
        if (
            loop.saved
            and loop.has_parent_finished
            and ended_with_its_epoch(loop.saved)
            and not loop.has_started
        ):
            self._start()
            self._trainer.fit_loop.epoch_progress.increment_ready()
            self._num_batches_at_boundary = self._progress.total.ready

    def _on_batch_start(self, trainer: Any, _model: Any, _batch: Any, index: int) -> None:
        # Lightning's own count misses the batches before a resume.
        if index + 1 == trainer.num_training_batches:
            self._progress.is_last_batch = True

    def _on_batch_end(self, _trainer: Any, _model: Any, output: Any, *_: Any) -> None:
        # Lightning has divided it by the number of batches in a step.
        if isinstance(loss := output.get("loss") if isinstance(output, dict) else None, torch.Tensor):
            self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()

    def _on_epoch_end(self, *_: Any) -> None:
        self._is_in_epoch = False
        self._state.add_saved_sums(is_epoch_over=True)

    def _on_fit_end(self, *_: Any) -> None:
        if self._loop.has_finished or (self._loop.fork and not self._loop.has_started):
            self._loop.has_finished = True
            self._start()
        elif self._loop.has_started:
            self._log_step()
            self._loop.finish()

    def before_fetch(self) -> None:
        """Cross a boundary if one is due. Each training loader calls it before it loads a batch."""
        if not self._is_in_epoch or self._progress.total.ready == self._num_batches_at_boundary:
            return
        if not self._loop.has_started:
            self._start()
        else:
            self._state.add_saved_sums(is_epoch_over=False)
            if self._progress.current.ready % self._trainer.accumulate_grad_batches:
                self._loop.beat()
                return
            self._log_step()
            self._loop.before_step()
        self._num_batches_at_boundary = self._progress.total.ready

    def _start(self) -> None:
        trainer = self._trainer
        estimate = trainer.estimated_stepping_batches
        self._loop.start(
            self._state.objects(),
            self._state.get,
            lambda saved: self._state.set(self._own(saved)),
            num_steps=int(estimate) if 0 < estimate < math.inf else None,
            has_gradients=not trainer.lightning_module.automatic_optimization,
        )
        self._logged = dict(trainer.callback_metrics)

    def _log_step(self) -> None:
        """Record what the model has logged since the last boundary. Lightning keeps older values in the same dict."""
        metrics = dict(self._trainer.callback_metrics)
        new = {name: value for name, value in metrics.items() if not _is_same(value, self._logged.get(name))}
        self._loop.log(new if self._loss is None or "loss" in metrics else {"loss": self._loss} | new)
        self._logged, self._loss = metrics, None

    def _wrap_loader(self, loader: Any) -> Any:
        if self._trainer.training:
            return _TrainLoader(loader, self)
        give_own_generator(loader)
        return loader

    def open_batches(self, loader: "_TrainLoader") -> Iterator[Any]:
        """Return the batches that `loader` has yet to give in this epoch."""
        trainer, loop = self._trainer, self._loop
        epoch, num_taken = trainer.current_epoch, self._progress.current.ready
        if not self._is_in_epoch:
            # Lightning reads ahead in a loader of unknown length. It keeps that batch only in epoch 0.
            position = self._own(loop.saved)["position"] if loop.saved and not loop.has_started else (0, 0)
            num_taken = position[1] if position[0] == 0 else 0
        loaders = [each for each in leaves(trainer.train_dataloader).values() if type(each) is _TrainLoader]
        index = next((index for index, each in enumerate(loaders) if each is loader), 0)
        cycle = 0
        try:  # Of several loaders, the shorter ones start again until the longest is through.
            cycle, num_taken = divmod(num_taken, max(1, len(loader)))
        except (TypeError, NotImplementedError):
            if len(loaders) > 1:
                loop.warn(
                    "loader", "A resume may not be exact: one of several training loaders has no length."
                )
                num_taken = 0 if loop.has_started else num_taken
        return loop.batches(loader.source(loop.rank), epoch, num_taken, index=index, cycle=cycle)


class _TrainLoader(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A training loader that can start in mid-epoch. In all else it is the loader that it wraps."""

    def __init__(self, loader: Any, adapter: Adapter) -> None:
        super().__init__(loader)
        # wrapt keeps only attributes with this prefix on the proxy itself.
        self._self_adapter = adapter
        self._self_source: BatchSource | None = None

    def source(self, rank: int) -> BatchSource:
        # Lightning sets the sampler's epoch itself.
        self._self_source = self._self_source or source_for(self.__wrapped__, rank, sets_epoch=False)
        return self._self_source

    def __iter__(self) -> Iterator[Any]:
        self._self_adapter.before_fetch()
        batches = self._self_adapter.open_batches(self)
        while (batch := next(batches, _END)) is not _END:
            yield batch
            self._self_adapter.before_fetch()


def _is_same(new: Any, old: Any) -> bool:
    """Lightning returns a new view of an unchanged value each time. Comparing the values would wait for the GPU."""
    if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor):
        return new.data_ptr() == old.data_ptr()
    return new is old
