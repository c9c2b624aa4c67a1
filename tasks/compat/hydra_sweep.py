"""The request of Hydra's launcher plugin: an app, the composed config of each job, and the `hydra.launcher` keys."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from omegaconf import DictConfig, OmegaConf

from prefect_reprise.tasks import git
from prefect_reprise.tasks.config.layers import as_layer, merge_layer
from prefect_reprise.tasks.config.references import escape_interpolations, redact_argument
from prefect_reprise.tasks.config.request import ConfigLayers, Request
from rank_runtime.config.elements import Config
from rank_runtime.config.script import ESCAPED_MISSING
from rank_runtime.config.trees import dotted, map_strings, map_values
from rank_runtime.errors import BadInput

_SLURM_KEYS = {
    "timeout_min": "time",
    "signal_delay_s": "signal_lead_s",
    **{name: name for name in ("partition", "account", "qos", "constraint", "exclude", "setup", "srun_args")},
    **{name: name for name in ("cpus_per_task", "gpus_per_node", "mem_gb")},
}
_SBATCH_OPTIONS = ("comment", "gres", "cpus_per_gpu", "gpus_per_task", "mem_per_gpu", "mem_per_cpu")
_DEFAULT_OUTPUT_FOLDERS = ("multirun", "outputs")


@dataclass(frozen=True, kw_only=True)
class HydraRequest(Request):
    """One batch of a Hydra sweep. `config` is the app's file."""

    module: str | None
    """The app's module, if it was started with `python -m`."""
    launcher: dict[str, Any]
    jobs: Sequence[dict[str, Any]]
    """Each element's `script.hydra`."""
    sweep_dir: Path

    @classmethod
    def from_jobs(
        cls, sweep: DictConfig, jobs: Sequence[DictConfig], first_number: int, sweep_dir: Path
    ) -> Self:
        """Describe the app that this process runs. `sweep` is its config, and `jobs` are those of the batch."""
        main, project = sys.modules["__main__"], Path(sweep.hydra.runtime.cwd)
        if not getattr(main, "__file__", None):
            raise BadInput(
                "hydra/launcher=reprise runs the app again in each job, so it must be a file or a module."
            )
        launcher: Any = OmegaConf.to_container(sweep.hydra.launcher, resolve=True)
        sources = (
            each.path
            for each in sweep.hydra.runtime.config_sources
            if (each.provider, each.schema) == ("main", "file")
        )
        common = {
            "cache": _cached_values(sweep),
            "config_dir": next((_in_snapshot(each, project) for each in sources if each), None),
        }
        return cls(
            _in_snapshot(str(main.__file__), project),
            sys.argv[1:],
            str(project),
            module=main.__spec__.name if main.__spec__ else None,
            launcher=map_strings(escape_interpolations, launcher),
            jobs=[
                _describe(job, number, sweep_dir) | common for number, job in enumerate(jobs, first_number)
            ],
            sweep_dir=sweep_dir,
        )

    @property
    def elements_differ(self) -> bool:
        return True

    def launch_info(self) -> dict[str, Any]:
        program = ["-m", self.module] if self.module else [self.config]
        return super().launch_info() | {
            "cmd": shlex.join(["python", *program, *map(redact_argument, self.overrides)])
        }

    def read_layers(self, locate: Callable[[str], Path]) -> ConfigLayers:
        keys = self.launcher
        slurm = {ours: keys[theirs] for theirs, ours in _SLURM_KEYS.items() if keys[theirs] is not None}
        options = {name: keys[name] for name in _SBATCH_OPTIONS if keys[name] is not None}
        job = {
            "run_name": re.sub(r"[/\s]", "-", keys["name"]),
            "inputs": self._named_data(),
            # Hydra's own files hold the job's id and times. The record has the config.
            "verify": {"ignore": [".hydra", "*.log"]},
            "scheduler": {
                "mode": "auto",
                "num_nodes": keys["nodes"],
                "ranks_per_node": keys["tasks_per_node"],
                "num_array_jobs": len(self.jobs),
                "slurm": slurm | {"additional_parameters": options | keys["additional_parameters"]},
            },
        }
        script = {"module": self.module} if self.module else {"file": escape_interpolations(self.config)}
        own = as_layer({name: keys[name] for name in ("job", "script")})
        config = merge_layer({"job": job, "script": script}, own)
        if keys["array_parallelism"] < len(self.jobs):
            config["job"]["scheduler"].setdefault("max_parallel", keys["array_parallelism"])
        return ConfigLayers(config)

    def translate(self, config: Config, element: int) -> Config:
        job = self.jobs[element]
        script = map_strings(
            escape_interpolations, {"args": job["settings"]["overrides"]["task"], "hydra": job}
        )
        # With one seed for all, the repeats of an app that sets none would be copies of each other.
        return {
            "job": {"seed": job["settings"]["job"]["num"]} | config["job"],
            "script": config["script"] | script,
        }

    def output_folders(self) -> list[Path]:
        return [self.sweep_dir.resolve(), *(self.project / name for name in _DEFAULT_OUTPUT_FOLDERS)]

    def _named_data(self) -> list[str]:
        """Return what git ignores and the app names. Its jobs would find that in the launch folder under submitit."""
        texts = {value for job in self.jobs for _, value in dotted(job["config"]) if isinstance(value, str)}
        texts |= set(
            re.findall(r"""["']([^"'\n]*)["']""", (self.project / self.config).read_text(errors="replace"))
        )
        named = {part for text in texts for part in text.split("/")}
        tracked = git.list_files(self.project, "*.py", "*.yaml")
        with_code = {name.partition("/")[0] for name in tracked}
        found: dict[str, None] = {}
        for name in git.list_files(
            self.project, "--others", "--ignored", "--exclude-standard", "--directory"
        ):
            top = name.partition("/")[0]
            place = name if top in with_code else top
            if named.issuperset(place.split("/")) and self._may_be_data(self.project / place):
                found[escape_interpolations(place)] = None
        return list(found)

    def _may_be_data(self, path: Path) -> bool:
        run_dir = self.project / self.launcher["job"].get("run_dir", "runs")
        holds_outputs = any(
            each.is_relative_to(path.resolve()) for each in [*self.output_folders(), run_dir.resolve()]
        )
        is_environment = (path / "pyvenv.cfg").exists()
        return path.exists() and not (holds_outputs or is_environment or path.name.startswith((".", "__")))


def _in_snapshot(path: str, project: Path) -> str:
    """Return a path of the user's code relative to the launch folder. An installed one stays absolute."""
    real, root = Path(path).resolve(), git.work_tree(project) or project.resolve()
    is_installed = real.is_relative_to(Path(sys.prefix).resolve()) and Path(sys.prefix).resolve() != root
    return (
        os.path.relpath(real, project.resolve())
        if real.is_relative_to(root) and not is_installed
        else str(real)
    )


def _describe(job: DictConfig, number: int, sweep_dir: Path) -> dict[str, Any]:
    """Return a job's config as plain values. Its interpolations stay, since the app's resolvers may need the node."""
    tree: Any = OmegaConf.to_container(job, enum_to_str=True)
    settings = tree["hydra"]
    for unused in ("help", "hydra_help"):
        del settings[unused]
    classes = dict(_classes(job, tree | {"hydra": None}, ""))
    settings["runtime"] |= {"cwd": "???", "config_sources": []}
    settings["job"]["num"], settings["sweep"]["dir"] = number, escape_interpolations(str(sweep_dir))
    tree = map_values(_storable, tree)
    return {"settings": tree.pop("hydra"), "config": tree, "classes": classes}


def _classes(node: Any, tree: Any, path: str) -> Iterator[tuple[str, str]]:
    """Yield the path and the class of each structured node. `tree` is `node` as plain values."""
    if (kind := OmegaConf.get_type(node)) not in (dict, list, None):
        yield path, f"{kind.__module__}:{kind.__qualname__}"
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(child, dict | list):
            yield from _classes(node[key], child, f"{path}/{key}")


def _storable(value: Any) -> Any:
    if isinstance(value, bytes):
        raise BadInput(f"The config holds the bytes {value[:20]!r}, which the run's record cannot. Use text.")
    return ESCAPED_MISSING if value == "???" else str(value) if isinstance(value, Path) else value


def _cached_values(config: DictConfig) -> list[list[Any]]:
    return [
        [resolver, list(arguments), value]
        for resolver, values in OmegaConf.get_cache(config).items()
        for arguments, value in values.items()
        if isinstance(value, str | int | float)
    ]
