"""Running one job of a Hydra sweep that `hydra/launcher=reprise` has launched.

The app runs as `__main__`, so that it registers its resolvers and config classes. Its `@hydra.main` function then
gets the config that was composed at the launch, in place of one from the command line.
"""

import json
import logging
import os
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import hydra
from hydra._internal.callbacks import Callbacks
from hydra.conf import HydraConf
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime, run_job, setup_globals
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from rank_runtime.config.script import ESCAPED_MISSING, HydraJob
from rank_runtime.config.trees import dotted, map_strings
from rank_runtime.loop.recorder import Recorder
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.files import write_json
from rank_runtime.record.rows import storable_number
from rank_runtime.secrets import redact

_MAX_LOGGED_VALUES = 20
_SETTINGS: DictConfig = OmegaConf.structured(HydraConf)
"""The `hydra` node. It is built on import, so that a warm rank finds it ready."""
_DEFAULT_SETTINGS: Any = OmegaConf.to_container(_SETTINGS)
# OmegaConf's parser learns its grammar as it goes, which a warm rank then need not repeat.
OmegaConf.to_container(OmegaConf.create({"a": {"b": 1}, "c": "${a.b}/x.log", "d": "${a.b}"}), resolve=True)


class HydraJobRunner:
    """What `hooks.libraries` calls in place of Hydra's own start."""

    def __init__(self, job: HydraJob, attempt: Attempt, rank: int, recorder: Callable[[], Recorder]) -> None:
        self._job, self._attempt, self._rank, self._recorder = job, attempt, rank, recorder
        self._launch_folder = os.getcwd()

    def before_compose(self) -> None:
        """Start Hydra only if the app composes a further config, since that takes longer than a short job."""
        if HydraConfig.initialized() and not GlobalHydra.instance().is_initialized():
            job = self._job
            name, version = job.settings["job"]["name"], job.settings["runtime"]["version_base"]
            if job.config_dir:
                hydra.initialize_config_dir(
                    os.path.join(self._launch_folder, job.config_dir), name, version_base=version
                )
            else:
                hydra.initialize(None, name, version_base=version)

    def run(self, task: Callable[..., Any]) -> NoReturn:
        """Run the job, and end the script. The code after the call belongs to the launching process."""
        value = _run(task, self._job, self._attempt, self._launch_folder)
        if self._rank == 0:
            _record_return_value(value, self._attempt, self._recorder)
        for handler in logging.root.handlers:  # With a file open, a warm rank exits slowly.
            if isinstance(handler, logging.FileHandler):
                handler.close()
        sys.exit(0)


def _run(task: Callable[..., Any], job: HydraJob, attempt: Attempt, launch_folder: str) -> Any:
    settings = _with_missing_values(job.settings)
    settings["runtime"]["cwd"] = launch_folder
    settings["job"]["id"] = f"{attempt.run.facts.run_id}_{attempt.element}"
    with flag_override(_SETTINGS, "struct", False):
        _SETTINGS.merge_with(_changes(settings, _DEFAULT_SETTINGS))
    config = OmegaConf.create(_with_classes(_with_missing_values(job.config), job.classes, ""))
    with flag_override(config, ["struct", "readonly", "no_deepcopy_set_nodes"], [False, False, True]):
        config.hydra = _SETTINGS
    OmegaConf.set_struct(config, True)
    cache = OmegaConf.get_cache(config)
    for resolver, arguments, value in job.cache:
        cache[resolver][tuple(arguments)] = value
    setup_globals()
    JobRuntime().set("name", config.hydra.job.name)
    context = HydraContext(config_loader=None, callbacks=Callbacks(config))  # type: ignore[arg-type]
    return run_job(task, config, "hydra.sweep.dir", "hydra.sweep.subdir", context).return_value


def _changes(tree: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Leave out what equals its default, since OmegaConf is slow to merge."""
    return {
        key: _changes(value, defaults[key])
        if isinstance(value, dict) and isinstance(defaults.get(key), dict)
        else value
        for key, value in tree.items()
        if key not in defaults or value != defaults[key]
    }


def _with_missing_values(tree: dict[Any, Any]) -> Any:
    return map_strings(lambda text: "???" if text == ESCAPED_MISSING else text, tree)


def _with_classes(tree: Any, classes: dict[str, str], path: str) -> Any:
    """Turn the nodes that were structured configs back into such. One whose class has no name to import stays plain."""
    if isinstance(tree, list):
        return [_with_classes(each, classes, f"{path}/{index}") for index, each in enumerate(tree)]
    if not isinstance(tree, dict):
        return tree
    children = {key: _with_classes(each, classes, f"{path}/{key}") for key, each in tree.items()}
    if path in classes:
        with suppress(ImportError, AttributeError, ValueError, OmegaConfBaseException):
            node = OmegaConf.structured(pkgutil.resolve_name(classes[path]))
            with flag_override(node, ["struct", "readonly", "no_deepcopy_set_nodes"], [False, False, True]):
                for key, each in children.items():
                    node[key] = each
            return node
    return children


def _record_return_value(value: Any, attempt: Attempt, recorder: Callable[[], Recorder]) -> None:
    """Leave the value for the sweeper as JSON, and log its numbers, so that they show and a rerun compares them."""
    plain = map_strings(redact, json.loads(json.dumps(value, default=_as_plain, skipkeys=True)))
    write_json(attempt.folder.return_value, plain)
    numbers = [pair for pair in dotted({"return_value": plain}) if isinstance(pair[1], int | float)]
    if logged := {name: storable_number(each) for name, each in numbers[:_MAX_LOGGED_VALUES]}:
        recorder().add_metrics({"step": None}, logged)


def _as_plain(value: Any) -> Any:
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True)
    return value.tolist() if hasattr(value, "tolist") else repr(value)
