"""`reprise stool`, which takes stool's KEY=VALUE command line and runs a script with a config file of its own."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PositiveInt, ValidationError

from prefect_reprise.tasks.config.overrides import parse_key_value, parse_override
from prefect_reprise.tasks.config.references import escape_interpolations
from prefect_reprise.tasks.config.request import ConfigLayers, Request
from prefect_reprise.tasks.config.site_file import site_value
from prefect_reprise.tasks.config.slurm_site import SlurmSite
from prefect_reprise.tasks.config.yaml_files import parse_yaml, read_text
from rank_runtime.config.paths import absolute
from rank_runtime.config.schema import AnyCase, Section, Slurm
from rank_runtime.errors import BadInput
from rank_runtime.outputs import dump
from rank_runtime.record.files import write_atomically
from rank_runtime.record.folder import RunFolder
from rank_runtime.slurm.units import parse_gigabytes, parse_minutes
from rank_runtime.wording import did_you_mean

_MINUTES_WITHOUT_A_LIMIT = 14 * 24 * 60
_SCRIPT_ARGUMENTS = {
    "config": "${job.metadata.dump_dir}/base_config.yaml",
    "dump_dir": "${job.metadata.dump_dir}",
}


class StoolOptions(Section):
    """The keys of stool's command line. docs/how-to/stool.md explains each."""

    config: str
    nodes: PositiveInt
    name: str | None = None
    dump_dir: str | None = None
    script: str = "apps.main.train"
    script_args: Annotated[
        list[Literal["config", "dump_dir", "name"]] | None, BeforeValidator(lambda text: text.split(","))
    ] = None
    launcher: Annotated[Literal["sbatch", "bash"], AnyCase] = "sbatch"
    copy_code: bool = True
    dirs_exists_ok: bool = False
    override: bool = False
    force_override: bool = False
    dry_run: bool = False
    use_conda: bool = True
    python_command: str = "python"
    ngpu: PositiveInt = 8
    ncpu: PositiveInt = 16
    # Slurm reads a bare number as megabytes.
    mem: Annotated[float, BeforeValidator(lambda text: parse_gigabytes(text + "M" * text.isdecimal()))] = 0
    anaconda: str = "default"
    constraint: str | None = None
    exclude: str | None = None
    time: Annotated[
        int | None, BeforeValidator(lambda text: None if text == "-1" else parse_minutes(text))
    ] = None
    account: str | None = None
    qos: str | None = None
    partition: str = "learn"
    stdout: bool = False


def _read_value(key: str, text: str) -> str:
    """Only remove a value's quotes. `StoolOptions` gives it its type."""
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", text)


def _read_config(name: str, project: Path) -> dict[str, Any]:
    path = absolute(name, project)
    content = parse_yaml(read_text(path), path)
    if not isinstance(content, dict):
        raise BadInput(f"{path} holds no keys. A config has lines such as `name: debug`.")
    return content


def _with_model_conf(fields: dict[str, str], project: Path) -> dict[str, str]:
    """Accept BLT's form, in which `model_conf` names the script's config, and `config` a file of stool's own keys."""
    in_file = _read_config(fields["config"], project) if fields.get("config") else {}
    if "model_conf" not in fields and "model_conf" not in in_file:
        return fields
    fields = {str(key): "" if value is None else str(value) for key, value in in_file.items()} | fields
    fields["config"] = fields.pop("model_conf")
    return fields


def _parse_options(arguments: Sequence[str], project: Path) -> StoolOptions:
    fields = {}
    for argument in arguments:
        usage = f"{argument!r} is no KEY=VALUE. Write, for example, config=debug.yaml nodes=2."
        key, value = parse_key_value(argument, _read_value, error=usage, key_pattern=".*")
        fields[key] = value
    fields = _with_model_conf(fields, project)
    for key in fields.keys() - StoolOptions.model_fields.keys():
        raise BadInput(
            f"{key} is not a known key.{did_you_mean(key, [*StoolOptions.model_fields, 'model_conf'])}"
        )
    try:
        return StoolOptions.model_validate(
            {key: value for key, value in fields.items() if value not in ("", "null")}
        )
    except ValidationError as error:
        lines = (
            f"{each['loc'][0]}=... is required."
            if each["type"] == "missing"
            else f"{each['loc'][0]}={each['input']}: {each['msg'].removeprefix('Value error, ')}."
            for each in error.errors()
        )
        raise BadInput("\n".join(lines)) from None


def _is_job_override(argument: str) -> bool:
    return argument.lstrip("+~").startswith("job.")


@dataclass(frozen=True, kw_only=True)
class StoolRequest(Request):
    """A request of `reprise stool`. Its config is built from the options, and not read from a file."""

    options: StoolOptions
    script_config: dict[str, Any]
    """The content of the script's config file. Reprise reads only `name` and `dump_dir` from it."""

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], **fields: Any) -> Self:
        """Parse the command line and read the script's config. `fields` are further fields of Request."""
        project = Path(fields.get("project_dir") or ".").resolve()
        options = _parse_options(
            [argument for argument in arguments if not _is_job_override(argument)], project
        )
        content = _read_config(options.config, project)
        return cls(options.config, arguments, options=options, script_config=content, **fields)

    @property
    def _is_lingua(self) -> bool:
        """BLT is built on Lingua, but its stool has other habits."""
        return (self.project / "lingua").is_dir() and not (self.project / "bytelatent").is_dir()

    def _required(self, key: str) -> str:
        """Return an option from the command line, or else from the script's config."""
        value = getattr(self.options, key) or self.script_config.get(key)
        if value in (None, "", "???") or "${" in str(value):
            raise BadInput(f"{key}=... is required, since {self.config} has no plain {key}.")
        return str(value)

    @property
    def _dump_dir(self) -> Path:
        return absolute(self._required("dump_dir"), self.project)

    @cached_property
    def folder(self) -> Path:
        """The dump folder, to which the script writes: `<dump_dir>/<name>`, or with Lingua `dump_dir` itself."""
        base, name = self._dump_dir, self._required("name")
        folder = base if self._is_lingua else absolute(name, base)
        if self._is_lingua and self.project.is_relative_to(folder.resolve()):
            raise BadInput(f"dump_dir={folder} must not hold the project.")
        if base not in absolute(name, base).parents or self.project.is_relative_to(folder.resolve()):
            raise BadInput(f"name={name}: {folder} must lie below dump_dir, and must not hold the project.")
        return folder

    @property
    def default_name(self) -> str:
        return "-".join(self.folder.relative_to(self._dump_dir).parts or Path(self._required("name")).parts)

    def _environment(self) -> str | None:
        options = self.options
        if re.fullmatch(r"\S+/bin/python[\d.]*", options.python_command):
            return str(Path(options.python_command).parents[1])
        return options.anaconda if options.use_conda and options.anaconda != "default" else None

    def warnings(self) -> list[str]:
        command = self.options.python_command
        text = (
            f"python_command={command} is not run. The ranks use {sys.executable}, the Python of this command, "
            "so start `reprise` in the environment that you want."
        )
        return [] if self._environment() or re.fullmatch(r"python[\d.]*", command) else [text]

    def command_line(self) -> list[str]:
        return ["stool", *self.overrides]

    def _script_arguments(self) -> list[str]:
        values = _SCRIPT_ARGUMENTS | {"name": escape_interpolations(self._required("name"))}
        names: Sequence[str] = self.options.script_args or (
            ["config", "dump_dir"] if self._is_lingua else list(values)
        )
        return [f"{name}={values[name]}" for name in names]

    @property
    def _partition(self) -> Any:
        is_given = "partition" in self.options.model_fields_set
        return (None if is_given else site_value("scheduler.slurm.partition")) or self.options.partition

    def _time_limit_minutes(self) -> int | None:
        account, qos = (
            getattr(self.options, name) or site_value(f"scheduler.slurm.{name}")
            for name in ("account", "qos")
        )
        partition = SlurmSite().usable_partition(Slurm(partition=self._partition, account=account, qos=qos))
        has_no_limit = self.options.time is None and partition and not partition.max_minutes
        return _MINUTES_WITHOUT_A_LIMIT if has_no_limit else self.options.time

    def read_layers(self, locate: Callable[[str], Path]) -> ConfigLayers:
        options = self.options
        slurm = {
            **{
                name: getattr(options, name)
                for name in ("account", "qos", "constraint", "exclude")
                if getattr(options, name) is not None
            },
            "partition": self._partition,
            **({} if (minutes := self._time_limit_minutes()) is None else {"time": minutes}),
            "mem_gb": options.mem,
            "gpus_per_node": options.ngpu,
            "cpus_per_task": options.ncpu
            if options.launcher == "sbatch" or "ncpu" in options.model_fields_set
            else None,
        }
        job = {
            "run_dir": escape_interpolations(str(self.folder / dump.RUNS)),
            "env": {"OMP_NUM_THREADS": 1, "DUMP_DIR": _SCRIPT_ARGUMENTS["dump_dir"], "LAUNCH_WITH": "SBATCH"},
            "echo": options.stdout,
            "code": {"live": not options.copy_code},
            "verify": {"ignore": ["*.log"]},
            "scheduler": {
                "mode": "slurm",
                "launcher": options.launcher,
                "num_nodes": options.nodes,
                "ranks_per_node": options.ngpu,
                "environment": self._environment(),
                "slurm": slurm,
            },
        }
        script = {"module": options.script, "args": self._script_arguments(), "signal": "USR2"}
        return ConfigLayers(
            {"job": job, "script": script},
            list(map(parse_override, filter(_is_job_override, self.overrides))),
        )

    def add_files(self, run: RunFolder) -> None:
        """Copy the script's config into the run folder, and link the run to its dump folder."""
        write_atomically(run.base_config_file, absolute(self.config, self.project).read_bytes())
        self.folder.mkdir(parents=True, exist_ok=True)
        run.dump.symlink_to(os.path.relpath(self.folder.resolve(), run.root))

    def output_folders(self) -> list[Path]:
        base = self._dump_dir.resolve()
        return [self.folder.resolve() if self.project.is_relative_to(base) else base]
