"""Helpers for nested dicts and lists, which is the form that a config has in memory."""

from collections.abc import Callable, Iterator
from typing import Any


def merged(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    """Return the deep merge of two dicts, in which `upper` wins and a list is replaced whole.

    Stored configs are merged with this, so it gives no key a special meaning. What the user writes is merged by
    `tasks.config.layers.merge_layer`.
    """
    result = dict(lower)
    for key, value in upper.items():
        both_are_mappings = isinstance(value, dict) and isinstance(lower.get(key), dict)
        result[key] = merged(lower[key], value) if both_are_mappings else value
    return result


def map_strings(change: Callable[[str], str], tree: Any) -> Any:
    """Return a copy of `tree` with `change` applied to every string value. Keys stay as they are."""
    if isinstance(tree, dict):
        return {key: map_strings(change, value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_strings(change, value) for value in tree]
    return change(tree) if isinstance(tree, str) else tree


def dotted(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of every node below `tree`, inner dicts and lists included."""
    items = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    for key, value in items:
        yield f"{prefix}{key}", value
        yield from dotted(value, f"{prefix}{key}.")
