"""The code that builds and calls the user's runner or reducer."""

import logging
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import hydra.utils
from hydra.errors import InstantiationException
from omegaconf import DictConfig

from rank_runtime import signals
from rank_runtime.config.elements import REDUCER
from rank_runtime.config.schema import EXPERIMENT_RUNNER
from rank_runtime.errors import BadInput
from rank_runtime.loop.interruption import Interrupted
from rank_runtime.loop.rank import Rank
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.checkpoints import CheckpointFolder
from rank_runtime.record.files import with_version, write_json
from rank_runtime.record.notes import add_note
from rank_runtime.training.experiment import ExperimentRunner


def call_runner(rank: Rank, attempt: Attempt) -> None:
    """Build the runner or reducer, let it load its state, and call it. After a signal, rank 0 lets it save."""
    config = rank.context.config
    key, method = ("reducer", "reduce") if attempt.element == REDUCER else ("runner", config.job.call)
    is_experiment = config[key]._target_ == EXPERIMENT_RUNNER
    is_recursive = key == "reducer" or config.job.get("recursive_instantiate_runner", True)
    if not is_experiment:  # That one has a log level of its own.
        _show_info_messages()
    # Hydra must not instantiate the `_target_` keys inside an experiment's own config.
    runner = ExperimentRunner() if is_experiment else _build(config[key], key, is_recursive=is_recursive)
    if not callable(getattr(runner, method, None)):
        raise BadInput(f"{config[key]._target_} has no method {method}(), which Reprise calls on the {key}.")
    _set_if_mutable(runner, "job_config", config.job)
    if attempt.element == REDUCER:
        _set_if_mutable(runner, "runner_config", config.get("runner"))
    checkpoints = attempt.run.checkpoints(attempt.element)
    checkpoints.runner.mkdir(parents=True, exist_ok=True)
    if hasattr(runner, "load_state"):
        saved = checkpoints.saved_preemption()
        first = None if attempt.element == REDUCER else config.job.runner_state_path
        runner.load_state(str(saved) if saved else first)
    elif config.job.runner_state_path and attempt.element != REDUCER and rank.context.rank == 0:
        text = (
            f"job.runner_state_path is given to load_state(), which {config[key]._target_} lacks, so Reprise loads "
            "nothing from it and training starts at step 0. To fork a run from its checkpoint, add that method."
        )
        add_note(attempt.run, "runner-state-path", text)
    # Only rank 0 raises on a signal. If another rank exited first, rank 0 could lose a peer before it has saved.
    if rank.context.rank == 0:
        rank.interruption.raise_on(lambda: _raising_signals(rank, runner))
    try:
        try:
            getattr(runner, method)()
        finally:
            rank.interruption.stop_raising()
            # A runner that saves by itself will not repeat these steps, so their rows must reach the disk.
            with suppress(OSError):
                rank.flush_rows()
    except Interrupted:
        if rank.context.rank == 0 and hasattr(runner, "save_state"):
            _save_state(runner, checkpoints, attempt.number)
        raise


def _show_info_messages() -> None:
    """Print `logging.info`, as fairchem and Hydra do. No handler is added, so `basicConfig` still works."""
    logging.root.setLevel(logging.INFO)
    if logging.lastResort:
        logging.lastResort.setLevel(logging.INFO)


def _build(node: DictConfig, key: str, *, is_recursive: bool) -> Any:
    """Instantiate `node`. A failure is raised as the user's own exception, without Hydra's wrappers."""
    try:
        return hydra.utils.instantiate(node, **({} if is_recursive else {"_recursive_": False}))
    except InstantiationException as error:
        cause: BaseException = error
        while cause.__cause__ and _is_hydra_wrapper(cause):
            cause = cause.__cause__
        target = re.match(r"Error locating target '(.*?)'", str(error))
        missing = getattr(cause, "name", None)
        is_a_part_of_it = target and missing and f".{missing}." in f".{target[1]}."
        if target and is_a_part_of_it and isinstance(cause, AttributeError | ModuleNotFoundError):
            raise BadInput(f"{key}: _target_ {target[1]} was not found: there is no {missing}.") from None
        raise cause from cause.__cause__


def _is_hydra_wrapper(error: BaseException) -> bool:
    return isinstance(error, InstantiationException) or str(error).startswith("Error loading '")


def _set_if_mutable(runner: Any, name: str, value: Any) -> None:
    """Set an attribute on the runner, unless its class is frozen or has only slots."""
    if hasattr(runner, "__dict__") and not getattr(
        getattr(runner, "__dataclass_params__", None), "frozen", False
    ):
        setattr(runner, name, value)


def _raising_signals(rank: Rank, runner: Any) -> Collection[int]:
    if rank.is_in_loop:
        return ()  # The loop handles the signal at its next step boundary.
    # A runner that cannot save ignores the advance warning, and uses the time to try to finish.
    return signals.STOP_SIGNALS if hasattr(runner, "save_state") else signals.TERMINATING


def _save_state(runner: Any, checkpoints: CheckpointFolder, attempt: int) -> None:
    """Call the runner's `save_state`. If it has saved, make that the state to resume from, and delete the old one."""
    earlier = checkpoints.saved_preemption()
    if not runner.save_state(str(checkpoints.preemption(attempt)), is_preemption=True):
        return
    write_json(checkpoints.preemption_pointer, with_version({"attempt": attempt}))
    if earlier and earlier.is_symlink():
        earlier.unlink()
    elif earlier and not checkpoints.preemption(attempt).resolve().is_relative_to(earlier.resolve()):
        shutil.rmtree(earlier, ignore_errors=True)
