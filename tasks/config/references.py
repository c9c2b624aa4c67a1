"""The two things that stay references in a resolved config: `job.metadata.*`, and secrets.

While the rest is resolved, each is held as a marked piece of text that OmegaConf leaves alone.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import OmegaConf
from omegaconf.resolvers import oc

from rank_runtime.record.binding import METADATA_KEYS
from rank_runtime.secrets import is_secret, secret_values

_MARK = "\U000f0000"


def _held(reference: str) -> str:
    return f"{_MARK}{reference}{_MARK}"


def holds_reference(text: str) -> bool:
    return _MARK in text


def held_metadata(keys: dict[str, Any] = METADATA_KEYS, prefix: str = "job.metadata") -> dict[str, Any]:
    return {
        key: held_metadata(below, f"{prefix}.{key}") if below else _held(f"{prefix}.{key}")
        for key, below in keys.items()
    }


@contextmanager
def secrets_held() -> Iterator[None]:
    def env(name: str, *default: Any) -> str | None:
        is_held = name in os.environ and is_secret(name, os.environ[name])
        return _held(f"oc.env:{name}") if is_held else oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", env, replace=True)
    try:
        yield
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)


def hold_secret_values(text: str, secrets: dict[str, str]) -> str:
    """For a secret that the shell has already put in, as in `runner.token=$HF_TOKEN`."""
    for name, value in secrets.items():
        text = text.replace(value, _held(f"oc.env:{name}"))
    return text


def with_secrets_as_references(override: str) -> str:
    for name, value in secret_values().items():
        override = override.replace(value, f"${{oc.env:{name}}}")
    return override


def with_secret_values(text: str) -> str:
    return re.sub(f"{_MARK}oc.env:(.*?){_MARK}", lambda match: os.environ[match[1]], text)


def escaped(text: str) -> str:
    """Text that OmegaConf reads back as itself."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def released(text: str) -> str:
    """Held references become real ones, and all else is escaped."""
    return re.sub(rf"(\\*){_MARK}(.*?){_MARK}", r"\1\1${\2}", escaped(text))
