"""Keeping each element's file when several elements of a sweep write to one place.

The first to write owns the place. While it runs, each of the others gets a file of its own in `kept`. Once it has
succeeded, its file moves there, and the next takes the place over. Elements that run one after another so find
what they would find without Reprise. Appending destroys nothing, and always goes to the place itself.
"""

import os
import posix
import uuid
from contextlib import suppress

from rank_runtime.fence.walk import copy_once, make_folders, status_of
from rank_runtime.outputs.journal import Journal, Kind, place_of
from rank_runtime.record.files import digest_of
from rank_runtime.record.folder import RunFolder


class Owners:
    """One element's dealings with the others. A claim is a link, which only one process can make, also on NFS."""

    def __init__(self, run: RunFolder, element: int, journal: Journal) -> None:
        self._run, self._element, self._journal = run, element, journal
        self.kept = os.path.realpath(run.kept(element))
        self._claims, self._drafts = str(run.owners), str(run.private / "drafts")

    def has_copies(self) -> bool:
        return status_of(self.kept) is not None

    def own_path(self, name: str) -> str:
        return _make_room(self.kept, name)

    def _link(self, name: str) -> str:
        return f"{self._claims}/{digest_of(os.fsencode(name))}"

    def claim(self, name: str, suffix: str = "") -> int:
        """Claim `name` unless an element has, and return the one that holds it."""
        while True:
            with suppress(FileNotFoundError):
                return int(posix.readlink(self._link(name) + suffix))
            make_folders(self._claims, "")
            with suppress(FileExistsError):
                posix.symlink(str(self._element), self._link(name) + suffix)

    def release(self, name: str) -> None:
        """Give up the claim on a file that the element has removed, such as a lock."""
        with suppress(FileNotFoundError):
            posix.unlink(self._link(name))

    def _has_succeeded(self, element: int) -> bool:
        seal = self._run.outputs_file(element)
        return status_of(str(seal.parent)) is not None and seal.name in posix.listdir(seal.parent)

    def use_folder(self, name: str) -> None:
        """Say that the element needs a folder, so that no other removes it."""
        make_folders(users := f"{self._link(name)}-users", "")
        with suppress(FileExistsError):
            posix.symlink(".", f"{users}/{self._element}")

    def leave_folder(self, name: str) -> bool:
        """Say that it no longer does. Returns False if an element that may still run needs the folder."""
        users = f"{self._link(name)}-users"
        with suppress(FileNotFoundError):
            posix.unlink(f"{users}/{self._element}")
        return not status_of(users) or all(self._has_succeeded(int(each)) for each in posix.listdir(users))

    def take_over(self, name: str, path: str) -> bool:
        """Make it safe to destroy the file at `path`. Returns False if an element that may still run needs it."""
        if (owner := self.claim(name)) == self._element:
            return True
        if not self._has_succeeded(owner) or self.claim(name, f"-after-{owner}") != self._element:
            return False
        if (found := status_of(path)) and found.st_size:
            copy_once(path, _make_room(str(kept := self._run.kept(owner)), name), self._drafts)
            self._journal.add(Kind.SET_ASIDE, f"{kept.relative_to(self._run.root)}/{name}")
        posix.symlink(str(self._element), draft := f"{self._claims}/{uuid.uuid4().hex}")
        posix.rename(draft, self._link(name))
        return True


def _make_room(kept: str, name: str) -> str:
    path, place = f"{kept}/{name}", place_of(name) or ""
    if place:
        make_folders(path.removesuffix(place), place.rpartition("/")[0])
    else:
        make_folders(path.rpartition("/")[0], "")
    return path
