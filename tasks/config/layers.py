"""Laying one config over another. Nested and dotted keys mean the same, and a list is replaced whole."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rank_runtime.errors import BadInput
from rank_runtime.record.splits import OPTIONS, REPEAT, is_split
from tasks.config.suggestions import dotted
from tasks.config.yaml_files import parse_yaml, read_text


def laid_over(lower: Any, upper: Any) -> Any:
    """A split is one value: it replaces what was there, and anything but its own keys replaces it."""
    if not isinstance(lower, dict) or not isinstance(upper, dict):
        return upper
    if is_split(lower) or is_split(upper):
        is_amended = lower.keys() <= {OPTIONS, REPEAT} and (upper.keys() == {REPEAT} or not is_split(lower))
        return lower | upper if is_amended else upper
    return lower | {key: laid_over(lower.get(key), value) for key, value in upper.items()}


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
        node[last] = laid_over(node[last], value) if are_sections else value
    return result


def read_layer(path: Path) -> dict[str, Any]:
    content = parse_yaml(read_text(path), path)
    if not isinstance(content, dict | None):
        raise BadInput(f"{path} holds no keys. A config has lines such as `runner.lr: 0.1`.")
    return dict(nested(content or {}))


def new_keys(lower: dict[str, Any], upper: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Likely misspelt. Those of `job` are the schema's to judge."""
    for key, value in upper.items():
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
