"""The front door of `reprise launch`: layered files whose keys are an experiment's own, beside `job`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from prefect_reprise.tasks.config.layers import as_layer, merge_layer, read_layer
from prefect_reprise.tasks.config.references import escaped
from prefect_reprise.tasks.config.request import Layers, Request
from prefect_reprise.tasks.config.sweeps import read_sweep
from prefect_reprise.tasks.config.yaml_files import parse_yaml
from rank_runtime.config.elements import Config
from rank_runtime.config.schema import EXPERIMENT_RUNNER
from rank_runtime.config.trees import map_strings
from rank_runtime.errors import BadInput

DEFAULT_FILE = "configs/default.yaml"
DEFAULT_ENTRY = "experiment.Experiment"


@dataclass(frozen=True)
class ExperimentRequest(Request):
    entry: str = DEFAULT_ENTRY
    job_type: str | None = None
    task_id: int | None = None
    """In an array of the user's own that has no sweep file."""

    @property
    def default_name(self) -> str:
        return Path(self.array).stem if self.array else "experiment"

    def words(self) -> list[str]:
        return [
            "launch",
            *self._options("--config_files"),
            *(["--config", *self.overrides] if self.overrides else []),
            *(["--job_type", self.job_type] if self.job_type else []),
            *(["--entry", self.entry] if self.entry != DEFAULT_ENTRY else []),
        ]

    def as_task(self, task_id: int) -> Self:
        """Task ids count from 1, through the subset if there is one."""
        if not self.array:
            return replace(self, task_id=task_id)
        elements = self.subset or range(len(read_sweep(self.project / self.array)))
        if not 1 <= task_id <= len(elements):
            raise BadInput(
                f"SLURM_ARRAY_TASK_ID={task_id}: task ids count from 1. Use --array=1-{len(elements)}."
            )
        return replace(self, subset=[elements[task_id - 1]])

    def read(self, locate: Callable[[str], Path]) -> Layers:
        path = locate(self.config)
        if not path.exists() and not self.config_files:
            raise BadInput(
                f"There is no {path}. Run this in the project's top folder, or give --config_files."
            )
        # MPI starts only once under one mpirun.
        recovery = {"max_restarts": 0} if self.world else {}
        base = merge_layer(
            {"job": {"wandb": {}, "recovery": recovery}}, read_layer(path) if path.exists() else {}
        )
        job_type = [{"job": {"wandb": {"job_type": self.job_type}}}] if self.job_type else []
        return Layers(base, top=[*map(_as_layer, self.overrides), *job_type])

    def translate(self, config: Config, element: int) -> Config:
        own = {key: value for key, value in config.items() if key != "job"}
        if not own.get("call"):
            raise BadInput(f"The config has no `call`. Set it to the method of {self.entry} that is to run.")
        own["task_id"] = element + 1 if self.task_id is None else self.task_id
        runner = {"_target_": EXPERIMENT_RUNNER, "entry": self.entry, "config": map_strings(escaped, own)}
        return {"job": config["job"], "runner": runner}


def _as_layer(text: str) -> Config:
    key, has_value, typed = text.partition("=")
    if not has_value or not key:
        raise BadInput(f"--config {text}: write KEY=VALUE, as in optimizer.lr=0.1.")
    # YAML would cut `a #b` short, and take `a: b` for a mapping.
    is_yaml = re.fullmatch(r"""[\[{"'].*|[-+]?\.?\w[\w.+-]*|~""", typed, re.DOTALL)
    return as_layer({key: parse_yaml(typed, Path(f"--config {key}")) if is_yaml else typed})
