"""The user's work tree as it is sent: the files of a snapshot, and the commits that the host lacks."""

import io
import os
import socket
import tarfile
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from prefect_reprise.remote.mirror import GIT_FOLDER, version_of_file
from prefect_reprise.tasks import git
from prefect_reprise.tasks.config.overrides import apply_overrides
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.snapshot.files import select_files
from rank_runtime.config.paths import absolute
from rank_runtime.config.schema import Code
from rank_runtime.errors import BadInput
from rank_runtime.record.files import digest_of
from rank_runtime.secrets import is_secret_file

_MAX_BYTES = 2 << 30


def project_root() -> Path:
    return git.work_tree(Path.cwd()) or Path.cwd()


def key_of(root: Path) -> str:
    """The name of a project's mirror. Two machines, or two checkouts, never share one."""
    return digest_of(os.fsencode(f"{socket.gethostname()}:{root}"))[:12]


def _code_settings(words: Sequence[str]) -> Code:
    """Only the host can resolve the config, so this reads `job.code` as it is written."""
    configs = [word for word in words if word.endswith((".yaml", ".yml", ".py")) and os.path.isfile(word)]
    overrides = [word for word in words if word.lstrip("+").startswith("job.code.")]
    with suppress(BadInput, ValueError, KeyError, TypeError):  # The host says what is wrong with it.
        layers = Request(configs[0] if configs else "any.py", overrides).read_layers(
            lambda name: absolute(name, Path.cwd())
        )
        return Code.model_validate(apply_overrides(layers.base, layers.overrides)["job"]["code"])
    return Code()


class WorkTree:
    """Git's own files, and those that may hold credentials, stay here."""

    def __init__(self, root: Path, words: Sequence[str]) -> None:
        if root in (Path.home(), Path("/")):
            raise BadInput(f"That would send all of {root}. Go to the project's folder.")
        self.root = root
        names = [
            name for name in select_files(root, _code_settings(words), ()) if os.path.lexists(root / name)
        ]
        self.withheld = [name for name in names if is_secret_file(name)]
        sizes = {name: (root / name).lstat().st_size for name in names if name not in self.withheld}
        if sum(sizes.values()) > _MAX_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            raise BadInput(
                f"The work tree has more than {_MAX_BYTES >> 30} GB, and its largest file is {largest}. "
                "Keep data on the cluster, and name it in .gitignore or job.code.exclude."
            )
        self._files = {name: version for name in sizes if (version := version_of_file(root / name))}
        folders = {"", *(str(up) for name in names for up in Path(name).parents[:-1])}
        self._heads = {
            name: git.head_of(root / name) for name in sorted(folders) if (root / name / ".git").exists()
        }

    def description(self) -> dict[str, Any]:
        return {"files": self._files, "heads": self._heads}

    def send(self, lacking: dict[str, Any], stream: IO[bytes]) -> int:
        """Write what the host has asked for, and return the number of files."""
        # Uncompressed, it has whole blocks, so the host can tell its end while the stream stays open.
        with tarfile.open(fileobj=stream, mode="w|") as archive:
            for name in filter(self._files.__contains__, lacking["files"]):
                member = archive.gettarinfo(self.root / name, name)
                if member.islnk():  # Its other name may not be among those that are sent.
                    member.type, member.size = tarfile.REGTYPE, (self.root / name).stat().st_size
                with io.BytesIO() if member.issym() else (self.root / name).open("rb") as file:
                    archive.addfile(member, file)
            for number, (name, (commit, _)) in enumerate(self._heads.items()):
                if commit and name in lacking["commits"]:
                    with tempfile.TemporaryDirectory() as scratch:
                        git.pack_commits(self.root / name, commit, lacking["commits"][name], Path(scratch))
                        archive.add(scratch, f"{GIT_FOLDER}/{number}")
        stream.flush()
        return len(lacking["files"])
