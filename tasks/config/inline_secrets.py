"""Secrets that the user has written literally in a config, in place of `${oc.env:NAME}`.

Each is moved into an environment variable `REPRISE_SECRET_*` of this process, and is then treated like any
other secret variable. For `resume` and `rerun`, the values are saved outside the run folder, in a file that
only its owner can read.
"""

import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.config.references import has_placeholder
from prefect_reprise.tasks.find import reprise_home
from rank_runtime.config.trees import dotted
from rank_runtime.record.files import read_json, write_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.secrets import (
    MIN_SECRET_LENGTH,
    is_issued_token,
    is_secret,
    issued_tokens_in,
    looks_random,
    names_a_secret,
    secret_values,
)

_PREFIX = "REPRISE_SECRET_"
_SET_BY_THE_USER = frozenset(os.environ)
# Configs are full of keys such as `sort_key` and `pad_token`, so keys get stricter patterns than variables do.
_SECRET_KEY = re.compile(
    r"(api_?key|secret|secret_key|access_key|password|passwd|passphrase)$", re.IGNORECASE
)
_TOKEN_KEY = re.compile(r"(^|_)(token|jwt|pat)(_|$)|(wandb|auth|private|license)_key$", re.IGNORECASE)
_ARGUMENT = re.compile(r"[-+]*([\w.-]+)=(.*)", re.DOTALL)
_ASSIGNMENT = re.compile(r"""\b(\w+)=(?:"([^"$`\\]*)"|'([^']*)'|([^\s;&|$`"'\\()<>~]+))(?=[\s;&|]|$)""")
_SETTING = re.compile(r"""\b(\w++)["']?[ \t]*+[=:][ \t]*+(?:"([^"\n]*)"|'([^'\n]*)'|([^\s"',;()]++)(?!\())""")
_MAX_CHARACTERS_TO_PARSE = 1 << 20
# Patterns that start with fixed characters find the few lines that are worth parsing many times as fast.
_MAY_SET_A_SECRET = [
    re.compile(rf"""{word}\w*+["']?[ \t]*+[=:][ \t]*+["']?[\w+/=.~-]{{16}}""")
    for word in ("key", "secret", "pass", "token", "jwt")
]


class InlineSecrets:
    """Moves literal secrets into environment variables, and collects a warning for each in `warnings`."""

    def __init__(self) -> None:
        self.warnings: dict[str, str] = {}

    def move_from_values(self, config: dict[str, Any]) -> bool:
        """Set a variable for each secret in `config`, and return whether there was any.

        `config` is not changed. The caller must replace the values, as it does those of all secret variables.
        """
        found = list(_find_secrets(config))
        for key, name, value in found:
            self._variable_for(value, name, key, f"${{oc.env:{_as_variable_name(name)}}}")
        return bool(found)

    def move_from_setup(self, scheduler: dict[str, Any]) -> None:
        """Rewrite each `NAME=secret` in the setup lines, in place, since they become part of the batch script."""

        def rewritten(assignment: re.Match[str]) -> str:
            name, value = assignment[1], assignment[2] or assignment[3] or assignment[4] or ""
            if not _may_be_secret(value) or not (is_secret(name, value) or value in secret_values().values()):
                return assignment[0]
            return f'{name}="${self._variable_for(value, name, f"The setup line that sets {name}", None)}"'

        for shape in (scheduler, scheduler.get("reducer") or {}, scheduler.get("evaluator") or {}):
            if setup := (shape.get("slurm") or {}).get("setup"):
                lines = setup if isinstance(setup, list) else [setup]
                shape["slurm"]["setup"] = [_ASSIGNMENT.sub(rewritten, str(line)) for line in lines]

    def _variable_for(self, value: str, name: str, where: str, safe_form: str | None) -> str:
        """Like `variable_for`, with a warning."""
        name = _as_variable_name(name)
        variable = variable_for(value, name)
        if variable.startswith(_PREFIX):
            advice = (
                f"write {safe_form} in its place"
                if safe_form
                else "leave that line out: jobs inherit the variable"
            )
            self.warnings[where] = (
                f"{where} holds a secret. What is stored names ${variable} instead, which only this "
                f"machine knows. To use the record elsewhere, export {name} in your shell, and {advice}."
            )
        return variable


def variable_for(value: str, name: str) -> str:
    """Return the name of a variable that holds `value`, and set a new one if none does."""
    for known, its_value in secret_values().items():
        if its_value == value:
            return known
    name = _as_variable_name(name)
    choices = (f"{_PREFIX}{name}{f'_{number}' if number > 1 else ''}" for number in count(1))
    os.environ[variable := next(choice for choice in choices if choice not in os.environ)] = value
    return variable


def secrets_in_text(text: str, *, is_env: bool) -> Iterator[tuple[str, str]]:
    """Yield a name and the value of each secret in a file of variables, or else in code or a config."""
    lower = (
        ""
        if is_env or len(text) > _MAX_CHARACTERS_TO_PARSE
        else text.encode("ascii", "replace").lower().decode()
    )
    starts = {
        text.rfind("\n", 0, match.start()) + 1 for word in _MAY_SET_A_SECRET for match in word.finditer(lower)
    }
    lines = [text] if is_env else [text[start:].partition("\n")[0] for start in sorted(starts)]
    for name, *values in (setting for line in lines for setting in _SETTING.findall(line)):
        value, variable = "".join(values), _as_variable_name(name)
        is_named = (
            _SECRET_KEY.search(variable)
            or _TOKEN_KEY.search(variable)
            or (variable == "KEY" and len(value) >= 32)
        )
        is_key = (
            is_named
            and re.fullmatch(r"[\w+/=.~-]{16,}", value)
            and re.search(r"\d", value)
            and looks_random(value)
        )
        if _may_be_secret(value) and (is_secret(name, value) if is_env else is_key):
            yield name, value
    yield from (("token", token) for token in issued_tokens_in(text))


def _as_variable_name(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII).strip("_").upper()


def _may_be_secret(value: Any) -> bool:
    is_text = isinstance(value, str) and len(value) >= MIN_SECRET_LENGTH
    return is_text and not (
        has_placeholder(value) or value.startswith(("/", "~/", "./")) or os.path.exists(value)
    )


def _find_secrets(config: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yield each secret's dotted key, the name by which the program knows it, and its value."""
    previous: Any = None
    for key, value in dotted(config):
        name = key.rpartition(".")[2]
        flag, previous = previous, value
        # An item of a list may be a script's argument: `--api-key=VALUE` or `--api-key VALUE`.
        if name.isdecimal() and isinstance(value, str):
            if argument := _ARGUMENT.fullmatch(value):
                name, value = argument.groups()
            elif isinstance(flag, str) and re.fullmatch(r"--?[\w.-]+", flag) and not value.startswith("-"):
                name = flag
        if _may_be_secret(value) and (is_issued_token(value) or _is_named_like_a_secret(key, name, value)):
            yield key, "token" if name.isdecimal() else name, value
        elif isinstance(value, str) and "://" not in value:  # As in `Authorization: Bearer ...`.
            yield from ((key, "token", token) for token in issued_tokens_in(value))


def _is_named_like_a_secret(key: str, name: str, value: str) -> bool:
    if key.startswith("job.env."):  # Validation refuses a variable whose name clearly marks a secret.
        return is_secret(name, value) and not names_a_secret(name) and "://" not in value
    variable = _as_variable_name(name)
    return bool(_SECRET_KEY.search(variable) or (_TOKEN_KEY.search(variable) and looks_random(value)))


def _secrets_file(run: RunFolder) -> Path:
    return reprise_home() / "secrets" / f"{run.job_label}.json"


def secret_variables_in(config: object) -> set[str]:
    """Return the names of the `REPRISE_SECRET_*` variables that `config` refers to."""
    return set(re.findall(rf"{_PREFIX}\w+", repr(config)))


def save_inline_secrets(run: RunFolder, config: object) -> None:
    """Save the values of the `REPRISE_SECRET_*` variables that `config` refers to."""
    if values := {name: os.environ[name] for name in secret_variables_in(config) if name in os.environ}:
        path = _secrets_file(run)
        write_json(path, (read_json(path) if path.exists() else {}) | values, mode=0o600)


def load_inline_secrets(run: RunFolder) -> None:
    """Load a run's saved secrets into this process's environment, which its jobs inherit."""
    if (path := _secrets_file(run)).exists():
        os.environ.update(
            {name: value for name, value in read_json(path).items() if name not in _SET_BY_THE_USER}
        )


def forget_inline_secrets(run: RunFolder) -> None:
    """Delete the saved secrets of a run, unless its record on S3 may still be rerun with them."""
    if not run.facts.record:
        _secrets_file(run).unlink(missing_ok=True)
