"""The runner behind `reprise launch`: it builds the user's experiment from a config, and calls one method."""

import importlib
import importlib.util
import logging
import os
import sys
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rank_runtime.errors import BadInput
from rank_runtime.training.rank import current_rank

_SET_BY_MPI_LAUNCHERS = ("PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")


class AttributeDict(dict[Any, Any]):
    """A dict whose keys can also be read and set as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"the config has no {name}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def _with_attributes(tree: Any) -> Any:
    if isinstance(tree, dict):
        return AttributeDict({key: _with_attributes(value) for key, value in tree.items()})
    return list(map(_with_attributes, tree)) if isinstance(tree, list) else tree


def _mpi_world_error(world_size: int) -> BadInput:
    return BadInput(
        f"The experiment uses mpi4py, but its COMM_WORLD would not span the {world_size} ranks. Start it as "
        f"`mpirun -n {world_size} reprise launch ...`, or on Slurm set job.scheduler.mpi=pmix."
    )


class _MpiGuard:
    """An import hook that refuses mpi4py if no MPI launcher started the ranks.

    Each rank would otherwise silently get a COMM_WORLD of size one.
    """

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size

    def find_spec(self, name: str, *_: object) -> None:
        if name == "mpi4py.MPI" and not any(variable in os.environ for variable in _SET_BY_MPI_LAUNCHERS):
            raise _mpi_world_error(self._world_size)

    def check(self) -> None:
        """Raise if MPI has been initialized with another number of ranks than the job has."""
        if (
            (mpi := sys.modules.get("mpi4py.MPI"))
            and mpi.Is_initialized()
            and mpi.COMM_WORLD.size != self._world_size
        ):
            raise _mpi_world_error(self._world_size)


class ExperimentRunner:
    """Builds the class `runner.entry` from `runner.config`, and calls the method that the config names.

    Stored configs hold this class's import path, so it must not move.
    """

    def run(self) -> None:
        context = current_rank().context
        entry = context.config.runner.entry
        config = _with_attributes(OmegaConf.to_container(context.config.runner.config, resolve=True))
        _set_log_level()
        guard = _MpiGuard(context.world_size)
        if context.world_size > 1:
            sys.meta_path.insert(0, guard)
        _update_global_config(config)
        module, _, name = entry.rpartition(".")
        if not module or not (kind := getattr(importlib.import_module(module), name, None)):
            raise BadInput(f"--entry {entry}: there is no such class.")
        guard.check()
        experiment = kind(config)
        guard.check()
        if not callable(method := getattr(experiment, str(config.call), None)):
            raise BadInput(f"call={config.call}: {entry} has no such method.")
        method()
        guard.check()


def _set_log_level() -> None:
    level = os.environ.get("LOGLEVEL", "INFO").upper()
    if not level.isdecimal() and level not in logging.getLevelNamesMapping():
        raise BadInput(f"LOGLEVEL={level}: choose DEBUG, INFO, WARNING, ERROR or CRITICAL.")
    logging.basicConfig(level=int(level) if level.isdecimal() else level)


def _update_global_config(config: AttributeDict) -> None:
    """Copy the config into `config.GLOBAL_CONFIG`, if the user's project has one."""
    spec = importlib.util.find_spec("config")
    if spec and spec.origin and Path(spec.origin).resolve().is_relative_to(Path.cwd()):
        shared = getattr(importlib.import_module("config"), "GLOBAL_CONFIG", None)
        if shared is not None:
            shared.update(config)
