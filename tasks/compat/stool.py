"""`reprise stool`, which takes stool's KEY=VALUE command line and runs a script with a config file of its own."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PositiveInt, ValidationError

from prefect_reprise.tasks.config.overrides import parse_key_value, parse_override
from prefect_reprise.tasks.config.references import escape_interpolations
from prefect_reprise.tasks.config.request import ConfigLayers, Request
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.config.suggestions import did_you_mean
from prefect_reprise.tasks.config.yaml_files import parse_yaml, read_text
from rank_runtime.config.paths import absolute
from rank_runtime.config.schema import AnyCase, Section, Slurm
from rank_runtime.errors import BadInput
from rank_runtime.record import dump
from rank_runtime.record.files import write_atomically
from rank_runtime.record.folder import RunFolder
from rank_runtime.slurm.units import parse_gigabytes, parse_minutes

_MINUTES_WITHOUT_A_LIMIT = 14 * 24 * 60
_SCRIPT_ARGUMENTS = {
    "config": "${job.metadata.dump_dir}/base_config.yaml",
    "dump_dir": "${job.metadata.dump_dir}",
}


class StoolOptions(Section):
    """The keys of stool's command line. docs/stool.md explains each."""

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


def _parse_options(arguments: Sequence[str]) -> StoolOptions:
    fields = {}
    for argument in arguments:
        usage = f"{argument!r} is no KEY=VALUE. Write, for example, config=debug.yaml nodes=2."
        key, value = parse_key_value(argument, _read_value, error=usage, key_pattern=".*")
        if key not in StoolOptions.model_fields:
            raise BadInput(f"{key} is not a known key.{did_you_mean(key, StoolOptions.model_fields)}")
        fields[key] = value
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
        options = _parse_options([argument for argument in arguments if not _is_job_override(argument)])
        path = absolute(options.config, Path(fields.get("project_dir") or ".").resolve())
        content = parse_yaml(read_text(path), path)
        if not isinstance(content, dict):
            raise BadInput(f"{path} holds no keys. A config has lines such as `name: debug`.")
        return cls(options.config, arguments, options=options, script_config=content, **fields)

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
        """The dump folder, `<dump_dir>/<name>`, to which the script writes."""
        base, name = self._dump_dir, self._required("name")
        folder = absolute(name, base)
        if base not in folder.parents or self.project.is_relative_to(folder.resolve()):
            raise BadInput(f"name={name}: {folder} must lie below dump_dir, and must not hold the project.")
        return folder

    @property
    def default_name(self) -> str:
        return "-".join(self.folder.relative_to(self._dump_dir).parts)

    def command_line(self) -> list[str]:
        return ["stool", *self.overrides]

    def _script_arguments(self) -> list[str]:
        # Lingua's scripts take only `config`. BLT is built on Lingua, but its scripts take all three.
        is_lingua = (self.project / "lingua").is_dir() and not (self.project / "bytelatent").is_dir()
        values = _SCRIPT_ARGUMENTS | {"name": escape_interpolations(self._required("name"))}
        names: Sequence[str] = self.options.script_args or (["config"] if is_lingua else list(values))
        return [f"{name}={values[name]}" for name in names]

    def _time_limit_minutes(self) -> int | None:
        partition = Site().partition(Slurm(partition=self.options.partition))
        has_no_limit = self.options.time is None and partition and not partition.max_minutes
        return _MINUTES_WITHOUT_A_LIMIT if has_no_limit else self.options.time

    def read_layers(self, locate: Callable[[str], Path]) -> ConfigLayers:
        options = self.options
        slurm = {
            **{
                name: getattr(options, name)
                for name in ("partition", "account", "qos", "constraint", "exclude")
            },
            "time": self._time_limit_minutes(),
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
                "environment": None if options.anaconda == "default" else options.anaconda,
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
