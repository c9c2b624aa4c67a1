"""Showing a resumed script's start the files as its first attempt found them.

Otherwise it would refuse a used folder, open `version_1`, or resume by itself on top of us. Hiding moves nothing.
A file is hidden for as long as it is as the last attempt left it, so what one rank writes anew is there for all.
"""

import os
import posix
import stat
from contextlib import suppress

from rank_runtime.fence.walk import status_of
from rank_runtime.rewind.plan import Plan, mark
from rank_runtime.rewind.trail import MAX_COPIED_BYTES, Act, Trail, copy_path


class Hidden:
    """What `fence.view` asks about a path."""

    def __init__(self, plan: Plan, trail: Trail) -> None:
        self._left, self._names, self._trail = dict(plan.left), plan.names, trail
        self._links = set(plan.links)
        self._folders = set(map(os.path.dirname, [*plan.left, *plan.links]))
        self._claimed: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._left or self._links)

    def end(self, links: list[str]) -> None:
        """Show all again, but for the links of all ranks."""
        self._left, self._names = {}, {}
        self._links.update(links)
        self._folders = set(map(os.path.dirname, self._links))

    def show(self, paths: set[str]) -> None:
        self._left = {path: each for path, each in self._left.items() if path not in paths}

    def hides(self, path: str, found: os.stat_result) -> bool:
        return self._left.get(path) == mark(found)

    def changes_listing(self, folder: str) -> bool:
        return folder in self._folders

    def is_our_link(self, path: str) -> bool:
        return path in self._links

    def make_way(self, path: str, *, keeps_name: bool) -> None:
        """Empty a hidden file or folder, or remove it. It is copied first, so a kill loses nothing."""
        self._claimed.add(path)
        self.show_folders(os.path.dirname(path))
        if not (found := status_of(path)):
            return
        if stat.S_ISDIR(found.st_mode):
            for name in posix.listdir(path):
                self.make_way(f"{path}/{name}", keeps_name=False)
            posix.rmdir(path)
            return
        if found.st_size > MAX_COPIED_BYTES and self._trail.step is not None:
            with suppress(OSError):  # A second name saves the copy.
                posix.link(path, copy_path(self._trail.checkpoints, self._trail.step, path))
            keeps_name = False
        self._trail.copy(path)
        # Another rank may have opened it already, and must not be left writing to a file that has no name.
        with suppress(FileNotFoundError):
            posix.truncate(path, 0) if keeps_name and stat.S_ISREG(found.st_mode) else posix.unlink(path)

    def show_folders(self, path: str) -> None:
        """Show a folder that the program makes again, and those above it."""
        while self._left.pop(path, None):
            posix.utime(path)
            self._claimed.add(path)
            path = os.path.dirname(path)

    def earlier_name(self, path: str) -> str | None:
        """Return what the same call had made in that folder, if that had another name, as one made from the time has.

        `path` is then a link to it, which the program's own names and other programs go through.
        """
        site = self._trail.site() if self._names and self._trail.covers(path) else None
        names = self._names.get(f"{site} {os.path.dirname(path)}", [])
        earlier = next((each for each in names if each not in self._claimed and status_of(each)), None)
        if not earlier or path in names:
            self._claimed.add(path)
            return None
        self._claimed.add(earlier)
        self._links.add(path)
        self._folders.add(os.path.dirname(path))
        self._trail.add(Act.LINK, path)
        with suppress(FileExistsError):
            posix.symlink(os.path.basename(earlier), path)
        return earlier
