"""The file system as one element's code sees it. Each method stands for a system call, and records its write."""

import errno
import os
import posix
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from rank_runtime.fence.overlay import Overlay
from rank_runtime.fence.owners import Owners
from rank_runtime.fence.places import Places
from rank_runtime.fence.walk import Entry, copy_over, look_up_on_disk, os_error, status_of, walk
from rank_runtime.outputs.journal import Journal, Kind, place_of


def kind_of_open(flags: int) -> Kind | None:
    """Return what opening a file with `flags` does to it, or None if it is only read."""
    if flags & os.O_TRUNC and not flags & os.O_EXCL:
        return Kind.REPLACED
    if not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        return None
    return Kind.APPENDED if flags & os.O_APPEND else Kind.UPDATED


class Hiding(Protocol):
    """What a resumed attempt must not see yet. `rewind.hidden` has it. It is false once there is nothing."""

    def hides(self, path: str, found: os.stat_result) -> bool: ...
    def changes_listing(self, folder: str) -> bool: ...
    def is_our_link(self, path: str) -> bool: ...
    def make_way(self, path: str, *, keeps_name: bool) -> None: ...
    def show_folders(self, path: str) -> None: ...
    def earlier_name(self, path: str) -> str | None: ...


class View:
    """Leads from places to paths. With neither an overlay nor owners the two are the same, and it only records."""

    def __init__(
        self, places: Places, journal: Journal, overlay: Overlay | None = None, owners: Owners | None = None
    ) -> None:
        self.places, self.journal, self.overlay, self.owners = places, journal, overlay, owners
        self.hiding: Hiding | None = None
        self._spared: set[str] = set()
        """What the code believes it has removed. It stays for another element, and is hidden from this one."""
        self._made: set[str] = set()
        """What it has set out to make where nothing was. Of two that race for a lock, the loser may have the claim."""

    @property
    def redirects_reads(self) -> bool:
        return bool(self.overlay or self.hiding or self._spared or (self.owners and self.owners.has_copies()))

    def resolve(self, path: str, *, follows: bool = True) -> tuple[Entry, Entry]:
        """Return the parent and the entry of an absolute path."""
        # The working folder or a descriptor may lie among the copies, and so give away their path.
        is_copy = self.overlay is not None and f"{path}/".startswith(f"{self.overlay.copies}/")
        place = path.removeprefix(self.overlay.copies) if self.overlay and is_copy else path
        parent, entry = walk(place, self._look_up, follows=follows or path.endswith("/"))
        return parent, self._unless_hidden(entry._replace(is_direct=False) if is_copy else entry)

    def _unless_hidden(self, entry: Entry) -> Entry:
        """A way may lead through a hidden folder, since another node may have made it again a moment ago."""
        if self.hiding and entry.found and self.hiding.hides(entry.path, entry.found):
            return Entry(
                entry.place, f"{entry.path}.reprise-hidden", None, is_direct=False, hidden=entry.path
            )
        return entry

    def _as_earlier(self, entry: Entry, path: str) -> Entry:
        """Return the entry that an earlier attempt has made in place of a new one at `path`, or else that one."""
        if (
            self.hiding
            and not entry.found
            and not entry.hidden
            and (earlier := self.hiding.earlier_name(path))
        ):
            return self.resolve(f"{os.path.dirname(entry.place)}/{os.path.basename(earlier)}")[1]
        return entry

    def _look_up(self, parent: Entry, name: str) -> Entry:
        entry = self._look_up_shared(parent, name)
        if entry.is_folder and entry.place in self._spared:
            return Entry(entry.place, f"{entry.path}/.reprise-removed", None)
        if self.owners and not entry.is_folder and (known_as := self.places.name_of(entry.place)):
            own = Entry(entry.place, path := f"{self.owners.kept}/{known_as}", status_of(path))
            return own if (own.found and not own.is_folder) or entry.place in self._spared else entry
        return entry

    def _look_up_shared(self, parent: Entry, name: str) -> Entry:
        return self.overlay.look_up(parent, name) if self.overlay else look_up_on_disk(parent, name)

    def is_kept(self, path: str) -> bool:
        return self.owners is not None and path.startswith(f"{self.owners.kept}/")

    def _overlay_of(self, entry: Entry) -> Overlay | None:
        is_covered = self.overlay and self.overlay.covers(entry.place) and not self.is_kept(entry.path)
        return self.overlay if is_covered else None

    def record(self, kind: Kind, entry: Entry) -> str | None:
        """Add a write to the journal, and return the name under which it stands there, if it does."""
        if name := self.places.name_of(entry.place):
            self.journal.add(kind, name, entry.version)
        return name

    def path_to_write(self, parent: Entry, entry: Entry, kind: Kind) -> str:
        """Return the path at which to open, make or replace `entry`."""
        if self.hiding and entry.hidden:
            self.hiding.make_way(entry.hidden, keeps_name=kind is not Kind.UPDATED)
            entry = self.resolve(entry.place, follows=False)[1]
        path = self._path_to_write(parent, entry, kind)
        if kind is not Kind.UPDATED and (earlier := self._as_earlier(entry, path)) is not entry:
            return self.path_to_write(parent, earlier, kind)
        return path

    def _path_to_write(self, parent: Entry, entry: Entry, kind: Kind) -> str:
        if entry.found and not entry.is_file and not entry.is_link:  # A folder, a pipe or a device.
            return entry.path
        if overlay := self._overlay_of(entry):
            overlay.check_writable(parent if entry.found is None else entry)
        name = self.record(kind, entry)
        path = overlay.own_path(entry, 0 if kind is Kind.REPLACED else None) if overlay else entry.path
        if self.owners and name and not self.places.is_shared(entry.place):
            if kind is not Kind.REPLACED and not self.is_kept(path):
                self.owners.claim(name)
                if kind is Kind.UPDATED and not entry.found:
                    self._made.add(name)
            elif self.is_kept(path) or not self.owners.take_over(name, path):
                return self.owners.own_path(name)
        return path

    def path_to_change(self, entry: Entry) -> str:
        """Return the path at which to change the mode or the times of `entry`."""
        overlay = self._overlay_of(entry)
        return overlay.own_path(entry) if overlay and entry.found else entry.path

    def make_folder(self, entry: Entry, call: Callable[[str], None]) -> None:
        """As `make`. In a sweep the element then needs that folder, even if another has made it."""
        was_spared = entry.place in self._spared
        self._spared.discard(entry.place)
        parent, entry = self.resolve(entry.place or "/", follows=False)
        if self.owners and (name := self.places.name_of(entry.place)):
            self.owners.use_folder(name)

        def make_unless_earlier(path: str) -> None:
            if self.hiding and (earlier := self._as_earlier(entry, path)) is not entry:
                self.hiding.show_folders(earlier.hidden or earlier.path)
            else:
                call(path)

        if self.hiding and entry.hidden and stat.S_ISDIR(posix.lstat(entry.hidden).st_mode):
            self.hiding.show_folders(entry.hidden)
        elif not was_spared or not entry.is_folder:
            self.make(parent, entry, make_unless_earlier)

    def make(self, parent: Entry, entry: Entry, call: Callable[[str], None]) -> None:
        """Make a link or a pipe, by calling `call` with its path."""
        overlay = self._overlay_of(entry)
        if overlay and overlay.may_make_again(entry):
            overlay.own_path(entry)
        elif entry.found:
            raise os_error(errno.EEXIST)
        else:
            call(self.path_to_write(parent, entry, Kind.UPDATED))

    def listing(self, folder: Entry) -> dict[str, Entry] | None:
        """Return what a folder holds, or None if that is what the disk lists at its path."""
        has_changed = self.overlay and self.overlay.has_changed(folder)
        kept: list[str] = []
        if self.owners and (known_as := self.places.name_of(f"{folder.place}/")):
            with suppress(OSError):
                kept = posix.listdir(f"{self.owners.kept}/{known_as}")
        has_spared = any(place.rpartition("/")[0] == folder.place for place in self._spared)
        has_hidden = self.hiding and self.hiding.changes_listing(folder.path)
        if not folder.is_folder or not (has_changed or kept or has_spared or has_hidden):
            return None
        names = (
            self.overlay.candidates(folder) if self.overlay and has_changed else posix.listdir(folder.path)
        )
        entries = {name: self._unless_hidden(self._look_up(folder, name)) for name in (*names, *kept)}
        return {
            name: entry
            for name, entry in entries.items()
            if entry.found and not (self.hiding and self.hiding.is_our_link(entry.path))
        }

    def _children(self, folder: Entry) -> dict[str, Entry]:
        if (listing := self.listing(folder)) is not None:
            return listing
        return {name: self._look_up(folder, name) for name in posix.listdir(folder.path)}

    def _may_remove(self, entry: Entry) -> bool:
        name = self.record(Kind.REMOVED, entry)
        if not self.owners or not name:
            return True
        if entry.is_folder:
            return self.owners.leave_folder(name)
        if not self._is_contested(entry) or name in self._made:
            return True
        return self.owners.take_over(name, entry.path)

    def _is_contested(self, entry: Entry) -> bool:
        """True for a file that the other elements see too."""
        return not (entry.is_folder or self.is_kept(entry.path) or self.places.is_shared(entry.place))

    def _after_removal(self, entry: Entry) -> None:
        if self.owners and (name := self.places.name_of(entry.place)):
            if self._is_contested(entry):
                self.owners.release(name)
                self._made.discard(name)
            elif self.is_kept(entry.path):  # The other element's file must not come into view.
                self._spared.add(entry.place)

    def remove(self, entry: Entry, *, as_folder: bool) -> None:
        if not entry.found or entry.is_folder != as_folder:
            raise os_error(errno.ENOENT if not entry.found else errno.ENOTDIR if as_folder else errno.EISDIR)
        if as_folder and self._children(entry):
            raise os_error(errno.ENOTEMPTY)
        for name in posix.listdir(entry.path) if as_folder and self.hiding else ():
            if self.hiding and self._unless_hidden(self._look_up(entry, name)).hidden:
                self.hiding.make_way(f"{entry.path}/{name}", keeps_name=False)
        has_spared = as_folder and any(each.startswith(f"{entry.place}/") for each in self._spared)
        if not self._may_remove(entry) or (has_spared and self._holds_anything(entry)):
            self._spared.add(entry.place)
            return
        if overlay := self._overlay_of(entry):
            overlay.remove(entry)
        else:
            (posix.rmdir if as_folder else posix.unlink)(entry.path)
        self._after_removal(entry)

    def _holds_anything(self, folder: Entry) -> bool:
        """Whether the other elements see anything in `folder`."""
        names = self.overlay.candidates(folder) if self.overlay else posix.listdir(folder.path)
        return any(self._look_up_shared(folder, name).found for name in names)

    def rename(self, source: Entry, parent: Entry, target: Entry) -> None:
        if not source.found:
            raise os_error(errno.ENOENT)
        if target.place.startswith(f"{source.place}/"):
            raise os_error(errno.EINVAL)
        if target.found and source.is_folder != target.is_folder:
            raise os_error(errno.ENOTDIR if source.is_folder else errno.EISDIR)
        if source.place == target.place:
            return
        if source.is_folder:
            self._rename_folder(source, parent, target)
            return
        path = self.path_to_write(parent, target, Kind.REPLACED)
        if not self._may_remove(source):
            copy_over(source.path, path)
            self._spared.add(source.place)
        elif not self._move(source, self.path_to_change(source), target, path):
            copy_over(self.path_to_change(source), path)
            self.remove(self.resolve(source.place, follows=False)[1], as_folder=False)

    def _move(self, source: Entry, from_path: str, target: Entry, to_path: str) -> bool:
        """Returns False if the paths lie on two file systems, which the places need not."""
        try:
            posix.rename(from_path, to_path)
        except OSError as error:
            if error.errno != errno.EXDEV or (from_path, to_path) == (source.place, target.place):
                raise
            return False
        if overlay := self._overlay_of(source):
            overlay.mark_removed(source)
        self._after_removal(source)
        return True

    def _rename_folder(self, source: Entry, parent: Entry, target: Entry) -> None:
        assert source.found is not None
        if target.found:
            self.remove(target, as_folder=True)
            parent, target = self.resolve(target.place, follows=False)
        if not target.found and self._can_move_whole(source, source.path, target):
            path = self.path_to_write(parent, target, Kind.UPDATED)
            if self._move(source, source.path, target, path):
                return
        mode = source.found.st_mode & 0o777 | 0o700
        self.make_folder(target, lambda path: posix.mkdir(path, mode))
        made = self.resolve(target.place)[1]
        for name, child in self._children(source).items():
            self.rename(child, made, self._look_up(made, name))
        self.remove(self.resolve(source.place)[1], as_folder=True)

    def _can_move_whole(self, source: Entry, path: str, target: Entry) -> bool:
        """Whether all that `source` holds lies at `path` and is this element's to move. It records the move."""
        overlay = self._overlay_of(source)
        if self._spared or source.path != path or (overlay and path != overlay.copies + source.place):
            return False
        if not self._may_remove(source):
            return False
        name = self.record(Kind.REPLACED, target)
        if source.is_folder and self.owners and name:
            self.owners.use_folder(name)
        if not source.is_folder:
            return (
                not self.owners
                or not name
                or not self._is_contested(target)
                or self.owners.take_over(name, target.path)
            )
        return all(
            self._can_move_whole(child, f"{path}/{name}", Entry(f"{target.place}/{name}", "", None))
            for name, child in self._children(source).items()
        )

    def record_rename(self, source: Entry, target: Entry) -> None:
        """Record a rename that the disk carries out by itself."""
        if source.found and any(self.places.name_of(each.place) for each in (source, target)):
            self.record(Kind.REMOVED, source)
            self.record(Kind.REPLACED, target)
            for name in posix.listdir(source.path) if source.is_folder else ():
                self.record_rename(look_up_on_disk(source, name), look_up_on_disk(target, name))

    def shared_in_place_of(self, path: str) -> str | None:
        """Give up an empty file of the element's own, and return the path that the other elements use."""
        if not self.owners or not self.is_kept(path) or not (found := status_of(path)) or found.st_size:
            return None
        posix.unlink(path)
        name = path.removeprefix(f"{self.owners.kept}/")
        place = place_of(name) or f"{self.places.root}/{name}"
        self._spared.discard(place)
        return self.path_to_write(*self.resolve(place), Kind.UPDATED)
