"""Putting a package that is installed in one environment into another, so that it need not be fetched."""

import csv
import os
import shutil
import sys
from pathlib import Path


def can_reuse(metadata: Path) -> bool:
    """True if the package lists its files, or is a folder that `setup.py develop` has put on the path."""
    return (metadata / "RECORD").is_file() or not metadata.parent.name.endswith("-packages")


def reuse_package(metadata: Path, site_packages: Path, python: Path | None) -> None:
    """Give `site_packages` the package's files. Its commands will run with `python`, or are left out.

    They are hard links where that is allowed, which take no room. An upgrade replaces files and never writes into
    them, so it leaves these as they are.
    """
    if not (metadata / "RECORD").is_file():
        (site_packages / f"{metadata.stem}.pth").write_text(f"{metadata.parent}\n")
        return
    prefix = str(site_packages.parents[2] if python else site_packages)
    with (metadata / "RECORD").open(newline="", encoding="utf-8") as record:
        names = {row[0] for row in csv.reader(record) if row}
    # Bytecode that was written on first use is not listed, and compiling torch again takes each rank a while.
    names |= {_bytecode_of(name) for name in names if name.endswith(".py")}
    for name in sorted(names):
        source, target = (
            os.path.join(metadata.parent, name),
            os.path.normpath(os.path.join(site_packages, name)),
        )
        if not target.startswith(f"{prefix}/") or not os.path.isfile(source) or os.path.lexists(target):
            continue
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if not (
            python
            and os.path.dirname(target) == f"{prefix}/bin"
            and _copy_command(Path(source), Path(target), python)
        ):
            _link_or_copy(source, target)


def _bytecode_of(name: str) -> str:
    folder, file = os.path.split(name)
    return os.path.join(folder, "__pycache__", f"{file[:-3]}.{sys.implementation.cache_tag}.pyc")


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # It is on another file system, or belongs to another user.
        shutil.copy2(source, target)


def _copy_command(source: Path, target: Path, python: Path) -> bool:
    """Copy a Python script such as `torchrun`, which names its interpreter. Return False for any other file."""
    with source.open("rb") as file:
        first = file.readline(4096)
        if not (first.startswith(b"#!") and b"python" in first):
            return False
        target.write_bytes(b"#!" + bytes(python) + b"\n" + file.read())
    target.chmod(0o755)
    return True
