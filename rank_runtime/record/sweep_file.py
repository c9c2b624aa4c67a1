"""The `sweep.yaml` file: a line per element, in order, so that a job can find its own without reading the rest."""

import bisect
import mmap
from collections.abc import Mapping
from pathlib import Path

from rank_runtime.config.elements import Change
from rank_runtime.record.files import (
    check_version,
    from_yaml,
    read_yaml,
    to_yaml,
    to_yaml_line,
    with_version,
    write_atomically,
)

_INDENT = b"\n  "


def write_sweep(path: Path, changes: Mapping[int, list[Change]]) -> None:
    lines = (f"  {element}: {to_yaml_line(changes[element])}\n" for element in sorted(changes))
    write_atomically(path, "".join([to_yaml(with_version({})), "elements:\n", *lines]))


def read_sweep(path: Path) -> dict[int, list[Change]]:
    elements: dict[int, list[Change]] = check_version(read_yaml(path), path)["elements"]
    return elements


def changes_of(path: Path, element: int) -> list[Change]:
    """Return one element's changes to the config, found by binary search."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:

        def line_at(offset: int) -> bytes:
            start = text.rfind(b"\n", 0, offset) + 1
            return text[start : text.find(b"\n", start)]

        def element_at(offset: int) -> int:
            return int(line_at(offset).partition(b":")[0])

        first = text.find(_INDENT) + 1
        found = bisect.bisect_left(range(len(text)), element, first, len(text) - 1, key=element_at)
        changes: list[Change] = from_yaml(line_at(found)).get(element, [])
    return changes
