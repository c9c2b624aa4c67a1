"""Choosing the files of the snapshot, copying and archiving them, and giving the copy a git directory."""

import io
import os
import re
import shutil
import stat
import tarfile
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from prefect_reprise.tasks import git
from prefect_reprise.tasks.snapshot.private import MAX_BYTES_TO_SEARCH, hide_secrets, secrets_to_hide
from rank_runtime.config.schema import Code
from rank_runtime.errors import BadInput
from rank_runtime.record.files import files_under
from rank_runtime.record.folder import RunFolder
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
    """Return the relative names of the files and links to snapshot.

    `left_out` has the real paths of what is not code: inputs, run folders and credentials.
    """

    @cache
    def is_wanted(name: str) -> bool:
        """True if neither this folder nor one above it is left out."""
        if not name:
            return True
        path = root / name
        if not is_wanted(os.path.dirname(name)) or path.name in _NEVER_CODE or path in left_out:
            return False
        return not is_environment_or_run(path)

    def walk() -> Iterator[str]:
        found = files_under(root, lambda folder: is_wanted(folder.removeprefix(f"{root}/")))
        return (str(path).removeprefix(f"{root}/") for path in found)

    if git.work_tree(root):
        names = _known_to_git(root, "")
    else:
        ignored = GitIgnoreSpec.from_lines(_lines(root / ".gitignore"))
        names = {name for name in walk() if not ignored.match_file(name)}
    if code.include:
        names.update(GitIgnoreSpec.from_lines(code.include).match_files(walk()))
    excluded = GitIgnoreSpec.from_lines(code.exclude)
    left_out_names = {str(path.relative_to(root)) for path in left_out if path.is_relative_to(root)}
    return sorted(
        name
        for name in names - left_out_names
        if is_wanted(os.path.dirname(name))
        and os.path.basename(name) != ".git"
        and not excluded.match_file(name)
    )


def private_file_filter(root: Path, code: Code, left_out: Collection[Path]) -> Callable[[str], bool]:
    """Return a test for the files that are kept out of the snapshot, and so must stay out of the git diff too."""
    excluded = GitIgnoreSpec.from_lines(code.exclude)
    return lambda name: bool(
        excluded.match_file(name)
        or is_secret_file(name)
        or any((root / name).is_relative_to(path) for path in left_out)
    )


def is_environment_or_run(folder: Path) -> bool:
    """True if `folder` is a virtual environment, a conda environment or a run folder."""

    def has(name: str) -> bool:
        return os.path.lexists(folder / name)

    return has("pyvenv.cfg") or has("conda-meta") or (has("canonical_config.yaml") and has("ledger"))


def copy_files(root: Path, names: Iterable[str], into: Path) -> dict[str, str]:
    """Copy the files. Links that lead out of `root` are inputs, so they are returned with their targets instead."""
    external_links = {}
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
                external_links[name] = str(target)
    return external_links


def write_archive(folder: Path, archive: Path) -> list[str]:
    """Archive the snapshot with placeholders for the secrets in it, and return the variables that hold those."""
    secrets, used = secrets_to_hide(), set[str]()
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        for path in sorted(folder.rglob("*"), key=str):
            name = str(path).removeprefix(f"{folder}/")
            member = (
                tar.gettarinfo(path, name) if secrets and not path.is_symlink() and path.is_file() else None
            )
            if not member or member.size > MAX_BYTES_TO_SEARCH:
                tar.add(path, name, recursive=False)
                continue
            content, found = hide_secrets(path.read_bytes(), secrets)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
            if found:
                used.update(found)
                path.chmod(member.mode & 0o700)
    return sorted(used)


def _known_to_git(root: Path, folder: str) -> set[str]:
    """Return the names that git tracks, and the untracked ones that it does not ignore.

    Git lists a nested repository as one name, so each is asked in turn.
    """
    listed = git.list_files(root / folder, "--cached", "--others", "--exclude-standard")
    names = {os.path.join(folder, name) for name in listed}
    nested = [
        name for name in names if os.path.exists(f"{root}/{name}/.git") and not (root / name).is_symlink()
    ]
    return names.union(*(_known_to_git(root, name) for name in nested))


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path.is_file() else []


def write_git_directory(run: RunFolder, facts: git.GitFacts, live_root: Path) -> None:
    """Write the directory to which each working folder's `.git` links. It borrows the objects of the user's repository.

    Without those, as in a rerun on another machine, git still answers with the commit and the branch.
    """
    if not facts.commit or not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", facts.commit):
        return
    is_sha256 = len(facts.commit) == 64
    branch = f"refs/heads/{facts.branch}" if facts.branch and re.fullmatch(r"\S+", facts.branch) else None
    files = {
        "HEAD": f"ref: {branch}" if branch else facts.commit,
        "config": f"[core]\nrepositoryformatversion = {int(is_sha256)}"
        + "\n[extensions]\nobjectformat = sha256" * is_sha256,
        "packed-refs": "\n".join(
            [*([f"{facts.commit} {branch}"] if branch else []), *git.tag_lines(live_root)]
        ),
        "objects/info/alternates": git.objects_folder(live_root) or "",
        git.SNAPSHOT_MARKER: "",
    }
    for folder in ("refs", "objects/info"):
        (run.git / folder).mkdir(parents=True)
    for name, content in files.items():
        (run.git / name).write_text(content and f"{content}\n", errors="surrogateescape")
    git.fill_index(run.git)
