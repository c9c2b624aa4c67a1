"""Sweep files, which have `array:`, a list of entries, or `grid:`, with values for each key or a list of axes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.config.layers import as_layer
from prefect_reprise.tasks.config.yaml_files import parse_yaml, read_text
from rank_runtime.config.schema import MAX_ELEMENTS
from rank_runtime.errors import BadInput
from rank_runtime.wording import did_you_mean

_ENTRY_KEYS = ("tags", "config_files", "config")


@dataclass(frozen=True)
class SweepEntry:
    """One entry of a sweep file: the tags, files and values that it adds to an element's config."""

    tags: list[str]
    config_files: list[str]
    config: dict[str, Any]


@dataclass(frozen=True)
class Sweep:
    """A grid with one element for each combination of its axes' entries. An `array:` is a grid with one axis."""

    axes: Sequence[Sequence[SweepEntry]]

    def __len__(self) -> int:
        return math.prod(map(len, self.axes))

    def entries_of(self, element: int) -> list[SweepEntry]:
        """Return an element's entry on each axis. The first axis varies fastest."""
        entries = []
        for axis in self.axes:
            element, position = divmod(element, len(axis))
            entries.append(axis[position])
        return entries


def read_sweep(path: Path) -> Sweep:
    """Read a sweep file, or raise BadInput."""
    content = parse_yaml(read_text(path), path)
    if not isinstance(content, dict) or list(content) not in (["array"], ["grid"]):
        found = f"It has {', '.join(map(str, content))}." if isinstance(content, dict) else "It has no keys."
        raise BadInput(f"{path}: a sweep file has either `array:` or `grid:`. {found}")
    if "array" in content:
        axes = [_parse_axis(content["array"], f"{path}: array")]
    elif isinstance(content["grid"], dict) and content["grid"]:
        axes = list(_axes_of_keys(content["grid"], f"{path}: grid"))
    else:
        axes = [
            _parse_axis(axis, f"{path}: grid.{n}")
            for n, axis in enumerate(_nonempty_list(content["grid"], f"{path}: grid"))
        ]
    if (size := math.prod(map(len, axes))) > MAX_ELEMENTS:
        raise BadInput(f"{path} makes {size:,} elements, and the limit is {MAX_ELEMENTS:,}.")
    return Sweep(axes)


def _axes_of_keys(grid: dict[Any, Any], location: str, prefix: str = "") -> Iterator[list[SweepEntry]]:
    """Yield an axis for each list in a mapping such as `{runner.lr: [1, 2]}`."""
    for name, values in grid.items():
        if isinstance(values, dict) and values:
            yield from _axes_of_keys(values, location, f"{prefix}{name}.")
        elif isinstance(values, list) and values:
            yield [SweepEntry([], [], as_layer({f"{prefix}{name}": value})) for value in values]
        else:
            raise BadInput(f"{location}.{prefix}{name} is {values!r}. List its values, as in [1, 2].")


def _nonempty_list(value: Any, location: str) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise BadInput(
            f"{location} must be a list with at least one item, each on a line that begins with `-`."
        )
    return value


def _parse_axis(value: Any, location: str) -> list[SweepEntry]:
    return [
        _parse_entry(each, f"{location}.{number}")
        for number, each in enumerate(_nonempty_list(value, location))
    ]


def _parse_entry(value: Any, location: str) -> SweepEntry:
    fields = {} if value is None else value
    if not isinstance(fields, dict) or not isinstance(fields.get("config") or {}, dict):
        raise BadInput(
            f"{location} is {value!r}. An entry looks like {{tags: [a], config: {{runner.lr: 0.1}}}}."
        )
    for key in fields.keys() - set(_ENTRY_KEYS):
        hint = did_you_mean(str(key), _ENTRY_KEYS) or " Values go under `config`."
        raise BadInput(f"{location}.{key} is not a known key.{hint}")
    return SweepEntry(
        _as_strings(fields.get("tags")),
        _as_strings(fields.get("config_files")),
        as_layer(fields.get("config") or {}),
    )


def _as_strings(value: Any) -> list[str]:
    return [str(each) for each in (value if isinstance(value, list) else [] if value is None else [value])]


def parse_subset(arguments: Sequence[str]) -> list[int]:
    """Return the element indices of `--subset`, which may be separated by commas or spaces."""
    numbers = [number for argument in arguments for number in argument.replace(",", " ").split()]
    if not all(number.isdecimal() for number in numbers) or (arguments and not numbers):
        raise BadInput(f"--subset {' '.join(arguments)}: list elements by their numbers from 0, as in 0,3.")
    return list(map(int, numbers))
