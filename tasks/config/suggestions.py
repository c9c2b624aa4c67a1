"""The "Did you mean ...?" hints of error messages."""

import difflib
from collections.abc import Iterable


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
