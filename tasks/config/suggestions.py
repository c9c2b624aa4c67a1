"""Naming the nearest right thing."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any


def did_you_mean(wrong: str, choices: Iterable[str]) -> str:
    """A sentence with a leading space, or nothing."""
    close = difflib.get_close_matches(wrong, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def nearest_key(wrong: str, keys: Iterable[str]) -> str:
    """For dotted keys: a misspelt neighbour, or the right word in the wrong section."""
    section, _, word = wrong.rpartition(".")
    by_word: dict[str, str] = {}
    for key in sorted(keys, key=lambda key: key.rpartition(".")[0] != section):
        by_word.setdefault(key.rpartition(".")[2], key)
    close = difflib.get_close_matches(word.lower(), by_word, n=1)
    return f" Did you mean {by_word[close[0]]}?" if close else ""


def dotted(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every key below `tree` with its value, those of mappings and lists included."""
    items = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    for key, value in items:
        yield f"{prefix}{key}", value
        yield from dotted(value, f"{prefix}{key}.")
