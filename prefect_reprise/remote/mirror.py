"""The copy of a laptop's work tree on the cluster, from which its runs are launched."""

import fcntl
import os
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from prefect_reprise.tasks import git
from prefect_reprise.tasks.find import reprise_home
from rank_runtime.errors import BadInput
from rank_runtime.record.files import digest_of_file, read_json, write_json

GIT_FOLDER = ".reprise-commits"
_locks: list[IO[str]] = []


def version_of_file(path: Path) -> str | None:
    """Return what is equal on both machines if a file need not be sent."""
    if path.is_symlink():
        return f"-> {os.readlink(path)}"
    return f"{digest_of_file(path)} {path.stat().st_mode & 0o100}" if path.is_file() else None


def unlock_mirror() -> None:
    """Call it once a run has its snapshot, so that the next command may bring other code."""
    while _locks:
        _locks.pop().close()


class Mirror:
    """It deletes only what it has been sent. Run folders, and whatever else was made in it, stay."""

    def __init__(self, key: str, name: str) -> None:
        self._folder = reprise_home() / "mirrors" / key
        self.root = self._folder / (name or "project")
        self._listing = self._folder / "sent.json"

    def lacking(self, tree: dict[str, Any]) -> dict[str, Any]:
        """Lock the mirror, and return the files that differ, and each repository's commit if it is another."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self.root.mkdir(exist_ok=True)
        _locks.append(lock := (self._folder / "lock").open("w"))
        with suppress(OSError):  # Some Lustre mounts have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        files = [
            name for name, version in tree["files"].items() if version_of_file(self.root / name) != version
        ]
        has = {
            name: git.head_of(self.root / name)[0] if (self.root / name / ".git").exists() else None
            for name in tree["heads"]
        }
        return {
            "files": files,
            "commits": {name: own for name, own in has.items() if own != tree["heads"][name][0]},
        }

    def receive(self, tree: dict[str, Any], lacking: dict[str, Any], stream: IO[bytes]) -> None:
        earlier = read_json(self._listing) if self._listing.exists() else []
        write_json(
            self._listing, sorted({*earlier, *tree["files"]})
        )  # In case the connection is lost on the way.
        for name in {*earlier} - tree["files"].keys() | {*lacking["files"]}:
            with suppress(OSError):
                (self.root / name).unlink()
                os.removedirs((self.root / name).parent)
        self.root.mkdir(exist_ok=True)
        shutil.rmtree(commits := self.root / GIT_FOLDER, ignore_errors=True)
        try:
            with tarfile.open(fileobj=stream, mode="r|") as archive:
                archive.extractall(self.root, filter="tar")
        except (tarfile.TarError, OSError) as error:
            raise BadInput(f"The work tree has not arrived whole in {self.root}: {error}") from None
        for name in (
            name for name in lacking["files"] if version_of_file(self.root / name) != tree["files"][name]
        ):
            raise BadInput(f"{name} has changed while it was sent. Try again.")
        for number, (name, (commit, branch)) in enumerate(tree["heads"].items()):
            git.take_commits(self.root / name, commit, branch, commits / str(number))
        shutil.rmtree(commits, ignore_errors=True)
        write_json(self._listing, sorted(tree["files"]))
