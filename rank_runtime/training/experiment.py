"""The runner behind `reprise launch`: it builds the user's experiment from a config, and calls one method."""

import importlib
import importlib.util
import logging
import os
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rank_runtime.errors import BadInput
from rank_runtime.hooks.imports import MpiGuard
from rank_runtime.loop.rank import current_rank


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


class ExperimentRunner:
    """Builds the class `runner.entry` from `runner.config`, and calls the method that the config names.

    Stored configs hold this class's import path, so it must not move.
    """

    def run(self) -> None:
        context = current_rank().context
        entry = context.config.runner.entry
        config = _with_attributes(OmegaConf.to_container(context.config.runner.config, resolve=True))
        _set_log_level()
        guard = MpiGuard(context.world_size)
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
