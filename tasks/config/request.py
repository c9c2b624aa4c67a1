"""What the user asks to launch, and reading the config of each element from it."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.config.compose import chooses_a_group, compose
from prefect_reprise.tasks.config.hydra_values import with_hydra_values
from prefect_reprise.tasks.config.layers import added_keys, merge_layer, read_layer
from prefect_reprise.tasks.config.multirun import Multirun
from prefect_reprise.tasks.config.overrides import Override, apply_overrides, parse_override, split_boxes
from prefect_reprise.tasks.config.references import escape_interpolations, redact_argument
from prefect_reprise.tasks.config.resolve import Resolver
from prefect_reprise.tasks.config.sweeps import Sweep, read_sweep
from prefect_reprise.tasks.find import folder_name
from rank_runtime.config.elements import Config, Configs
from rank_runtime.config.paths import absolute
from rank_runtime.config.schema import MAX_ELEMENTS
from rank_runtime.config.script import ESCAPED_MISSING
from rank_runtime.config.trees import dotted
from rank_runtime.errors import BadInput
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.supervisor.world import World
from rank_runtime.wording import nearest_key

_SAME_IN_ALL_ELEMENTS = (
    *("scheduler", "device_type", "project", "group", "run_name", "run_dir", "timestamp_id"),
    *("code", "inputs", "store"),
)
_PLACEMENT_KEYS = tuple(
    f"job.{key}."
    for key in (
        *(
            "project",
            "group",
            "run_name",
            "run_dir",
            "timestamp_id",
            "store",
            "tags",
            "echo",
            "wandb",
            "telemetry",
        ),
        *(
            "metrics",
            "recovery",
            "regression",
            "verify",
            "scheduler.slurm",
            "scheduler.reducer.slurm",
            "scheduler.evaluator.slurm",
        ),
        *("scheduler.mode", "scheduler.launcher", "scheduler.max_parallel", "scheduler.elements_per_job"),
    )
)


def is_placement_key(key: str) -> bool:
    """True of the dotted keys that say where a run goes and how it is looked after, and not what it computes."""
    return f"{key}.".startswith(_PLACEMENT_KEYS)


@dataclass(frozen=True)
class Trigger:
    """The deployment that has started a run. A schedule in Slurm stands in for one."""

    deployment: str
    is_scheduled: bool
    parameters: dict[str, Any]
    """The deployment's own parameters, before any that were given for this run."""


@dataclass(frozen=True)
class ConfigLayers:
    """The layers of a config that a request supplies, apart from its further files and its sweep."""

    base: Config
    """The lowest layer."""
    overrides: Sequence[Override] = ()
    """These are applied last."""
    command_line: Sequence[Config] = ()
    """These are merged after the files and the sweep entries, and before the overrides."""


@dataclass(frozen=True)
class Request:
    """What the user asks to launch, from the command line or from a deployment's parameters.

    The methods describe `reprise run`. The commands in `tasks.compat` override them.
    """

    config: str
    overrides: Sequence[str] = ()
    project_dir: str | None = None
    tags: Sequence[str] = ()
    config_files: Sequence[str] = ()
    array: str | None = None
    """The name of a sweep file."""
    subset: Sequence[int] = ()
    world: World | None = None
    """The ranks that torchrun, srun or mpirun has already started, if any. Their number wins over the config's."""
    script_args: Sequence[str] = ()
    """The arguments after `--`, which join `script.args` as they are."""
    trigger: Trigger | None = None
    multirun: bool = False
    """Whether overrides such as `lr=1,2` make a sweep."""
    is_from_flow: bool = False
    """If so, a message names parameters, and not options."""

    @staticmethod
    def from_parameters(parameters: dict[str, Any], **fields: Any) -> "Request":
        """Return the request that these parameters of the `train` flow make."""
        names = ("overrides", "tags", "config_files", "array", "subset", "script_args", "multirun")
        given = {name: parameters[name] for name in names if parameters.get(name)}
        given |= {"overrides": split_boxes(given.get("overrides")), "is_from_flow": True}
        return Request(parameters.get("config") or "", **given, **fields)

    @property
    def is_experiment(self) -> bool:
        """True if it changes what is computed, from what its deployment or else its config alone would compute."""
        usual = Request.from_parameters(self.trigger.parameters if self.trigger else {})
        return self._computation() != replace(usual, config=self.config)._computation()

    def _computation(self) -> list[str]:
        overrides = [
            each for each in self.overrides if not is_placement_key(each.lstrip("+~").partition("=")[0])
        ]
        return replace(self, overrides=overrides, tags=()).command_line()

    @property
    def project(self) -> Path:
        """The folder at which relative paths start."""
        return Path(self.project_dir or ".").expanduser().resolve()

    @property
    def default_name(self) -> str:
        """The default of `job.run_name`."""
        return Path(self.config).stem

    @property
    def elements_differ(self) -> bool:
        """Whether each element needs a config of its own."""
        return bool(self.array or self.multirun)

    def command_line(self) -> list[str]:
        """Return the arguments of the `reprise` command that makes this request."""
        script_args = ["--", *self.script_args] if self.script_args else []
        start = ["run", *(["-m"] * self.multirun), self.config]
        return [*start, *self.overrides, *self._option_arguments("--config-files"), *script_args]

    def _option_arguments(self, files_flag: str) -> list[str]:
        options = {
            files_flag: self.config_files,
            "--array": [self.array] if self.array else [],
            "--subset": list(map(str, self.subset)),
            "--tags": self.tags,
        }
        return [argument for flag, values in options.items() if values for argument in (flag, *values)]

    def launch_info(self) -> dict[str, Any]:
        """Return the record of how the run was launched, without secrets."""
        return {
            "cmd": shlex.join(["reprise", *map(redact_argument, self.command_line())]),
            "args_cfg_path": self.config,
            "args_override": list(map(redact_argument, self.overrides)),
            "args_other": self._other_arguments(),
            "deployment": self.trigger and self.trigger.deployment,
            "is_scheduled": bool(self.trigger and self.trigger.is_scheduled),
            "is_experiment": self.is_experiment,
        }

    def _other_arguments(self) -> dict[str, Any] | None:
        """What `reprise bisect` needs besides to read the config at another commit. Only `reprise run` has that."""
        if type(self) is not Request or self.world:
            return None
        return {
            "config_files": list(self.config_files),
            "array": self.array,
            "multirun": self.multirun,
            "subset": list(self.subset),
            "script_args": list(map(redact_argument, self.script_args)),
        }

    def read_layers(self, locate: Callable[[str], Path]) -> ConfigLayers:
        """Read the main config. `locate` turns the name of a file into its path."""
        if self.config.endswith(".py"):
            return ConfigLayers(
                _config_of_script(absolute(self.config, self.project), self.project),
                list(map(parse_override, self.overrides)),
            )
        base, overrides = compose(locate(self.config), self.overrides)
        if self.script_args and base.get("runner"):
            # A runner takes no arguments, so `--` only ends the options, as it does for any command.
            base, overrides = compose(locate(self.config), [*self.overrides, *self.script_args])
        return ConfigLayers(base, overrides)

    def translate(self, config: Config, element: int) -> Config:
        """Turn an element's merged layers into a config with Reprise's sections."""
        return with_script_args(with_hydra_values(config, self.project), self.script_args)

    def warnings(self) -> list[str]:
        """Return what the user should know about how this command's options were understood."""
        return []

    def check_configs(self, configs: Configs) -> None:
        """Raise BadInput if this command cannot start these elements. A dry run does not call it."""

    def add_files(self, run: RunFolder) -> None:
        """Add this command's own files to a new run folder."""

    def output_folders(self) -> list[Path]:
        """Return the folders, other than `job.run_dir`, that hold outputs and must stay out of the snapshot."""
        return []


def _config_of_script(path: Path, project: Path) -> Config:
    """Return the config of `reprise run train.py`, which has no file."""
    file = os.path.relpath(path.parent.resolve() / path.name, project)
    return {
        "job": {"project": folder_name(project), "scheduler": {"mode": "auto"}},
        "script": {"file": escape_interpolations(file), "args": [], "flags": {}},
    }


def with_script_args(config: Config, arguments: Sequence[str]) -> Config:
    """Return the config with further arguments for its script, which reach it as they are."""
    if not arguments or not isinstance(script := config.get("script"), dict):
        return config
    earlier = script.get("args") or []
    if not isinstance(earlier, list):
        earlier = shlex.split(earlier) if isinstance(earlier, str) else [earlier]
    literal = (ESCAPED_MISSING if each == "???" else escape_interpolations(each) for each in arguments)
    return config | {"script": script | {"args": [*earlier, *literal]}}


def _refuse_stray_sweeps(request: Request, config: Config, overrides: Sequence[Override]) -> None:
    """Without `multirun`, an override that looks like a sweep would turn a number into text."""
    for override in overrides:
        written = override.text.partition("=")[2]
        looks_swept = (
            override.value == written and re.search(r",|^\w+\(.*\)$", written) and "${" not in written
        )
        if looks_swept and type(dict(dotted(config)).get(override.key)) in (int, float):
            switch = "turn on `multirun`" if request.is_from_flow else "add -m"
            raise BadInput(
                f"{override.text} would set the number {override.key} to text. For a sweep, {switch}. "
                f"For text, write {override.key}=\"'{written}'\"."
            )


def _fit_to_world(world: World, config: Config) -> Config:
    """Return `config` with the numbers of nodes and ranks that have already been started."""
    ranks_per_node = world.size // world.num_nodes
    shape = {"mode": "local", "num_nodes": world.num_nodes, "ranks_per_node": ranks_per_node}
    fitted: Config = merge_layer(config, {"job": {"scheduler": shape}})
    reducer = fitted["job"]["scheduler"].get("reducer")
    if isinstance(reducer, dict) and isinstance(wanted := reducer.get("ranks_per_node"), int):
        fitted["job"]["scheduler"]["reducer"] = reducer | {"ranks_per_node": min(wanted, ranks_per_node)}
    return fitted


def read_configs(
    request: Request, locate: Callable[[str], Path], resolver: Resolver
) -> tuple[Configs, list[str]]:
    """Return the resolved config of each element, and warnings for the user.

    The layers are, lowest first: the main config, the further files, the element's files, the element's values,
    and the command line.
    """
    multirun = Multirun.parse(request.overrides if request.multirun else [], locate(request.config).parent)
    layers_of = _layer_reader(request, multirun, locate)
    layer_of_file = cache(lambda name: read_layer(locate(name)))
    sweep = read_sweep(locate(request.array)) if request.array else Sweep([])
    warnings: dict[str, str] = {}
    swept_size = len(sweep) * multirun.size if request.array or request.multirun else None
    if swept_size and swept_size > MAX_ELEMENTS:
        raise BadInput(f"The sweep has more than {MAX_ELEMENTS:,} elements, which is the limit.")

    def config_of(element: int) -> Config:
        entries, layers = sweep.entries_of(element), layers_of(element // len(sweep))
        files = [*request.config_files, *(name for entry in entries for name in entry.config_files)]
        config = layers.base
        for layer in [*map(layer_of_file, files), *(entry.config for entry in entries), *layers.command_line]:
            for key in set(added_keys(config, layer)) - warnings.keys():
                hint = nearest_key(key, (name for name, _ in dotted(config)))
                warnings[key] = f"{key} is set by a layer, but no layer below has it.{hint}"
            config = merge_layer(config, layer)
        _refuse_stray_sweeps(request, config, layers.overrides)
        config = request.translate(apply_overrides(config, layers.overrides), element)
        if request.world:
            config = _fit_to_world(request.world, config)
        if swept_size:
            config = merge_layer(config, {"job": {"scheduler": {"num_array_jobs": swept_size}}})
        return resolver.resolve(config, [*(tag for entry in entries for tag in entry.tags), *request.tags])

    # Without a sweep file all elements have the same config, which is resolved only once.
    common = None if request.elements_differ else config_of(0)
    size = swept_size or (common or layers_of(0).base)["job"]["scheduler"]["num_array_jobs"]
    for index in (index for index in request.subset if index not in range(size)):
        raise BadInput(f"--subset {index}: the elements are 0 to {size - 1}.")
    if common and not request.subset:
        configs = Configs(common)
    else:
        indices = sorted(set(request.subset)) or range(size)
        configs = Configs.from_elements((index, common or config_of(index)) for index in indices)
        check_shared_keys(configs)
    return configs, [*request.warnings(), *warnings.values(), *resolver.inline_secrets.warnings.values()]


def _layer_reader(
    request: Request, multirun: Multirun, locate: Callable[[str], Path]
) -> Callable[[int], ConfigLayers]:
    """Return the layers of each of the multirun's combinations. Hydra, which is slow, composes only for new groups."""
    if not request.multirun:
        layers = request.read_layers(locate)
        return lambda _: layers
    parse, folder = cache(parse_override), locate(request.config).parent
    is_group = cache(lambda text: not request.config.endswith(".py") and chooses_a_group(parse(text), folder))
    composed = cache(lambda groups: replace(request, overrides=groups).read_layers(locate))

    def layers_of(combination: int) -> ConfigLayers:
        overrides = multirun.overrides_of(combination)
        layers = composed(tuple(filter(is_group, overrides)))
        return replace(
            layers, overrides=[*(parse(each) for each in overrides if not is_group(each)), *layers.overrides]
        )

    return layers_of


def check_shared_keys(configs: Configs) -> None:
    """Refuse a sweep that varies what all elements of a run must share."""
    for index, changes in (configs.changes or {}).items():
        for change in changes:
            section, *below = path = change["path"]
            adds_or_removes_section = section not in configs.first or not (below or "value" in change)
            if (
                adds_or_removes_section
                or section == "reducer"
                or (section == "job" and below[0] in _SAME_IN_ALL_ELEMENTS)
            ):
                raise BadInput(
                    f"Element {index} of the sweep changes {'.'.join(map(str, path))}, which all elements of a run "
                    "share. Set it outside the sweep, or launch a run for each value."
                )


def request_of(run: RunFolder, project: Path) -> Request | None:
    """Return the request that made the run, or None if that was not `reprise run` or the `train` flow."""
    launch = read_yaml(run.launch_info_file)
    if (others := launch.get("args_other", {})) is None:
        return None
    return Request(launch["args_cfg_path"], launch["args_override"], str(project), **others)
