"""Overrides in Hydra's syntax: `key=value`, `+new=value`, `++either=value` and `~key`."""

import copy
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from prefect_reprise.tasks.config.layers import merge_layer
from prefect_reprise.tasks.config.suggestions import nearest_key
from rank_runtime.config.per_rank import OPTIONS, REPEAT
from rank_runtime.config.trees import dotted
from rank_runtime.errors import BadInput


@dataclass(frozen=True)
class Override:
    text: str
    prefix: str
    key: str
    value: Any


def parse_override(text: str) -> Override:
    match = re.fullmatch(r"(\+\+|\+|~|)([\w$][\w$./@:-]*)(?:=(.*))?", text, re.DOTALL)
    if not match or (match[3] is None and match[1] != "~"):
        raise BadInput(f"{text!r} is no override. Write key=value, as in job.seed=1.")
    is_for_a_script = re.match(r"script\.(resume_)?args\b", match[2])
    return Override(
        text, match[1], match[2], (_as_typed if is_for_a_script else _parse_value)(match[3] or "")
    )


def _as_typed(text: str) -> Any:
    with suppress(yaml.YAMLError):
        if text.startswith("[") and "${" not in text:
            return yaml.load(text, Loader=yaml.BaseLoader)
    return _parse_value(text) if text.startswith("[") else text


def _parse_value(text: str) -> Any:
    """What Hydra's grammar rejects, or takes for a sweep, is plain text."""
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
        return text if parsed.is_sweep_override() else parsed.value()
    except (HydraException, RecursionError):
        return text


def apply_overrides(config: dict[str, Any], overrides: Iterable[Override]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for override in overrides:
        _apply(config, override)
    return config


def _apply(config: dict[str, Any], override: Override) -> None:
    *sections, last = override.key.split(".")
    if last in (OPTIONS, REPEAT) and sections and override.prefix != "~":
        _apply(config, replace(override, key=".".join(sections), value={last: override.value}))
        return
    # The schema judges the keys of `job`, so a file need not spell one out before it can be set.
    may_add = override.prefix in ("+", "++") or (override.prefix == "" and override.key.startswith("job."))
    node: Any = config
    for depth, word in enumerate([*sections, last]):
        if not isinstance(node, dict | list):
            parent = ".".join(sections[:depth])
            raise BadInput(f"{override.text}: {parent} is {node!r}, which has no keys. Override it whole.")
        key: Any = int(word) if word.isdigit() and (isinstance(node, list) or int(word) in node) else word
        exists = key in (range(len(node)) if isinstance(node, list) else node)
        if not exists and (not may_add or isinstance(node, list)):
            hint = nearest_key(override.key, (name for name, _ in dotted(config)))
            raise BadInput(
                f"{override.text}: the config has no {override.key}.{hint} To add it, write +{override.key}=..."
            )
        if depth < len(sections):
            if not exists or node[key] is None:
                node[key] = {}
            node = node[key]
        elif override.prefix == "~":
            del node[key]
        else:
            node[key] = merge_layer(node[key] if exists else None, override.value, override.key)
