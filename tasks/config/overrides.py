"""Parsing the KEY=VALUE arguments of the command line, and applying them to a config."""

import copy
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from prefect_reprise.tasks.config.hydra_values import LAUNCHER_ADVICE
from prefect_reprise.tasks.config.layers import merge_layer
from prefect_reprise.tasks.config.yaml_files import MAX_DEPTH
from rank_runtime.config.trees import OPTIONS, REPEAT, dotted
from rank_runtime.errors import BadInput
from rank_runtime.wording import nearest_key, shortened

_EVALUATOR_KEYS = ("evaluator._target_", "evaluator.every_steps", "evaluator.weights")


@dataclass(frozen=True)
class Override:
    """One parsed override."""

    text: str
    """The whole argument, as it was written."""
    prefix: str
    """`+` or `++` to add the key, `~` to remove it, or empty."""
    key: str
    value: Any


def parse_key_value(
    argument: str, read_value: Callable[[str, str], Any], *, error: str, key_pattern: str = ".+"
) -> tuple[str, Any]:
    """Split a KEY=VALUE argument of any command, or raise BadInput with the message `error`.

    Each command has its own rule for what a value means, so the value is `read_value(key, text)`.
    """
    key, has_value, text = argument.partition("=")
    if not has_value or not re.fullmatch(key_pattern, key, re.DOTALL):
        raise BadInput(error)
    if key.count(".") >= MAX_DEPTH:
        raise BadInput(f"{shortened(key, 60)} nests deeper than {MAX_DEPTH} levels, the limit for a config.")
    return key, read_value(key, text)


def parse_override(text: str) -> Override:
    """Parse one override in Hydra's syntax: `key=value`, `+new=value`, `++either=value` or `~key`."""
    prefixed_key, value = parse_key_value(
        f"{text}=" if text.startswith("~") and "=" not in text else text,
        _read_value,
        error=f"{text!r} is no override. Write key=value, as in job.seed=1.",
        key_pattern=r"(\+\+|\+|~|)[\w$][\w$./@:-]*",
    )
    key = prefixed_key.lstrip("+~")
    return Override(text, prefixed_key.removesuffix(key), key, value)


def split_boxes(boxes: Iterable[str] | None) -> list[str]:
    """Return the overrides in the boxes of a form. People type several into one, as they would in a shell."""

    def split(box: str) -> list[str]:
        words = re.findall(r"""(?:"[^"]*"|'[^']*'|\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|\S)+""", box)
        are_overrides = all(re.match(r"~[\w$]|\+*[\w$][\w$./@:-]*=", word) for word in words)
        return [word.rstrip(",;") for word in words[:-1]] + words[-1:] if are_overrides else [box]

    return [override for box in boxes or () for override in split(box)]


def _read_value(key: str, text: str) -> Any:
    """Read a value by Hydra's grammar, except that a script's arguments stay strings, as they were written."""
    if re.match(r"[+~]*(evaluator\.)?script\.(resume_)?args\b", key):
        if not text.startswith("["):
            return text
        if "${" not in text:
            with suppress(yaml.YAMLError):
                return yaml.load(text, Loader=yaml.BaseLoader)
    return _read_hydra_value(text)


def _read_hydra_value(text: str) -> Any:
    """Read a value by Hydra's grammar. What that rejects, or takes for a sweep, stays a string."""
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
        return text if parsed.is_sweep_override() else parsed.value()
    except (HydraException, RecursionError):
        return text


def apply_overrides(config: dict[str, Any], overrides: Iterable[Override]) -> dict[str, Any]:
    """Return a copy of `config` with the overrides applied in order."""
    config = copy.deepcopy(config)
    for override in overrides:
        _apply(config, override)
    return config


def _apply(config: dict[str, Any], override: Override) -> None:
    section, _, last = override.key.rpartition(".")
    if last in (OPTIONS, REPEAT) and section and override.prefix != "~":
        # `a.mpi_split=[1,2]` makes a split of `a`, whatever value that had.
        _apply(config, replace(override, key=section, value={last: override.value}))
        return
    parent, key = _find_target(config, override)
    if override.prefix == "~":
        del parent[key]
    else:
        parent[key] = merge_layer(parent[key], override.value, override.key)


def _find_target(config: dict[str, Any], override: Override) -> tuple[Any, Any]:
    """Return the dict or list that holds the override's key, and the key or index in it.

    A missing key is added as None if the override may add it, and is an error otherwise.
    """
    names = override.key.split(".")
    if names[:2] == ["hydra", "launcher"] or names == ["hydra/launcher"]:
        raise BadInput(f"{override.text}: {LAUNCHER_ADVICE}")
    # The schema checks the keys of `job` and `script`, so they can be set without `+` even if no file has them.
    is_checked = names[1:] and (
        names[0] == "job"
        or (names[0] == "script" and "script" in config)
        or names[:2] == ["evaluator", "script"]
        or override.key in _EVALUATOR_KEYS
    )
    may_add = override.prefix in ("+", "++") or (override.prefix == "" and is_checked)
    node: Any = config
    for depth, name in enumerate(names):
        if not isinstance(node, dict | list):
            parent = ".".join(names[:depth])
            raise BadInput(f"{override.text}: {parent} is {node!r}, which has no keys. Override it whole.")
        key: Any = int(name) if name.isdigit() and (isinstance(node, list) or int(name) in node) else name
        if key not in (range(len(node)) if isinstance(node, list) else node):
            if not may_add or isinstance(node, list):
                hint = nearest_key(override.key, (known for known, _ in dotted(config)))
                raise BadInput(
                    f"{override.text}: the config has no {override.key}.{hint} To add it, write +{override.key}=..."
                )
            node[key] = None
        if depth < len(names) - 1:
            if node[key] is None:
                node[key] = {}
            node = node[key]
    return node, key
