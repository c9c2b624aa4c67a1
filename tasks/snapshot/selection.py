"""Which files of a tree go into the snapshot."""

import os
from collections.abc import Callable, Collection, Iterator
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from prefect_reprise.tasks import git
from rank_runtime.config.schema import Code
from rank_runtime.secrets import is_secret_file

_NEVER_CODE = {
    ".git",
    ".hg",
    "__pycache__",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
    ".ipynb_checkpoints",
}


def select_files(root: Path, code: Code, left_out: Collection[Path]) -> list[str]:
    """Relative names of files and links. `left_out` holds real paths: inputs, runs and credentials."""

    @cache
    def is_wanted(name: str) -> bool:
        """Asked of each folder on the way to a file."""
        if not name:
            return True
        path = root / name
        if not is_wanted(os.path.dirname(name)) or path.name in _NEVER_CODE or path in left_out:
            return False
        return not is_environment_or_run(path)

    def walk(folder: str) -> Iterator[str]:
        for entry in os.scandir(root / folder):
            name = os.path.join(folder, entry.name)
            if not entry.is_dir(follow_symlinks=False):
                yield name
            elif is_wanted(name):
                yield from walk(name)

    if git.work_tree(root):
        tracked, names = _known_to_git(root, "")
    else:
        ignored = GitIgnoreSpec.from_lines(_lines(root / ".gitignore"))
        tracked, names = set(), {name for name in walk("") if not ignored.match_file(name)}
    if code.include:
        names.update(GitIgnoreSpec.from_lines(code.include).match_files(walk("")))
    excluded = GitIgnoreSpec.from_lines(code.exclude)
    left_out_names = {str(path.relative_to(root)) for path in left_out if path.is_relative_to(root)}
    return sorted(
        name
        for name in names - left_out_names
        if is_wanted(os.path.dirname(name))
        and os.path.basename(name) != ".git"
        and not excluded.match_file(name)
        and (name in tracked or not is_secret_file(name))
    )


def edited_secret_files(root: Path, names: Collection[str]) -> list[str]:
    """A tracked `.env` is commonly a template, which each user fills in and never commits."""
    paths = {name: root / name for name in names if is_secret_file(name)}
    return [
        name
        for name, path in paths.items()
        if path.is_file() and not path.is_symlink() and git.is_edited(path)
    ]


def private_files(root: Path, code: Code, left_out: Collection[Path]) -> Callable[[str], bool]:
    """Tells the files whose edits must not reach the record through the diff either."""
    excluded = GitIgnoreSpec.from_lines(code.exclude)
    return lambda name: bool(
        excluded.match_file(name)
        or is_secret_file(name)
        or any((root / name).is_relative_to(path) for path in left_out)
    )


def is_environment_or_run(folder: Path) -> bool:
    def has(name: str) -> bool:
        return os.path.lexists(folder / name)

    return has("pyvenv.cfg") or has("conda-meta") or (has("canonical_config.yaml") and has("ledger"))


def _known_to_git(root: Path, folder: str) -> tuple[set[str], set[str]]:
    """The tracked names, and those with the new ones. Git lists a repository within as one name."""
    tracked = {os.path.join(folder, name) for name in git.list_files(root / folder, "--cached")}
    new = {
        os.path.join(folder, name) for name in git.list_files(root / folder, "--others", "--exclude-standard")
    }
    names = tracked | new
    for name in [
        name for name in names if os.path.exists(f"{root}/{name}/.git") and not (root / name).is_symlink()
    ]:
        inner_tracked, inner_names = _known_to_git(root, name)
        tracked |= inner_tracked
        names |= inner_names
    return tracked, names


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path.is_file() else []
