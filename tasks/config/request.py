"""From what the user asked for to the config of each element."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rank_runtime.errors import BadInput
from rank_runtime.record.configs import Config, Configs
from rank_runtime.record.secrets import redact
from tasks.config.compose import compose
from tasks.config.layers import laid_over, new_keys, read_layer
from tasks.config.overrides import apply_overrides
from tasks.config.references import with_secrets_as_references
from tasks.config.resolve import Resolver
from tasks.config.suggestions import dotted, nearest_key
from tasks.config.sweeps import Sweep, read_sweep

_SAME_IN_ALL_ELEMENTS = (
    *("scheduler", "device_type", "project", "group", "run_name", "run_dir", "timestamp_id"),
    *("code", "inputs", "store"),
)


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

    @property
    def project(self) -> Path:
        return Path(self.project_dir or ".").expanduser().resolve()

    def launch_info(self) -> dict[str, Any]:
        overrides = [redact(with_secrets_as_references(override)) for override in self.overrides]
        options = {
            "--config-files": self.config_files,
            "--array": [self.array] if self.array else [],
            "--subset": list(map(str, self.subset)),
            "--tags": self.tags,
        }
        flags = [word for flag, values in options.items() if values for word in (flag, *values)]
        command = shlex.join(["reprise", "run", self.config, *overrides, *map(redact, flags)])
        return {"cmd": command, "args_cfg_path": self.config, "args_override": overrides}


def read_configs(
    request: Request, locate: Callable[[str], Path], resolver: Resolver
) -> tuple[Configs, list[str]]:
    """Also returns warnings. Layers, lowest first: the config, its further files, an element's files, its own
    values, and the overrides."""
    base, overrides = compose(locate(request.config), request.overrides)
    layer_in = cache(lambda name: read_layer(locate(name)))
    sweep = read_sweep(locate(request.array)) if request.array else Sweep([])
    warnings: dict[str, str] = {}

    def config_of(element: int) -> Config:
        entries = sweep.entries_of(element)
        files = [*request.config_files, *(name for entry in entries for name in entry.config_files)]
        config = base
        for layer in [*map(layer_in, files), *(entry.config for entry in entries)]:
            for key in set(new_keys(config, layer)) - warnings.keys():
                hint = nearest_key(key, (name for name, _ in dotted(config)))
                warnings[key] = f"{key} is set by a layer, but no layer below has it.{hint}"
            config = laid_over(config, layer)
        config = apply_overrides(config, overrides)
        if request.array:
            config = laid_over(config, {"job": {"scheduler": {"num_array_jobs": len(sweep)}}})
        return resolver.resolve(config, [*(tag for entry in entries for tag in entry.tags), *request.tags])

    alike = None if request.array else config_of(0)
    size = alike["job"]["scheduler"]["num_array_jobs"] if alike else len(sweep)
    for index in (index for index in request.subset if index not in range(size)):
        raise BadInput(f"--subset {index}: the elements are 0 to {size - 1}.")
    if alike and not request.subset:
        return Configs(alike), list(warnings.values())
    configs = Configs.of_each(
        (index, alike or config_of(index)) for index in sorted(request.subset) or range(size)
    )
    _check_variation(configs)
    return configs, list(warnings.values())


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
