"""An element's working folder: a copy of the snapshot that it has to itself, with the inputs linked in.

It is a copy and not links, since scripts overwrite files that came with the project, such as their last output.
Copying a large project takes longer than a short element, so a supervisor hands its copy on from one element to
the next, once it has put back all that the last one touched.
"""

import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rank_runtime.config.paths import remap_paths
from rank_runtime.outputs.contents import is_from_snapshot
from rank_runtime.record.files import files_under
from rank_runtime.record.folder import RunFolder
from rank_runtime.secrets import is_secret_file

_Version = tuple[int, ...]
_BYTECODE = "__pycache__"


class WorkingFolders:
    """The working folders of the elements that one supervisor runs."""

    def __init__(self, run: RunFolder, *, reuses: bool) -> None:
        """`reuses` is only safe if the ranks run on this host. Another may go on showing the last element's files."""
        self._run, self._reuses = run, reuses
        self._spare = run.spare_work(uuid.uuid4().hex)
        self._has_spare = False
        self._holder: int | None = None
        """The element whose folder `_versions` describes, if it is not the spare one."""
        self._versions: dict[str, _Version] = {}
        self._older_processes: set[str] = set()

    def prepare(self, element: int) -> Path:
        """Create the working folder if it is missing, and return the folder in which the element's ranks start."""
        run, work = self._run, self._run.work(element)
        is_copied = not work.exists() and not self._has_spare
        if is_copied:
            draft = work.with_name(f"draft-{uuid.uuid4().hex}")
            shutil.copytree(run.code, draft, symlinks=True)
            draft.rename(work)
        elif not work.exists():
            work.parent.mkdir(exist_ok=True)
            self._spare.rename(work)
            self._has_spare, self._holder = False, element
        self._add_links(work)
        if self._reuses and not self._older_processes:
            self._older_processes = set(os.listdir("/proc"))
        (start := run.code_of(element) / run.facts.start_folder).mkdir(parents=True, exist_ok=True)
        if is_copied and self._reuses:
            self._holder, self._versions = element, dict(_versions_in(work))
        return start

    def _add_links(self, work: Path) -> None:
        run = self._run
        if run.git.is_dir():
            with suppress(FileExistsError):
                (work / ".git").symlink_to(os.path.relpath(run.git, work))
        private = {
            place: target for place, target in run.facts.private_links.items() if os.path.exists(target)
        }
        for place, target in (private | run.facts.input_links).items():
            link = Path(os.path.normpath(work / place))
            link.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                link.symlink_to(remap_paths(target, run.facts.own_places))

    def release(self, element: int) -> None:
        """Leave only its outputs in the folder of an element that has finished."""
        if self._holder == element and self._is_in_use(self._run.work(element)):
            self._holder = None
            return
        if self._holder == element:
            self._holder = None
            try:
                self._make_spare(element)
                self._has_spare = True
                return
            except OSError:  # The next element then gets a new copy.
                self.close()
        self._remove_copies(element)

    def _is_in_use(self, work: Path) -> bool:
        """A process that the element has detached would go on writing to the folder, whatever its name is then."""
        earlier, self._older_processes = self._older_processes, set(os.listdir("/proc"))
        for process in self._older_processes - earlier:
            with suppress(OSError):
                if Path(os.readlink(f"/proc/{process}/cwd")).is_relative_to(os.path.realpath(work)):
                    return True
        return False

    def close(self) -> None:
        """Delete the copy that no element has."""
        self._has_spare = False
        shutil.rmtree(self._spare, ignore_errors=True)

    def _make_spare(self, element: int) -> None:
        run, work = self._run, self._run.work(element)
        found = dict(_versions_in(work))
        touched = sorted({name for name, _ in found.items() ^ self._versions.items()})
        # Python checks bytecode against its source, so the next element may as well keep it.
        touched = [name for name in touched if not (_BYTECODE in name and name.endswith((_BYTECODE, ".pyc")))]
        outputs = work.with_name(f"outputs-{uuid.uuid4().hex}")
        for path in (work / name for name in touched if name in found):
            if (path.is_symlink() or path.is_file()) and self._is_output(element, path):
                (link := outputs / path.relative_to(work)).parent.mkdir(parents=True, exist_ok=True)
                os.link(path, link, follow_symlinks=False)
        # The outputs keep their paths, but for the moment between these two calls.
        work.rename(self._spare)
        if outputs.exists():
            outputs.rename(work)
        else:
            with suppress(OSError):
                work.parent.rmdir()
        for name in (name for name in reversed(touched) if name in found):
            if (path := self._spare / name).is_dir() and not path.is_symlink():
                path.rmdir()  # This fails if it is the snapshot's, with another mode. The copy is then given up.
            else:
                path.unlink()
        for name in (name for name in touched if self._versions.pop(name, None)):
            if (original := run.code / name).is_dir() and not original.is_symlink():
                (self._spare / name).mkdir()
                shutil.copymode(original, self._spare / name)
            else:
                shutil.copy2(original, self._spare / name, follow_symlinks=False)
            self._versions[name] = _version((self._spare / name).lstat())

    def _is_output(self, element: int, path: Path) -> bool:
        # Links to secret files are none, or a copy of the run folder that follows links would hold the keys.
        name = str(path.relative_to(self._run.work(element)))
        is_private = path.is_symlink() and (name in self._run.facts.private_links or is_secret_file(name))
        return not is_private and not is_from_snapshot(self._run, element, path)

    def _remove_copies(self, element: int) -> None:
        work = self._run.work(element)
        if (work / ".git").is_symlink():
            (work / ".git").unlink()
        for path in files_under(work):
            with suppress(OSError):
                if not self._is_output(element, path):
                    path.unlink()
        for folder, _, _ in os.walk(work, topdown=False):
            with suppress(OSError):
                os.rmdir(folder)


def _version(found: os.stat_result) -> _Version:
    """A program can set a file's modification time back, but not its change time."""
    if stat.S_ISDIR(found.st_mode):
        return (found.st_mode,)
    return found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _versions_in(root: Path) -> Iterator[tuple[str, _Version]]:
    """Yield all below `root` by its relative path. It runs after every element, so it avoids pathlib and long paths."""
    pending = [""]
    while pending:
        descriptor = os.open(f"{root}/{(prefix := pending.pop())}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in os.listdir(descriptor):
                version = _version(os.lstat(name, dir_fd=descriptor))
                if stat.S_ISDIR(version[0]):
                    pending.append(f"{prefix}{name}/")
                yield prefix + name, version
        finally:
            os.close(descriptor)
