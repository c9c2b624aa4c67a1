"""Secrets that the user has typed into a config, where a reference to a variable belongs.

Each is moved into a variable of this process, and from there on is treated like any secret of the environment. So
that `resume` and `rerun` have it too, a file that only its owner can read keeps it, outside the run folder.
"""

import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.config.references import holds_reference
from prefect_reprise.tasks.runs import reprise_home
from rank_runtime.config.trees import dotted
from rank_runtime.record.files import read_json, write_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.secrets import (
    MIN_SECRET,
    is_issued_token,
    is_secret,
    looks_random,
    names_a_secret,
    secret_values,
)

_PREFIX = "REPRISE_SECRET_"
_SET_BY_THE_USER = frozenset(os.environ)
# Configs are full of keys such as `sort_key` and `pad_token`, so a key must say more than a variable's name.
_SECRET_KEY = re.compile(
    r"(api_?key|secret|secret_key|access_key|password|passwd|passphrase)$", re.IGNORECASE
)
_TOKEN_KEY = re.compile(r"(^|_)(token|jwt|pat)(_|$)|(wandb|auth|private|license)_key$", re.IGNORECASE)
_ARGUMENT = re.compile(r"[-+]*([\w.-]+)=(.*)", re.DOTALL)
_ASSIGNMENT = re.compile(r"""\b(\w+)=(?:"([^"$`\\]*)"|'([^']*)'|([^\s;&|$`"'\\()<>~]+))(?=[\s;&|]|$)""")


class TypedSecrets:
    def __init__(self) -> None:
        self.warnings: dict[str, str] = {}

    def move_from_values(self, config: dict[str, Any]) -> bool:
        """Returns whether there was any. The caller replaces them, as it does any variable's value."""
        found = list(_typed_values(config))
        for key, name, value in found:
            self._variable_for(value, name, key, f"${{oc.env:{_as_variable_name(name)}}}")
        return bool(found)

    def move_from_setup(self, scheduler: dict[str, Any]) -> None:
        """Rewrites `NAME=secret` in the setup lines, which become part of the batch script."""

        def rewritten(assignment: re.Match[str]) -> str:
            name, value = assignment[1], assignment[2] or assignment[3] or assignment[4] or ""
            if not _may_be_secret(value) or not (is_secret(name, value) or value in secret_values().values()):
                return assignment[0]
            return f'{name}="${self._variable_for(value, name, f"The setup line that sets {name}", None)}"'

        for shape in (scheduler, scheduler.get("reducer") or {}):
            if setup := (shape.get("slurm") or {}).get("setup"):
                lines = setup if isinstance(setup, list) else [setup]
                shape["slurm"]["setup"] = [_ASSIGNMENT.sub(rewritten, str(line)) for line in lines]

    def _variable_for(self, value: str, name: str, where: str, safe_form: str | None) -> str:
        name = _as_variable_name(name)
        variable = next((each for each, known in secret_values().items() if known == value), None)
        if variable is None:
            choices = (f"{_PREFIX}{name}{f'_{number}' if number > 1 else ''}" for number in count(1))
            variable = next(choice for choice in choices if choice not in os.environ)
            os.environ[variable] = value
        if variable.startswith(_PREFIX):
            then = (
                f"write {safe_form} in its place"
                if safe_form
                else "leave that line out: jobs inherit the variable"
            )
            self.warnings[where] = (
                f"{where} holds a secret. The stored config names ${variable} instead, but a file of the project "
                f"is stored as it is. To be safe, export {name} in your shell, and {then}."
            )
        return variable


def _as_variable_name(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII).strip("_").upper()


def _may_be_secret(value: Any) -> bool:
    is_text = isinstance(value, str) and len(value) >= MIN_SECRET
    return is_text and not (
        holds_reference(value) or value.startswith(("/", "~/", "./")) or os.path.exists(value)
    )


def _typed_values(config: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """The key, the name by which the program knows it, and the value."""
    previous: Any = None
    for key, value in dotted(config):
        name = key.rpartition(".")[2]
        flag, previous = previous, value
        # An argument: `--api-key=VALUE` or `--api-key VALUE`.
        if name.isdecimal() and isinstance(value, str):
            if argument := _ARGUMENT.fullmatch(value):
                name, value = argument.groups()
            elif isinstance(flag, str) and re.fullmatch(r"--?[\w.-]+", flag) and not value.startswith("-"):
                name = flag
        if _may_be_secret(value) and (is_issued_token(value) or _is_typed(key, name, value)):
            yield key, "token" if name.isdecimal() else name, value


def _is_typed(key: str, name: str, value: str) -> bool:
    if key.startswith("job.env."):  # Where the name leaves no doubt, the config is refused instead.
        return is_secret(name, value) and not names_a_secret(name) and "://" not in value
    word = _as_variable_name(name)
    return bool(_SECRET_KEY.search(word) or (_TOKEN_KEY.search(word) and looks_random(value)))


def _file_of(run: RunFolder) -> Path:
    return reprise_home() / "secrets" / f"{run.job_label}.json"


def variables_in(config: object) -> set[str]:
    return set(re.findall(rf"{_PREFIX}\w+", repr(config)))


def keep_typed_secrets(run: RunFolder, config: object) -> None:
    """Those that `config` refers to."""
    if values := {name: os.environ[name] for name in variables_in(config) if name in os.environ}:
        path = _file_of(run)
        write_json(path, (read_json(path) if path.exists() else {}) | values, mode=0o600)


def load_typed_secrets(run: RunFolder) -> None:
    """Into this process's environment, which its jobs inherit."""
    if (path := _file_of(run)).exists():
        os.environ.update(
            {name: value for name, value in read_json(path).items() if name not in _SET_BY_THE_USER}
        )
