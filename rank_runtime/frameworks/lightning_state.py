"""A Lightning Trainer's place in its loop, and what its own checkpoints would hold. The walk finds all else."""

import copy
import math
from operator import attrgetter
from types import ModuleType
from typing import Any

from rank_runtime.capture.checkpoints.fork_start import ForkStart
from rank_runtime.capture.checkpoints.settings import Trainability
from rank_runtime.capture.state import sharding
from rank_runtime.capture.trees import with_left_out
from rank_runtime.frameworks.format_2 import load_module_state
from rank_runtime.frameworks.trainer_loop import by_class


class TrainerState:
    """Gets and sets that state. It calls the same hooks as Lightning's own checkpoints do."""

    def __init__(self, trainer: Any, package: ModuleType, own_callback: object) -> None:
        self._trainer, self._package, self._own_callback = trainer, package, own_callback
        self._model = trainer.lightning_module
        self._pending_sums: dict[str, dict[str, Any]] = {}

    def objects(self) -> dict[str, Any]:
        """Return what is tracked, and so fingerprinted, under names of its own."""
        if sharding.is_engine(wrapper := self._trainer.strategy.model):
            return {"model": wrapper}
        # A ZeroRedundancyOptimizer keeps this rank's part of the state in `optim`.
        optimizers = [getattr(each, "optim", each) for each in self._trainer.optimizers]
        names = ["optimizer"] if len(optimizers) == 1 else [f"optimizer{n}" for n in range(len(optimizers))]
        return {
            "model": wrapper if self._is_split() else self._model,
            **dict(zip(names, optimizers, strict=True)),
        }

    def _is_split(self) -> bool:
        return bool(self._trainer.strategy.model and sharding.local_state(self._trainer.strategy.model))

    def roots(self) -> dict[str, Any]:
        """Return where the walk starts."""
        trainer = self._trainer
        callbacks = by_class([each for each in trainer.callbacks if each is not self._own_callback])
        schedulers = {f"scheduler{n}": each.scheduler for n, each in enumerate(trainer.lr_scheduler_configs)}
        holders = {
            "wrapper": trainer.strategy.model,
            "datamodule": trainer.datamodule,
            "logging": tuple(trainer.loggers),
        }
        return self.objects() | callbacks | schedulers | holders

    def machinery(self) -> tuple[type, ...]:
        package = self._package
        return (
            package.Trainer,
            package.strategies.Strategy,
            package.callbacks.Timer,
            package.callbacks.ProgressBar,
        )

    def anew_in_forks(self) -> tuple[str, ...]:
        return ("logging", *(name for name, each in self.roots().items() if self._starts_anew(each)))

    def get(self) -> dict[str, Any]:
        trainer = self._trainer
        progress = trainer.fit_loop.state_dict()
        del progress["state_dict"]  # That is the loaders' own state, and we seek in them ourselves.
        return {
            "position": (trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_progress.current.ready),
            "num_batches": self.num_batches(),
            "progress": progress,
            "should_stop": trainer.should_stop,
            "from_hooks": self._from_hooks(),
            "parts": {name: each.state_dict() for name, each in self._parts().items()},
            "schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "learning_rates": [
                [group.get("lr") for group in each.param_groups] for each in trainer.optimizers
            ],
            "metrics": dict(trainer.callback_metrics),
            "sums": self._pending_sums | self._sums(),
        }

    def num_batches(self) -> int | None:
        count = self._trainer.num_training_batches
        return int(count) if 0 < count < math.inf else None

    def with_settings(self) -> dict[str, Any]:
        """Return the objects whose state may hold a setting that a fork changes."""
        trainer = self._trainer
        schedulers = {f"scheduler{n}": each.scheduler for n, each in enumerate(trainer.lr_scheduler_configs)}
        sharded = {
            f"sharded_optimizer{n}": each
            for n, each in enumerate(trainer.optimizers)
            if hasattr(each, "optim")
        }
        return (
            {"is_trainable": Trainability(self._model)}
            | {name: each for name, each in self.objects().items() if name != "model"}
            | schedulers
            | sharded
            | {name: each for name, each in self._parts().items() if not self._starts_anew(each)}
        )

    def _starts_anew(self, part: Any) -> bool:
        """True of the callbacks that a fork does not restore. They would stop it, or delete its parent's files."""
        known = self._package.callbacks
        return isinstance(part, known.ModelCheckpoint | known.EarlyStopping | known.Timer)

    def for_fork(
        self, saved: dict[str, Any], fork: ForkStart, *, has_parent_finished: bool
    ) -> dict[str, Any]:
        """Return a parent's state as the fork goes on from it."""
        progress, parts = copy.deepcopy(saved["progress"]), self._parts()
        batches, epochs = progress["epoch_loop.batch_progress"], progress["epoch_progress"]
        if has_parent_finished and not ended_with_its_epoch(
            saved
        ):  # Lightning has closed that epoch all the same.
            for counts in (epochs["total"], epochs["current"]):
                counts.update(processed=counts["processed"] - 1, completed=counts["completed"] - 1)
        if self._trainer.train_dataloader is not None and not (
            has_parent_finished and ended_with_its_epoch(saved)
        ):
            window = self._trainer.accumulate_grad_batches
            taken = fork.position(
                batches["current"]["ready"], saved.get("num_batches"), self.num_batches(), window
            )
            batches["current"] = dict.fromkeys(batches["current"], taken)
        return saved | {
            "progress": progress,
            "position": (epochs["current"]["processed"], batches["current"]["ready"]),
            "should_stop": False,
            "parts": {
                name: each for name, each in saved["parts"].items() if not self._starts_anew(parts.get(name))
            },
            "savers": [{} for _ in self._savers()],
        }

    def prepare_to_resume(self, saved: dict[str, Any]) -> None:
        """Load what the hooks before the first step may read: the counters, and the state of callbacks and data."""
        for saver in self._savers():
            # It loads its best checkpoints only if its folder is the saved one.
            saver.dirpath = saved["parts"].get(saver.state_key, {}).get("dirpath", saver.dirpath)
        self._set_progress_and_hooks(saved)

    def set(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        self._set_progress_and_hooks(saved)
        trainer.should_stop = saved["should_stop"]
        if "module" in saved:
            load_module_state(saved["module"], self._model, trainer.strategy.model)
            for saver, state in zip(self._savers(), saved["savers"], strict=True):
                vars(saver).update(state)
        for config, state in zip(trainer.lr_scheduler_configs, saved["schedulers"], strict=True):
            config.scheduler.load_state_dict(with_left_out(state, config.scheduler.state_dict))
        for optimizer, rates in zip(trainer.optimizers, saved["learning_rates"], strict=True):
            for group, rate in (
                zip(optimizer.param_groups, rates, strict=True) if hasattr(optimizer, "optim") else ()
            ):
                group["lr"] = rate
        # Hooks at the start of the epoch have run again, so what they log is there already.
        self._pending_sums = {key: each for key, each in saved["sums"].items() if key not in self._results()}
        trainer.callback_metrics.update(saved["metrics"])

    def _set_progress_and_hooks(self, saved: dict[str, Any]) -> None:
        # The loop's own `load_state_dict` would also tell it that it restarts.
        for path, state in saved["progress"].items():
            if (loop := path.removesuffix(".state_dict")) != path:
                attrgetter(loop)(self._trainer.fit_loop).on_load_checkpoint(state)
            else:
                attrgetter(path)(self._trainer.fit_loop).load_state_dict(state)
        added = with_left_out(saved["from_hooks"], self._from_hooks)
        checkpoint = self._bare_checkpoint()
        checkpoint |= added | {"state_dict": checkpoint["state_dict"] | added["state_dict"]}
        self._model.on_load_checkpoint(checkpoint)
        for callback in self._trainer.callbacks:
            callback.on_load_checkpoint(self._trainer, self._model, checkpoint)
        for name, each in self._parts().items():
            if state := saved["parts"].get(name):
                each.load_state_dict(with_left_out(state, each.state_dict))

    def _parts(self) -> dict[str, Any]:
        trainer = self._trainer
        parts = {each.state_key: each for each in trainer.callbacks} | {"precision": trainer.precision_plugin}
        return parts | ({"datamodule": trainer.datamodule} if trainer.datamodule else {})

    def _savers(self) -> list[Any]:
        return [
            each
            for each in self._trainer.callbacks
            if isinstance(each, self._package.callbacks.ModelCheckpoint)
        ]

    def _bare_checkpoint(self) -> dict[str, Any]:
        """Return a checkpoint in Lightning's format, as its hooks expect it. The tensors in it are the live ones."""
        trainer = self._trainer
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": self._package.__version__,
            "state_dict": {} if self._is_split() else self._model.state_dict(),
            "loops": {"fit_loop": trainer.fit_loop.state_dict()},
            "callbacks": {each.state_key: each.state_dict() for each in trainer.callbacks},
            "optimizer_states": [
                each.state_dict() for name, each in self.objects().items() if name != "model"
            ],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "hyper_parameters": dict(self._model.hparams),
        }

    def _from_hooks(self) -> dict[str, Any]:
        """Return what the `on_save_checkpoint` hooks add to a checkpoint, such as an average of the weights."""
        checkpoint = self._bare_checkpoint()
        keys, weights = set(checkpoint), dict(checkpoint["state_dict"])
        for callback in self._trainer.callbacks:
            callback.on_save_checkpoint(self._trainer, self._model, checkpoint)
        self._model.on_save_checkpoint(checkpoint)
        changed = {
            name: each
            for name, each in checkpoint.get("state_dict", {}).items()
            if each is not weights.get(name)
        }
        return {key: value for key, value in checkpoint.items() if key not in keys} | {"state_dict": changed}

    def _results(self) -> dict[str, Any]:
        """Return the accumulators behind `self.log(on_epoch=True)`. Lightning has no public way to them.

        Early stopping and schedulers read their means, which would otherwise cover only the steps after a resume.
        """
        results = self._trainer.fit_loop.epoch_loop._results.items()
        return {
            key: each for key, each in results if each.is_tensor and each.meta.on_epoch and not each.has_reset
        }

    def _sums(self) -> dict[str, dict[str, Any]]:
        return {key: each.metric_state for key, each in self._results().items()}

    def add_saved_sums(self, *, is_epoch_over: bool) -> None:
        """Add this epoch's saved sums to their accumulators, which exist only once their names have been logged."""
        for key, result in self._results().items() if self._pending_sums else ():
            for name, value in self._pending_sums.pop(key, {}).items():
                is_sum = result.meta.is_mean_reduction or result.meta.is_sum_reduction
                new = getattr(result, name)
                setattr(result, name, value + new if is_sum else result.meta.reduce_fx(value, new))
        if is_epoch_over:
            self._pending_sums = {}


def ended_with_its_epoch(saved: dict[str, Any]) -> bool:
    """Whether a finished training had read its last epoch to the end. With `max_steps` it need not have."""
    return bool(saved["progress"]["epoch_loop.batch_progress"]["is_last_batch"])
