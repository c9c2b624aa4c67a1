"""Laying one config over another. Nested and dotted keys mean the same, and a list is replaced whole."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.config.yaml_files import parse_yaml, read_text
from rank_runtime.config.per_rank import OPTIONS, REPEAT, is_split
from rank_runtime.config.trees import dotted
from rank_runtime.errors import BadInput

_SECTIONS = (
    *("job", "runner", "script", "job.scheduler", "job.scheduler.slurm"),
    *("job.env", "job.recovery", "job.code", "job.store", "job.verify"),
)


def merge_layer(lower: Any, upper: Any, path: str = "") -> Any:
    """`upper` is nested. A split is one value: it replaces what was there, and a plain value replaces it."""
    if not isinstance(upper, dict):
        return upper
    if upper.keys() & {OPTIONS, REPEAT}:
        is_begun = isinstance(lower, dict) and lower.keys() <= {OPTIONS, REPEAT}
        return lower | upper if is_begun and not (is_split(lower) and is_split(upper)) else upper
    if is_split(lower):
        are_mappings = all(isinstance(option, dict) for option in lower[OPTIONS])
        return (
            lower | {OPTIONS: [merge_layer(each, upper, path) for each in lower[OPTIONS]]}
            if are_mappings
            else upper
        )
    if isinstance(lower, str) and lower.startswith("${") and "_target_" not in upper:
        raise BadInput(f"{path} is {lower}, so its keys cannot be set one by one. Set them where it points.")
    if isinstance(lower, list) and upper and all(str(key).isdecimal() for key in upper):
        if (last := max(map(int, upper))) >= len(lower):
            raise BadInput(
                f"{path}.{last}: the list has {len(lower)} items. To add one, give the whole list."
            )
        return list(merge_layer(dict(enumerate(lower)), upper, path).values())
    if not isinstance(lower, dict):
        return upper
    changes = _in_the_keys_of(lower, upper).items()
    return lower | {
        key: merge_layer(lower.get(key), value, f"{path}.{key}".lstrip(".")) for key, value in changes
    }


def _in_the_keys_of(lower: dict[Any, Any], upper: dict[Any, Any]) -> dict[Any, Any]:
    """Splitting at dots makes text of every key, but those below may be numbers, or hold dots themselves."""
    upper = copy.deepcopy(upper)
    for key in lower:
        if key not in upper and (found := _taken_out(upper, str(key).split("."))):
            upper[key] = found[0]
    return upper


def _taken_out(node: Any, words: list[str]) -> list[Any]:
    first, *rest = words
    if not isinstance(node, dict) or first not in node:
        return []
    found = _taken_out(node[first], rest) if rest else [node[first]]
    if found and not (rest and node[first]):
        del node[first]
    return found


def as_layer(content: dict[str, Any]) -> dict[str, Any]:
    """A section whose lines are all commented out changes nothing."""
    layer: dict[str, Any] = nested(content)
    for section in _SECTIONS:
        *above, name = section.split(".")
        node: Any = layer
        for each in above:
            node = node.get(each) if isinstance(node, dict) else None
        if isinstance(node, dict) and node.get(name, True) is None:
            del node[name]
    return layer


def nested(layer: Any) -> Any:
    if not isinstance(layer, dict):
        return layer
    result: dict[Any, Any] = {}
    for key, value in layer.items():
        *sections, last = key.split(".") if isinstance(key, str) else [key]
        node = result
        for section in sections:
            if not isinstance(node.setdefault(section, {}), dict):
                raise BadInput(
                    f"{key} is given beside {section}: {node[section]!r}, which has no keys. Keep one."
                )
            node = node[section]
        value = nested(value)
        are_sections = isinstance(node.get(last), dict) and isinstance(value, dict)
        node[last] = merge_layer(node[last], value) if are_sections else value
    return result


def read_layer(path: Path) -> dict[str, Any]:
    content = parse_yaml(read_text(path), path)
    if not isinstance(content, dict | None):
        raise BadInput(f"{path} holds no keys. A config has lines such as `runner.lr: 0.1`.")
    return as_layer(content or {})


def new_keys(lower: dict[str, Any], upper: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Likely misspelt. Those of `job` are the schema's to judge."""
    for key, value in _in_the_keys_of(lower, upper).items():
        if f"{prefix}{key}" == "job" or is_split(lower) or is_split(upper):
            continue
        if key not in lower:
            yield f"{prefix}{key}"
        elif isinstance(value, dict) and isinstance(lower[key], dict):
            yield from new_keys(lower[key], value, f"{prefix}{key}.")


def check_splits(config: dict[str, Any]) -> None:
    for key, value in dotted(config):
        if isinstance(value, dict) and value.keys() & {OPTIONS, REPEAT}:
            options, repeat = value.get(OPTIONS), value.get(REPEAT, 1)
            has_options = isinstance(options, list) and options
            if not has_options or type(repeat) is not int or repeat < 1 or value.keys() - {OPTIONS, REPEAT}:
                raise BadInput(
                    f"{key}={value}: write {{{OPTIONS}: [a, b]}}, with {REPEAT}: 1 or more if needed."
                )
        elif isinstance(value, str) and f"{{'{OPTIONS}':" in value:
            raise BadInput(
                f"{key} puts a value with {OPTIONS} into a text. Give the text an {OPTIONS} of its own."
            )
