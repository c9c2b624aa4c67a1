"""Sweep files: `array:`, a list of entries, or `grid:`, a list of axes that are each a list of entries."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.config.layers import as_layer
from prefect_reprise.tasks.config.suggestions import did_you_mean
from prefect_reprise.tasks.config.yaml_files import parse_yaml, read_text
from rank_runtime.config.schema import MAX_ELEMENTS
from rank_runtime.errors import BadInput

_ENTRY_KEYS = ("tags", "config_files", "config")


@dataclass(frozen=True)
class Entry:
    tags: list[str]
    config_files: list[str]
    config: dict[str, Any]


@dataclass(frozen=True)
class Sweep:
    axes: Sequence[Sequence[Entry]]

    def __len__(self) -> int:
        return math.prod(map(len, self.axes))

    def entries_of(self, element: int) -> list[Entry]:
        """One from each axis. The first axis varies fastest."""
        entries = []
        for axis in self.axes:
            element, position = divmod(element, len(axis))
            entries.append(axis[position])
        return entries


def read_sweep(path: Path) -> Sweep:
    content = parse_yaml(read_text(path), path)
    if not isinstance(content, dict) or list(content) not in (["array"], ["grid"]):
        found = f"It has {', '.join(map(str, content))}." if isinstance(content, dict) else "It has no keys."
        raise BadInput(f"{path}: a sweep file has either `array:` or `grid:`. {found}")
    if "array" in content:
        axes = [_axis(content["array"], f"{path}: array")]
    else:
        axes = [
            _axis(axis, f"{path}: grid.{n}")
            for n, axis in enumerate(_items(content["grid"], f"{path}: grid"))
        ]
    if (size := math.prod(map(len, axes))) > MAX_ELEMENTS:
        raise BadInput(f"{path} makes {size:,} elements, and the limit is {MAX_ELEMENTS:,}.")
    return Sweep(axes)


def _items(value: Any, place: str) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise BadInput(f"{place} must be a list with at least one item, each on a line that begins with `-`.")
    return value


def _axis(value: Any, place: str) -> list[Entry]:
    return [_entry(each, f"{place}.{number}") for number, each in enumerate(_items(value, place))]


def _entry(value: Any, place: str) -> Entry:
    fields = {} if value is None else value
    if not isinstance(fields, dict) or not isinstance(fields.get("config") or {}, dict):
        raise BadInput(
            f"{place} is {value!r}. An entry looks like {{tags: [a], config: {{runner.lr: 0.1}}}}."
        )
    for key in fields.keys() - set(_ENTRY_KEYS):
        hint = did_you_mean(str(key), _ENTRY_KEYS) or " Values go under `config`."
        raise BadInput(f"{place}.{key} is not a known key.{hint}")
    return Entry(
        _texts(fields.get("tags")), _texts(fields.get("config_files")), as_layer(fields.get("config") or {})
    )


def _texts(value: Any) -> list[str]:
    return [str(each) for each in (value if isinstance(value, list) else [] if value is None else [value])]


def parse_subset(texts: Sequence[str]) -> list[int]:
    words = [word for text in texts for word in text.replace(",", " ").split()]
    if not all(word.isdecimal() for word in words) or (texts and not words):
        raise BadInput(f"--subset {' '.join(texts)}: list elements by their numbers from 0, as in 0,3.")
    return list(map(int, words))
