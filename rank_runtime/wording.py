"""Small helpers for messages."""

import difflib
import re
from collections.abc import Iterable, Sequence


def did_you_mean(wrong: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the closest choice, with a leading space, or an empty string."""
    close = difflib.get_close_matches(wrong, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def nearest_key(wrong: str, keys: Iterable[str]) -> str:
    """Return the same hint for a dotted key that is misspelt, or that stands in the wrong section."""
    section, _, name = wrong.rpartition(".")
    by_name: dict[str, str] = {}
    for key in sorted(keys, key=lambda key: key.rpartition(".")[0] != section):
        by_name.setdefault(key.rpartition(".")[2], key)
    close = difflib.get_close_matches(name.lower(), by_name, n=1)
    return f" Did you mean {by_name[close[0]]}?" if close else ""


def first_few(items: Sequence[str], most: int, *, total: int | None = None) -> list[str]:
    """Return the first `most` items, and then one that counts the rest."""
    rest = (len(items) if total is None else total) - most
    return [*items[:most], *([f"and {rest} more"] if rest > 0 else [])]


def printable(text: str) -> str:
    """Spell out the control characters by which text could take over a terminal. Lines and tabs stay."""
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)", lambda match: repr(match[0])[1:-1], text)


def shortened(text: str, length: int) -> str:
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= length else text[: length - 1] + "…"


def describe_duration(seconds: float | None) -> str:
    """As in `12.5 s`, `3 min` or `1.7 h`."""
    if seconds is None:
        return "not known"
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
