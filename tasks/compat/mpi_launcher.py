"""`reprise launch`, which takes the command line and the config files of the MPI sweep launcher."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from prefect_reprise.tasks.config.layers import as_layer, merge_layer, read_layer
from prefect_reprise.tasks.config.overrides import parse_key_value
from prefect_reprise.tasks.config.references import escape_interpolations
from prefect_reprise.tasks.config.request import ConfigLayers, Request
from prefect_reprise.tasks.config.sweeps import read_sweep
from prefect_reprise.tasks.config.yaml_files import parse_yaml
from rank_runtime.config.elements import Config, Configs
from rank_runtime.config.schema import EXPERIMENT_RUNNER
from rank_runtime.config.trees import map_strings
from rank_runtime.errors import BadInput

DEFAULT_FILE = "configs/default.yaml"
DEFAULT_ENTRY = "experiment.Experiment"


@dataclass(frozen=True)
class ExperimentRequest(Request):
    """A request of `reprise launch`. Every key of its config but `job` belongs to the user's experiment class."""

    entry: str = DEFAULT_ENTRY
    job_type: str | None = None
    task_id: int | None = None
    """The value of SLURM_ARRAY_TASK_ID, if the user submitted a Slurm array and gave no sweep file."""

    @property
    def default_name(self) -> str:
        return Path(self.array).stem if self.array else "experiment"

    def command_line(self) -> list[str]:
        return [
            "launch",
            *self._option_arguments("--config_files"),
            *(["--config", *self.overrides] if self.overrides else []),
            *(["--job_type", self.job_type] if self.job_type else []),
            *(["--entry", self.entry] if self.entry != DEFAULT_ENTRY else []),
        ]

    def for_array_task(self, task_id: int) -> Self:
        """Return this request for one task of the user's Slurm array. Ids count from 1, within the subset if any."""
        if not self.array:
            return replace(self, task_id=task_id)
        elements = self.subset or range(len(read_sweep(self.project / self.array)))
        if not 1 <= task_id <= len(elements):
            raise BadInput(
                f"SLURM_ARRAY_TASK_ID={task_id}: task ids count from 1. Use --array=1-{len(elements)}."
            )
        return replace(self, subset=[elements[task_id - 1]])

    def read_layers(self, locate: Callable[[str], Path]) -> ConfigLayers:
        path = locate(self.config)
        if not path.exists() and not self.config_files:
            raise BadInput(
                f"There is no {path}. Run this in the project's top folder, or give --config_files."
            )
        # MPI can be initialised only once under one mpirun, so crashed ranks cannot be restarted there.
        recovery = {"max_restarts": 0} if self.world else {}
        base = merge_layer(
            {"job": {"wandb": {}, "recovery": recovery}}, read_layer(path) if path.exists() else {}
        )
        job_type = [{"job": {"wandb": {"job_type": self.job_type}}}] if self.job_type else []
        return ConfigLayers(base, command_line=[*map(_parse_config_argument, self.overrides), *job_type])

    def translate(self, config: Config, element: int) -> Config:
        experiment = {key: value for key, value in config.items() if key != "job"}
        if not experiment.get("call"):
            raise BadInput(f"The config has no `call`. Set it to the method of {self.entry} that is to run.")
        experiment["task_id"] = element + 1 if self.task_id is None else self.task_id
        runner = {
            "_target_": EXPERIMENT_RUNNER,
            "entry": self.entry,
            "config": map_strings(escape_interpolations, experiment),
        }
        return {"job": config["job"], "runner": runner}

    def check_configs(self, configs: Configs) -> None:
        if self.world and len(list(configs.indices)) > 1:
            raise BadInput(
                "Ranks that mpirun or srun has started serve one element. Choose it with --subset or "
                "SLURM_ARRAY_TASK_ID, or call `reprise launch` by itself to have them all submitted."
            )


def experiment_targets(config: Config) -> dict[str, Any] | None:
    """Return the one key that names code in an experiment's config, with its value; None for any other config.

    A `_target_` among the experiment's own keys is plain data.
    """
    runner = config.get("runner", {})
    return {"runner.entry": runner.get("entry")} if runner.get("_target_") == EXPERIMENT_RUNNER else None


def _parse_config_argument(argument: str) -> Config:
    error = f"--config {argument}: write KEY=VALUE, as in optimizer.lr=0.1."
    key, value = parse_key_value(argument, _read_value, error=error)
    return as_layer({key: value})


def _read_value(key: str, text: str) -> Any:
    """Read a value as YAML, unless it is free text: YAML would cut `a #b` short, and take `a: b` for a mapping."""
    is_yaml = re.fullmatch(r"""[\[{"'].*|[-+]?\.?\w[\w.+-]*|~""", text, re.DOTALL)
    return parse_yaml(text, Path(f"--config {key}")) if is_yaml else text
