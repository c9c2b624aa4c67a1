"""Copying the selected files, and packing the copy."""

import os
import shutil
import stat
import tarfile
from collections.abc import Iterable
from pathlib import Path

from rank_runtime.errors import BadInput


def copy_files(root: Path, names: Iterable[str], into: Path) -> dict[str, str]:
    """Returns the links that lead out of the tree, with their targets. They are inputs, not code."""
    outward = {}
    for name in names:
        source, copy = root / name, into / name
        try:
            mode = source.lstat().st_mode
        except (FileNotFoundError, NotADirectoryError):  # Deleted, but still in git's index.
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        if stat.S_ISREG(mode):
            try:
                shutil.copy2(source, copy)
            except PermissionError:
                raise BadInput(
                    f"{source} cannot be read. Allow it, or name it in job.code.exclude."
                ) from None
        elif stat.S_ISLNK(mode):
            target = Path(os.path.realpath(source))
            if target.is_relative_to(root):
                copy.symlink_to(os.path.relpath(target, source.parent))
            elif target.exists():
                outward[name] = str(target)
    return outward


def pack(folder: Path, archive: Path) -> None:
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        for entry in sorted(folder.iterdir()):
            tar.add(entry, entry.name)
