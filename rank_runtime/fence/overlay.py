"""A fenced run's own copies of what lies outside its folder. A file is copied when the run first changes it."""

import errno
import os
import posix
import stat
from contextlib import suppress
from itertools import accumulate

from rank_runtime.fence.earlier import Earlier
from rank_runtime.fence.places import Places
from rank_runtime.fence.walk import Entry, copy_once, look_up_on_disk, make_folders, os_error, status_of
from rank_runtime.record.files import digest_of
from rank_runtime.record.folder import RunFolder


class Overlay:
    """Lays the run's copies over the disk. All its state is in the run folder, where every rank and attempt sees it."""

    def __init__(self, run: RunFolder, places: Places, earlier: Earlier) -> None:
        self.copies = os.path.realpath(run.own_copies)
        self._removals, self._drafts = str(run.removals), str(run.private / "drafts")
        self._places, self._earlier = places, earlier
        for place in places.shared:
            earlier.reveal(place)

    def covers(self, place: str) -> bool:
        return not self._places.is_own(place) and not self._places.is_shared(place)

    def _marker(self, place: str) -> str:
        return f"{self._removals}/{digest_of(os.fsencode(place))}"

    def look_up(self, parent: Entry, name: str) -> Entry:
        real = look_up_on_disk(parent, name)
        if not self.covers(place := real.place):
            return real._replace(has_own=True)  # As /dev/shm in /dev, a covered folder may lie below.
        copy = self.copies + place
        own = status_of(copy) if parent.has_own else None
        own = None if own and self._is_pointer(place, own) else own
        is_removed = not parent.shows_place or (parent.has_own and posix.access(self._marker(place), os.F_OK))
        if not own and not is_removed and (restored := self._restored(place)):
            return restored
        shows_place = not is_removed and not self._earlier.hides(place, real.found)
        if own and not (stat.S_ISDIR(own.st_mode) and shows_place and real.is_folder):
            return Entry(place, copy, own, shows_place, has_own=True)
        return (
            Entry(place, place, real.found, has_own=own is not None)
            if shows_place
            else Entry(place, copy, None, False)
        )

    def _is_pointer(self, place: str, own: os.stat_result) -> bool:
        """True for a link that `fill_with_pointers` has made, which is no copy."""
        return stat.S_ISLNK(own.st_mode) and posix.readlink(self.copies + place) == place

    def _drop_pointers_to(self, place: str) -> None:
        """A write through a pointer, or through one to a folder above, would reach the disk."""
        if not posix.access(self._marker("pointers"), os.F_OK):
            return
        for each in list(accumulate(place.split("/"), "{}/{}".format))[1:]:
            if not (own := status_of(self.copies + each)):
                return
            if self._is_pointer(each, own):
                with suppress(FileNotFoundError):
                    posix.unlink(self.copies + each)

    def fill_with_pointers(self, folder: Entry) -> None:
        """Make the copy of a folder whole for a program that sees the disk, with a link to each file that it lacks."""
        self._mark("pointers")
        for entry in (self.look_up(folder, name) for name in set(self.candidates(folder))):
            if entry.is_folder and (entry.has_own or self.has_changed(entry)) and self.covers(entry.place):
                self.own_path(entry)
                self.fill_with_pointers(entry._replace(has_own=True))
            elif entry.found and entry.path == entry.place:
                with suppress(FileExistsError):
                    posix.symlink(entry.place, self.copies + entry.place)
            elif entry.found:
                self.own_path(entry)

    def _restored(self, place: str) -> Entry | None:
        source, size = self._earlier.restored.get(place, ("", 0))
        if not source or not (found := status_of(source)):
            return None
        if found.st_size == size:
            return Entry(place, source, found)
        self._drop_pointers_to(place)
        make_folders(self.copies, place.rpartition("/")[0])
        copy_once(source, copy := self.copies + place, self._drafts, size)
        return Entry(place, copy, status_of(copy), has_own=True)

    def has_changed(self, folder: Entry) -> bool:
        """False if the run sees in `folder` just what the disk has there."""
        is_recent = bool(
            folder.found and any(folder.found.st_mtime >= start for start, _ in self._earlier.spans)
        )
        is_affected = folder.has_own or folder.place in self._earlier.names_by_folder or is_recent
        return is_affected and self.covers(folder.place)

    def candidates(self, folder: Entry) -> list[str]:
        """Return the names that `folder` may have. `look_up` says which it has."""
        names = posix.listdir(folder.path or "/")
        with suppress(FileNotFoundError):
            names += posix.listdir(self.copies + folder.place)
        return [*names, *self._earlier.names_by_folder.get(folder.place, ())]

    def check_writable(self, entry: Entry) -> None:
        """Refuse what the disk would have refused the original, which may then have chosen another place."""
        was_written = self._earlier.spans or entry.place in self._earlier.folders
        if entry.path == entry.place and not was_written and not posix.access(entry.place or "/", os.W_OK):
            raise os_error(errno.EACCES)

    def may_make_again(self, entry: Entry) -> bool:
        """True for a folder that an original without a journal may have made, or may have found."""
        return entry.is_folder and not entry.has_own and self._earlier.is_from_a_span(entry.found)

    def own_path(self, entry: Entry, size: int | None = None) -> str:
        """Return the path of the run's copy. If there is none yet, it gets the entry's first `size` bytes, or all."""
        copy = self.copies + entry.place
        self._drop_pointers_to(entry.place)
        make_folders(self.copies, entry.place if entry.is_folder else entry.place.rpartition("/")[0])
        if not entry.has_own and (entry.is_file or entry.is_link):
            copy_once(entry.path, copy, self._drafts, size)
        return copy

    def remove(self, entry: Entry) -> None:
        """Make a file, a link or an empty folder disappear for this run."""
        self.mark_removed(entry)
        if entry.has_own:
            (posix.rmdir if entry.is_folder else posix.unlink)(self.copies + entry.place)

    def mark_removed(self, entry: Entry) -> None:
        """Hide for good what the disk has at the entry's place."""
        if status_of(entry.place) or entry.place in self._earlier.restored:
            self._drop_pointers_to(entry.place)
            make_folders(self.copies, entry.place.rpartition("/")[0])
            self._mark(entry.place)

    def _mark(self, name: str) -> None:
        make_folders(self._removals, "")
        posix.close(posix.open(self._marker(name), os.O_WRONLY | os.O_CREAT, 0o666))
