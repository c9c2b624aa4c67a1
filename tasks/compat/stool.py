"""The front door of `reprise stool`: KEY=VALUE words, and a config that is the script's own."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PositiveInt, ValidationError

from prefect_reprise.tasks.config.overrides import parse_override
from prefect_reprise.tasks.config.references import escaped
from prefect_reprise.tasks.config.request import Layers, Request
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
_ARGUMENTS = {"config": "${job.metadata.dump_dir}/base_config.yaml", "dump_dir": "${job.metadata.dump_dir}"}


class Keys(Section):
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


def _read_keys(words: Sequence[str]) -> Keys:
    fields = {}
    for word in words:
        key, has_value, value = word.partition("=")
        if not has_value:
            raise BadInput(f"{word!r} is no KEY=VALUE. Write, for example, config=debug.yaml nodes=2.")
        if key not in Keys.model_fields:
            raise BadInput(f"{key} is not a known key.{did_you_mean(key, Keys.model_fields)}")
        fields[key] = re.sub(r"""^(["'])(.*)\1$""", r"\2", value)
    try:
        return Keys.model_validate({key: value for key, value in fields.items() if value not in ("", "null")})
    except ValidationError as error:
        lines = (
            f"{each['loc'][0]}=... is required."
            if each["type"] == "missing"
            else f"{each['loc'][0]}={each['input']}: {each['msg'].removeprefix('Value error, ')}."
            for each in error.errors()
        )
        raise BadInput("\n".join(lines)) from None


def _is_ours(word: str) -> bool:
    return word.lstrip("+~").startswith("job.")


@dataclass(frozen=True, kw_only=True)
class StoolRequest(Request):
    keys: Keys
    own_config: dict[str, Any]

    @classmethod
    def from_words(cls, words: Sequence[str], **options: Any) -> Self:
        keys = _read_keys([word for word in words if not _is_ours(word)])
        path = absolute(keys.config, Path(options.get("project_dir") or ".").resolve())
        content = parse_yaml(read_text(path), path)
        if not isinstance(content, dict):
            raise BadInput(f"{path} holds no keys. A config has lines such as `name: debug`.")
        return cls(keys.config, words, keys=keys, own_config=content, **options)

    def _given(self, key: str) -> str:
        value = getattr(self.keys, key) or self.own_config.get(key)
        if value in (None, "", "???") or "${" in str(value):
            raise BadInput(f"{key}=... is required, since {self.config} has no plain {key}.")
        return str(value)

    @cached_property
    def folder(self) -> Path:
        base, name = absolute(self._given("dump_dir"), self.project), self._given("name")
        folder = absolute(name, base)
        if base not in folder.parents or self.project.is_relative_to(folder.resolve()):
            raise BadInput(f"name={name}: {folder} must lie below dump_dir, and must not hold the project.")
        return folder

    @property
    def default_name(self) -> str:
        return "-".join(self.folder.relative_to(absolute(self._given("dump_dir"), self.project)).parts)

    def words(self) -> list[str]:
        return ["stool", *self.overrides]

    def _arguments(self) -> list[str]:
        is_lingua = (self.project / "lingua").is_dir() and not (self.project / "bytelatent").is_dir()
        values = _ARGUMENTS | {"name": escaped(self._given("name"))}
        names: Sequence[str] = self.keys.script_args or (["config"] if is_lingua else list(values))
        return [f"{name}={values[name]}" for name in names]

    def _minutes(self) -> int | None:
        partition = Site().partition(Slurm(partition=self.keys.partition))
        has_no_limit = self.keys.time is None and partition and not partition.max_minutes
        return _MINUTES_WITHOUT_A_LIMIT if has_no_limit else self.keys.time

    def read(self, locate: Callable[[str], Path]) -> Layers:
        keys = self.keys
        slurm = {
            **{
                name: getattr(keys, name) for name in ("partition", "account", "qos", "constraint", "exclude")
            },
            "time": self._minutes(),
            "mem_gb": keys.mem,
            "gpus_per_node": keys.ngpu,
            "cpus_per_task": keys.ncpu
            if keys.launcher == "sbatch" or "ncpu" in keys.model_fields_set
            else None,
        }
        job = {
            "run_dir": escaped(str(self.folder / dump.RUNS)),
            "env": {"OMP_NUM_THREADS": 1, "DUMP_DIR": _ARGUMENTS["dump_dir"], "LAUNCH_WITH": "SBATCH"},
            "echo": keys.stdout,
            "code": {"live": not keys.copy_code},
            "verify": {"ignore": ["*.log"]},
            "scheduler": {
                "mode": "slurm",
                "launcher": keys.launcher,
                "num_nodes": keys.nodes,
                "ranks_per_node": keys.ngpu,
                "environment": None if keys.anaconda == "default" else keys.anaconda,
                "slurm": slurm,
            },
        }
        script = {"module": keys.script, "args": self._arguments(), "signal": "USR2"}
        return Layers(
            {"job": job, "script": script}, list(map(parse_override, filter(_is_ours, self.overrides)))
        )

    def furnish(self, run: RunFolder) -> None:
        write_atomically(run.base_config_file, absolute(self.config, self.project).read_bytes())
        self.folder.mkdir(parents=True, exist_ok=True)
        run.dump.symlink_to(os.path.relpath(self.folder.resolve(), run.root))

    def output_folders(self) -> list[Path]:
        base = absolute(self._given("dump_dir"), self.project).resolve()
        return [self.folder.resolve() if self.project.is_relative_to(base) else base]
