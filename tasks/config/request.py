"""From what the user asked for to the config of each element."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.config.compose import compose
from prefect_reprise.tasks.config.layers import merge_layer, new_keys, read_layer
from prefect_reprise.tasks.config.overrides import Override, apply_overrides
from prefect_reprise.tasks.config.references import with_secrets_as_references
from prefect_reprise.tasks.config.resolve import Resolver
from prefect_reprise.tasks.config.suggestions import nearest_key
from prefect_reprise.tasks.config.sweeps import Sweep, read_sweep
from rank_runtime.config.elements import Config, Configs
from rank_runtime.config.trees import dotted
from rank_runtime.errors import BadInput
from rank_runtime.record.folder import RunFolder
from rank_runtime.secrets import redact
from rank_runtime.supervisor.world import World

_SAME_IN_ALL_ELEMENTS = (
    *("scheduler", "device_type", "project", "group", "run_name", "run_dir", "timestamp_id"),
    *("code", "inputs", "store"),
)


@dataclass(frozen=True)
class Layers:
    """What lies below and above the files and the sweep."""

    base: Config
    overrides: Sequence[Override] = ()
    top: Sequence[Config] = ()


@dataclass(frozen=True)
class Request:
    """From the command line, or from a deployment's parameters."""

    config: str
    overrides: Sequence[str] = ()
    project_dir: str | None = None
    tags: Sequence[str] = ()
    config_files: Sequence[str] = ()
    array: str | None = None
    subset: Sequence[int] = ()
    world: World | None = None
    """The ranks that have been started for it, whose shape wins over the config's."""

    @property
    def project(self) -> Path:
        return Path(self.project_dir or ".").expanduser().resolve()

    @property
    def default_name(self) -> str:
        return Path(self.config).stem

    def words(self) -> list[str]:
        """The command line, after `reprise`."""
        return ["run", self.config, *self.overrides, *self._options("--config-files")]

    def _options(self, files_flag: str) -> list[str]:
        options = {
            files_flag: self.config_files,
            "--array": [self.array] if self.array else [],
            "--subset": list(map(str, self.subset)),
            "--tags": self.tags,
        }
        return [word for flag, values in options.items() if values for word in (flag, *values)]

    def launch_info(self) -> dict[str, Any]:
        def safe(words: Sequence[str]) -> list[str]:
            return [redact(with_secrets_as_references(word)) for word in words]

        command = shlex.join(["reprise", *safe(self.words())])
        return {"cmd": command, "args_cfg_path": self.config, "args_override": safe(self.overrides)}

    def read(self, locate: Callable[[str], Path]) -> Layers:
        return Layers(*compose(locate(self.config), self.overrides))

    def translate(self, config: Config, element: int) -> Config:
        """For front doors whose files have another shape."""
        return config

    def furnish(self, run: RunFolder) -> None:
        """Add to a new run folder what only this front door has."""

    def output_folders(self) -> list[Path]:
        """Beside `job.run_dir`. They are no code, even inside the project."""
        return []


def _shaped_by(world: World, config: Config) -> Config:
    ranks_per_node = world.size // world.num_nodes
    shape = {"mode": "local", "num_nodes": world.num_nodes, "ranks_per_node": ranks_per_node}
    shaped: Config = merge_layer(config, {"job": {"scheduler": shape}})
    reducer = shaped["job"]["scheduler"].get("reducer")
    if isinstance(reducer, dict) and isinstance(wanted := reducer.get("ranks_per_node"), int):
        shaped["job"]["scheduler"]["reducer"] = reducer | {"ranks_per_node": min(wanted, ranks_per_node)}
    return shaped


def read_configs(
    request: Request, locate: Callable[[str], Path], resolver: Resolver
) -> tuple[Configs, list[str]]:
    """Also returns warnings. Layers, lowest first: the config, its further files, an element's files, its own
    values, and the overrides."""
    layers = request.read(locate)
    layer_in = cache(lambda name: read_layer(locate(name)))
    sweep = read_sweep(locate(request.array)) if request.array else Sweep([])
    warnings: dict[str, str] = {}

    def config_of(element: int) -> Config:
        entries = sweep.entries_of(element)
        files = [*request.config_files, *(name for entry in entries for name in entry.config_files)]
        config = layers.base
        for layer in [*map(layer_in, files), *(entry.config for entry in entries), *layers.top]:
            for key in set(new_keys(config, layer)) - warnings.keys():
                hint = nearest_key(key, (name for name, _ in dotted(config)))
                warnings[key] = f"{key} is set by a layer, but no layer below has it.{hint}"
            config = merge_layer(config, layer)
        config = request.translate(apply_overrides(config, layers.overrides), element)
        if request.world:
            config = _shaped_by(request.world, config)
        if request.array:
            config = merge_layer(config, {"job": {"scheduler": {"num_array_jobs": len(sweep)}}})
        return resolver.resolve(config, [*(tag for entry in entries for tag in entry.tags), *request.tags])

    alike = None if request.array else config_of(0)
    size = alike["job"]["scheduler"]["num_array_jobs"] if alike else len(sweep)
    for index in (index for index in request.subset if index not in range(size)):
        raise BadInput(f"--subset {index}: the elements are 0 to {size - 1}.")
    if alike and not request.subset:
        configs = Configs(alike)
    else:
        indices = sorted(set(request.subset)) or range(size)
        configs = Configs.from_elements((index, alike or config_of(index)) for index in indices)
        _check_variation(configs)
    return configs, [*warnings.values(), *resolver.typed_secrets.warnings.values()]


def _check_variation(configs: Configs) -> None:
    for index, changes in (configs.changes or {}).items():
        for change in changes:
            section, *below = path = change["path"]
            comes_or_goes = section not in configs.first or not (below or "value" in change)
            if (
                comes_or_goes
                or section == "reducer"
                or (section == "job" and below[0] in _SAME_IN_ALL_ELEMENTS)
            ):
                raise BadInput(
                    f"Element {index} of the sweep changes {'.'.join(map(str, path))}, which all elements of a run "
                    "share. Set it outside the sweep, or launch a run for each value."
                )
