"""What differs between two descriptions of where a rank ran."""

from collections.abc import Iterator
from typing import Any

_SECTIONS = {"hardware": "hardware", "versions": "version of", "variables": "variable", "packages": "package"}


def differences(label: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for key in old | new:
        if old.get(key) != new.get(key):
            yield f"{label} {key}: {old.get(key, 'none')} -> {new.get(key, 'none')}".strip()


def changes_between(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    plain = ({"world size": facts["world_size"], "threads": facts["threads"]} for facts in (old, new))
    yield from differences("", *plain)
    if "loaders" in old and "loaders" in new:
        yield from differences("loader of", old["loaders"], new["loaders"])
    for key, label in _SECTIONS.items():
        yield from differences(label, old.get(key, {}), new.get(key, {}))
