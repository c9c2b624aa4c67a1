"""The schema of a config's `script` and `evaluator` sections."""

import re
import shlex
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, PositiveInt, model_validator
from pydantic.json_schema import SkipJsonSchema

from rank_runtime.config.schema import Line, Section, String, Variable, as_list, lower
from rank_runtime.config.trees import dotted

ESCAPED_MISSING = "<???>"
"""Stands for `???` in a script's arguments and a Hydra job's config. OmegaConf has no way to escape that."""


def _as_arguments(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else as_list(value)


def _signal_name(value: Any) -> Any:
    return value.strip().upper().removeprefix("SIG") if isinstance(value, str) else value


Arguments = Annotated[list[Variable], BeforeValidator(_as_arguments)]


class HydraJob(Section):
    """`script.hydra`: one job of a Hydra sweep, as the launcher plugin has composed it. Users do not write it."""

    config: dict[Any, Any]
    settings: dict[str, Any]
    """The config's `hydra` node."""
    classes: dict[str, str] = {}
    """The class of each structured node, by its path."""
    cache: list[tuple[str, list[Any], Any]] = []
    """The resolver, the arguments and the value of each interpolation that is resolved only once, such as `now`."""
    config_dir: str | None = None


def _off_as_string(value: Any) -> Any:
    return "off" if value is False else lower(value)  # To YAML, `off` is a boolean.


def flag_words(flags: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield `script.flags` as a command line. The `=` keeps a value such as -1e-3 from being read as a flag."""
    for key, value in flags.items():
        name = prefix + (str(key) if prefix or str(key).startswith("-") else f"--{key}")
        if isinstance(value, dict):
            yield from flag_words(value, f"{name}.")
        elif isinstance(value, list):
            yield from (name, *map(str, value))
        elif value is not None and value is not False:
            yield name if value is True else f"{name}={value}"


def _checked_flags(flags: Any) -> Any:
    for key, value in dotted(flags) if isinstance(flags, dict) else ():
        if re.search(r"[\s=]", key) or (isinstance(value, list) and {*map(type, value)} & {dict, list}):
            raise ValueError(
                f"{key} is no flag. Its name must be one word, and a list must hold plain values"
            )
    return {} if flags is None else flags


class Script(Section):
    """`script`: a Python program that each rank runs in place of a runner class."""

    file: Line | None = None
    module: Line | None = None
    args: Arguments = []
    flags: Annotated[dict[String, Any], BeforeValidator(_checked_flags)] = {}
    resume_if: Line | None = None
    resume_args: Arguments = []
    signal: Annotated[Literal["USR1", "USR2", "TERM", "INT"], BeforeValidator(_signal_name)] | None = None
    adapt: Annotated[Literal["auto", "observe", "off"], BeforeValidator(_off_as_string)] = "auto"
    plain: bool = False
    hydra: SkipJsonSchema[HydraJob | None] = None

    @model_validator(mode="after")
    def _names_one_program(self) -> Self:
        if (self.file is None) == (self.module is None):
            raise ValueError("Give either `file` or `module`")
        if self.resume_args and not self.resume_if:
            raise ValueError("resume_args are added when resume_if exists, so give that too")
        named = {word.partition("=")[0] for word in self.args}
        for name, _ in dotted(self.flags):
            if (flag := name if name.startswith("-") else f"--{name}") in named:
                raise ValueError(f"{flag} is among both its flags and its arguments. Keep one")
        return self

    @property
    def arguments(self) -> list[str]:
        return [*self.args, *flag_words(self.flags)]


class Evaluator(Section):
    """`evaluator`: what runs on every so many steps' checkpoint. Its other keys are a runner's, or `script`."""

    model_config = ConfigDict(extra="allow")
    every_steps: PositiveInt
    weights: Line | None = None

    @property
    def program(self) -> dict[str, Any]:
        """The `runner` or the `script` section of an evaluation's config."""
        keys = self.model_extra or {}
        return keys if "script" in keys else {"runner": keys}

    @model_validator(mode="after")
    def _names_one_program(self) -> Self:
        keys = self.model_extra or {}
        if list(keys) != ["script"] and ("script" in keys or not isinstance(keys.get("_target_"), str)):
            raise ValueError("Give either `_target_` and its arguments, or `script: {file: evaluate.py}`")
        return self


def script_of(section: Any) -> Script:
    """Parse the `script` section of a config."""
    return Script.model_validate(section)
