"""Listing the files at a location."""

import heapq
import os
import stat
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

WalkedFile = tuple[str, os.stat_result]
"""A file or folder: its path without the location's prefix, and its `stat`. The location itself is the empty string."""


class FileWalker:
    """Lists the files at locations. Use an instance for one pass only.

    It caches the listing of each parent folder, since a sweep may name thousands of locations in one.
    """

    def __init__(self) -> None:
        self._listings: dict[str, list[str]] = {}

    def matching_paths(self, path: str) -> list[str]:
        """Return the existing paths that `path` stands for.

        Code often adds a suffix to the name that it is given, so `/out/model` also stands for `/out/model.pt`.
        """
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

    def walk(self, path: str) -> Iterator[WalkedFile]:
        """Yield all that is at or below `path`, newest folders first.

        Links are followed unless they form a loop. Run folders, `.git` and `__pycache__` are skipped.
        """
        folders: list[tuple[float, str, tuple[tuple[int, int], ...]]] = []

        def visit(names: Iterator[str], ancestors: tuple[tuple[int, int], ...]) -> Iterator[WalkedFile]:
            for name in names:
                with suppress(OSError):
                    found = os.stat(name)
                    if stat.S_ISDIR(found.st_mode):
                        if (identity := (found.st_dev, found.st_ino)) in ancestors or _is_skipped(name):
                            continue
                        heapq.heappush(folders, (-found.st_mtime, name, (*ancestors, identity)))
                    yield name.removeprefix(path), found

        yield from visit(iter(self.matching_paths(path)), ())
        while folders:
            _, folder, ancestors = heapq.heappop(folders)
            yield from visit(_entries(folder), ancestors)


def _entries(folder: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from (entry.path for entry in entries)


def _is_skipped(folder: str) -> bool:
    is_run = os.path.exists(f"{folder}/run.json") and os.path.isdir(f"{folder}/ledger")
    return is_run or os.path.basename(folder) in ("__pycache__", ".git")
