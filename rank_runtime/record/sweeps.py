"""The files that say how each element's config differs from the first: that of the launch, and one per addition."""

import bisect
import mmap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Self

from rank_runtime.config.elements import Change
from rank_runtime.record.files import (
    check_version,
    from_yaml,
    names_in,
    read_yaml,
    to_yaml_line,
    with_version,
    write_atomically,
    write_once,
)

_INDENT = b"\n  "


def _text_of(changes: Mapping[int, list[Change]], **header: Any) -> str:
    """Each key and each element has one line, so that it can be read without the others."""
    first = (f"{key}: {to_yaml_line([value])[1:-1]}\n" for key, value in with_version(header).items())
    lines = (f"  {element}: {to_yaml_line(changes[element])}\n" for element in sorted(changes))
    return "".join([*first, "elements:\n", *lines])


def write_sweep(path: Path, changes: Mapping[int, list[Change]]) -> None:
    write_atomically(path, _text_of(changes))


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


@dataclass(frozen=True)
class Additions:
    """The elements that a run has been given since its launch, as of one look at their folder.

    A file is named by its number and its first element. Two writers at once choose one name, and only one gets it.
    """

    folder: Path
    firsts: tuple[int, ...] = ()
    end: int = 0

    def __len__(self) -> int:
        return len(self.firsts)

    def _path(self, number: int, first: int) -> Path:
        return self.folder / f"{number:04}-{first:06}.yaml"

    @property
    def paths(self) -> list[Path]:
        return [self._path(*each) for each in enumerate(self.firsts)]

    @property
    def elements(self) -> range:
        return range(self.firsts[0] if self else 0, self.end)

    def refreshed(self) -> Self:
        names = (name.removesuffix(".yaml") for name in names_in(self.folder) if name[0].isdecimal())
        found = {int(number): int(first) for number, _, first in (name.partition("-") for name in names)}
        # A listing can miss a file that is made during it, and still have the next.
        firsts = tuple(found[number] for number in takewhile(found.__contains__, count()))
        if len(firsts) <= len(self):
            return self
        with self._path(len(firsts) - 1, firsts[-1]).open("rb") as file:
            header = from_yaml(file.readline() + file.readline())
        return replace(self, firsts=firsts, end=check_version(header, self.folder)["end"])

    def append(self, changes: Mapping[int, list[Change]], origins: Mapping[int, Any]) -> bool:
        """Return False if another writer was first. `origins` say what each element was made from."""
        text = _text_of(changes, end=max(changes) + 1, origins=dict(origins))
        return write_once(self._path(len(self), min(changes)), text)

    def _holder(self, element: int) -> Path:
        number = bisect.bisect_right(self.firsts, element) - 1
        return self._path(number, self.firsts[number])

    def changes_of(self, element: int) -> list[Change]:
        return changes_of(self._holder(element), element)

    def origin_of(self, element: int) -> Any:
        return read_yaml(self._holder(element))["origins"][element]

    def read(self, key: str) -> dict[int, Any]:
        """Return the `elements`' changes, or their `origins`."""
        return {index: each for path in self.paths for index, each in read_yaml(path)[key].items()}
