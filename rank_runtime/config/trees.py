"""Helpers for nested dicts and lists, as a config is in memory, and for its values that differ by rank."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

OPTIONS, REPEAT = "mpi_split", "mpi_repeat"
"""The keys of a split, a value that differs from rank to rank: `{mpi_split: [a, b, c], mpi_repeat: n}`."""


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


def map_values(change: Callable[[Any], Any], tree: Any) -> Any:
    """Return a copy of `tree` with `change` applied to all that is no dict or list. Keys stay as they are."""
    if isinstance(tree, dict):
        return {key: map_values(change, value) for key, value in tree.items()}
    return [map_values(change, value) for value in tree] if isinstance(tree, list) else change(tree)


def map_strings(change: Callable[[str], str], tree: Any) -> Any:
    return map_values(lambda value: change(value) if isinstance(value, str) else value, tree)


def node_at(tree: Any, path: Iterable[Any], default: Any = None) -> Any:
    for key in path:
        if not isinstance(tree, dict) or key not in tree:
            return default
        tree = tree[key]
    return tree


def strings_in(tree: Any) -> Iterator[str]:
    """Yield each string of `tree`, which may be one itself. Keys are left out."""
    return (value for _, value in dotted([tree]) if isinstance(value, str))


def has_interpolation(tree: Any) -> bool:
    return any("${" in text for text in strings_in(tree))


def dotted(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of every node below `tree`, inner dicts and lists included."""
    items = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    for key, value in items:
        yield f"{prefix}{key}", value
        yield from dotted(value, f"{prefix}{key}.")


def is_split(value: Any) -> bool:
    return isinstance(value, dict) and OPTIONS in value


def for_rank(tree: Any, rank: int) -> Any:
    """Return `tree` with every split replaced by the option that this rank gets."""
    if is_split(tree):
        return for_rank(tree[OPTIONS][rank // tree.get(REPEAT, 1) % len(tree[OPTIONS])], rank)
    if isinstance(tree, dict):
        return {key: for_rank(value, rank) for key, value in tree.items()}
    return [for_rank(value, rank) for value in tree] if isinstance(tree, list) else tree
