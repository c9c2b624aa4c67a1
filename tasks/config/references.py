"""The two kinds of reference that a stored config keeps unresolved: `${job.metadata.*}` and secrets.

Only a rank may resolve them. While the rest of the config is resolved, each is replaced by a placeholder that
OmegaConf leaves alone. `to_stored_text` then turns the placeholders back into references.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import OmegaConf
from omegaconf.resolvers import oc

from rank_runtime.record.binding import METADATA_KEYS
from rank_runtime.secrets import is_secret, redact, secret_values

_MARK = "\U000f0000"  # A private-use character, which ordinary text does not contain.


def _placeholder(reference: str) -> str:
    return f"{_MARK}{reference}{_MARK}"


def has_placeholder(text: str) -> bool:
    return _MARK in text


def metadata_placeholders(
    keys: dict[str, Any] = METADATA_KEYS, prefix: str = "job.metadata"
) -> dict[str, Any]:
    """Return a `job.metadata` section in which every value is a placeholder for itself."""
    return {
        key: metadata_placeholders(children, f"{prefix}.{key}")
        if children
        else _placeholder(f"{prefix}.{key}")
        for key, children in keys.items()
    }


@contextmanager
def secrets_as_placeholders() -> Iterator[None]:
    """Within this block, `${oc.env:NAME}` resolves to a placeholder if the variable is a secret."""

    def env(name: str, *default: Any) -> str | None:
        is_hidden = name in os.environ and is_secret(name, os.environ[name])
        return _placeholder(f"oc.env:{name}") if is_hidden else oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", env, replace=True)
    try:
        yield
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)


def hide_secret_values(text: str, secrets: dict[str, str]) -> str:
    """Replace each secret's value by a placeholder. The shell may have put it in, as in `runner.token=$HF_TOKEN`."""
    for name, value in secrets.items():
        text = text.replace(value, _placeholder(f"oc.env:{name}"))
    return text


def reveal_secret_values(text: str) -> str:
    """Replace each secret's placeholder by its value. The result must not be stored."""
    return re.sub(f"{_MARK}oc.env:(.*?){_MARK}", lambda match: os.environ[match[1]], text)


def escape_interpolations(text: str) -> str:
    """Escape each `${`, so that OmegaConf reads the text literally."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def to_stored_text(text: str) -> str:
    """Turn placeholders into `${...}` references, and escape the rest so that it is not resolved a second time."""
    return re.sub(rf"(\\*){_MARK}(.*?){_MARK}", r"\1\1${\2}", escape_interpolations(text))


def redact_argument(argument: str) -> str:
    """Return a command-line argument in a form that is safe to store: secrets become `${oc.env:NAME}`."""
    for name, value in secret_values().items():
        argument = argument.replace(value, f"${{oc.env:{name}}}")
    return redact(argument)
