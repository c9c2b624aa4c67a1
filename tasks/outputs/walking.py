"""The files at a place."""

import heapq
import os
import stat
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

Entry = tuple[str, os.stat_result]
"""A file or a folder, by what follows the place's path in its own."""


class Walker:
    """It remembers the folders around the places, since a sweep may name thousands in one. So use it for one pass."""

    def __init__(self) -> None:
        self._listings: dict[str, list[str]] = {}

    def tops(self, path: str) -> list[str]:
        """Code adds to the name that it is given: `/out/model` may stand for `/out/model.pt`."""
        parent = os.path.dirname(path)
        if os.path.isdir(path) or parent == "/":
            return [path] if os.path.exists(path) else []
        if parent not in self._listings:
            self._listings[parent] = sorted(_entries(parent))
        listing, prefix = self._listings[parent], f"{path}." if os.path.exists(path) else path
        following = (listing[index] for index in range(bisect_left(listing, prefix), len(listing)))
        return [
            *([] if prefix == path else [path]),
            *takewhile(lambda each: each.startswith(prefix), following),
        ]

    def walk(self, path: str) -> Iterator[Entry]:
        """Newest folders first. Links are followed unless they lead back up, and run folders are left out."""
        folders: list[tuple[float, str, tuple[tuple[int, int], ...]]] = []

        def visit(names: Iterator[str], above: tuple[tuple[int, int], ...]) -> Iterator[Entry]:
            for name in names:
                with suppress(OSError):
                    found = os.stat(name)
                    if stat.S_ISDIR(found.st_mode):
                        if (identity := (found.st_dev, found.st_ino)) in above or _is_no_output(name):
                            continue
                        heapq.heappush(folders, (-found.st_mtime, name, (*above, identity)))
                    yield name.removeprefix(path), found

        yield from visit(iter(self.tops(path)), ())
        while folders:
            _, folder, above = heapq.heappop(folders)
            yield from visit(_entries(folder), above)


def _entries(folder: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from (entry.path for entry in entries)


def _is_no_output(folder: str) -> bool:
    is_run = os.path.exists(f"{folder}/run.json") and os.path.isdir(f"{folder}/ledger")
    return is_run or os.path.basename(folder) in ("__pycache__", ".git")
