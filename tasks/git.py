"""The git commands behind snapshots, bisections and mirrors. None of them changes the user's repository."""

import os
import shutil
import subprocess
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from rank_runtime.errors import BadInput
from rank_runtime.secrets import redact

SNAPSHOT_MARKER = "made-by-reprise"
"""The name of a file in the git directory that a run's working folders link to."""


def _git(folder: Path, *arguments: str, given: str = "") -> subprocess.CompletedProcess[bytes]:
    # A git hook that launches a run sets these, and they would override -C.
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0"}
    argv = ["git", "-C", str(folder), *arguments]
    try:
        return subprocess.run(argv, capture_output=True, input=given.encode(), env=env)
    except FileNotFoundError:
        return subprocess.CompletedProcess(argv, 127, b"", b"git is not installed")


def _git_output(folder: Path, *arguments: str) -> str | None:
    """Return a git command's output, or None if it fails."""
    done = _git(folder, *arguments)
    return os.fsdecode(done.stdout) if done.returncode == 0 else None


def work_tree(folder: Path) -> Path | None:
    """Return the top of the git work tree that holds `folder`, or None.

    A repository that ignores the folder does not count. It may be one of dotfiles, in the home folder. Nor does
    a run's working folder, from which a script may launch another run.
    """
    top = _git_output(folder, "rev-parse", "--show-toplevel")
    if not top:
        return None
    root = Path(top.removesuffix("\n"))
    is_ignored = (
        root != folder.resolve()
        and _git_output(root, "check-ignore", "-q", str(folder.resolve())) is not None
    )
    return None if is_ignored or (root / ".git" / SNAPSHOT_MARKER).exists() else root


def list_files(folder: Path, *options: str) -> list[str]:
    """Return the names that `git ls-files` gives with these options."""
    return [
        name.rstrip("/")
        for name in (_git_output(folder, "ls-files", "-z", *options) or "").split("\0")
        if name
    ]


def objects_folder(folder: Path) -> str | None:
    """Return the absolute path of the objects of the repository that holds `folder`."""
    path = _git_output(folder, "rev-parse", "--git-path", "objects")
    return path and str(folder / path.removesuffix("\n"))


def tag_lines(folder: Path) -> list[str]:
    """Return the repository's tags, in the form of a `packed-refs` file."""
    return (_git_output(folder, "show-ref", "--tags") or "").splitlines()


def fill_index(git_directory: Path) -> None:
    """Make the index that of HEAD, so that `git status` shows the snapshot's uncommitted changes."""
    _git(git_directory, "--git-dir=.", "read-tree", "HEAD")


def is_edited(path: Path) -> bool:
    """True if the file is not in HEAD, or differs from it.

    It compares contents, since `git diff` overlooks a file that is marked `--skip-worktree`.
    """
    committed = _git_output(path.parent, "rev-parse", "--verify", "-q", f"HEAD:./{path.name}")
    return committed is None or committed != _git_output(path.parent, "hash-object", "--", path.name)


def uncommitted(root: Path, names: Collection[str]) -> set[str]:
    """Return those of `names` that are not in HEAD as they are now. Outside a repository that is all."""
    changed = _git_output(root, "diff", "--name-only", "--no-renames", "--relative", "-z", "HEAD")
    if changed is None or not work_tree(root):
        return set(names)
    # The letter H marks a file whose changes git looks for.
    watched = {
        line[2:] for line in list_files(root, "--cached", "-v", "--recurse-submodules") if line[0] == "H"
    }
    tops = tuple(f"{name}/" for name in changed.split("\0") if name)  # A submodule is listed as one name.
    return {name for name in names if name not in watched or f"{name}/".startswith(tops)}


@dataclass(frozen=True)
class GitFacts:
    """The commit that a snapshot was taken from, and its uncommitted changes."""

    commit: str | None
    branch: str | None
    diff: str


def read_facts(root: Path, is_private: Callable[[str], bool]) -> GitFacts:
    """Return the git state of `root`. The diff has secrets redacted, and omits files for which `is_private` holds."""
    if not work_tree(root):
        # An image that was built without its repository may carry these instead.
        commit, branch, diff = (
            _read_if_exists(root / f"git_{name}.txt") for name in ("commit", "branch", "diff")
        )
        return GitFacts(commit.strip() or None, branch.strip() or None, redact(diff))
    plain = ("--no-color", "--no-ext-diff", "--no-textconv", "--submodule=diff")
    changed = (
        _git_output(root, "diff", "--name-only", "--no-renames", "--relative", "-z", "HEAD") or ""
    ).split("\0")
    left_out = [f":(exclude,literal){name}" for name in changed if name and is_private(name)]
    diff = _git_output(root, "diff", *plain, "HEAD", "--", ".", *left_out) or ""
    return GitFacts(*head_of(root), redact(os.fsencode(diff).decode(errors="replace")))


def _read_if_exists(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""


def check_out(url: str, ref: str, into: Path, *, relative_to: Path) -> None:
    """Clone `url` at `ref`, with submodules, or raise BadInput. A relative `url` starts at `relative_to`."""

    def run_or_raise(folder: Path, *arguments: str) -> None:
        if (done := _git(folder, *arguments)).returncode != 0:
            problem = done.stderr.decode(errors="replace").strip()
            raise BadInput(f"job.code.git: cannot check out {ref} of {url}: {problem}")

    run_or_raise(relative_to, "clone", "--quiet", "--", url, str(into))
    if ref.startswith("-"):
        raise BadInput(f"job.code.git.ref={ref}: name a branch, a tag or a commit.")
    run_or_raise(into, "checkout", "--quiet", ref, "--")
    run_or_raise(into, "submodule", "update", "--quiet", "--init", "--recursive")


def has_commit(folder: Path, commit: str) -> bool:
    """Whether `folder` lies in a repository that has this commit."""
    return _git_output(folder, "cat-file", "-e", "--end-of-options", f"{commit}^{{commit}}") is not None


def commits_after(folder: Path, old: str, new: str) -> dict[str, str]:
    """Return the subject of each commit that `new` has and `old` lacks, oldest first. A merge counts as one."""
    options = ("--first-parent", "--reverse", "--no-show-signature", "--format=%H %s", "--end-of-options")
    lines = (_git_output(folder, "log", *options, f"{old}..{new}", "--") or "").split("\n")
    return {commit: subject for commit, _, subject in (line.partition(" ") for line in lines if line)}


def merge_base(folder: Path, first: str, second: str) -> str | None:
    """Return the newest commit that both descend from."""
    return (_git_output(folder, "merge-base", "--end-of-options", first, second) or "").strip() or None


def export(repository: Path, commit: str, into: Path) -> bool:
    """Check out a commit in a clone that borrows the repository's objects. Return whether that has worked.

    Submodules come from the user's own checkouts of them, so nothing is fetched.
    """
    clone = _git(repository, "clone", "--quiet", "--shared", "--no-checkout", "--", ".", str(into))
    if clone.returncode or _git(into, "checkout", "--quiet", "--detach", commit, "--").returncode:
        return False
    entries = (line.split("\t", 1) for line in list_files(into, "--stage") if line.startswith("160000 "))
    return all(
        export(repository / path, fields.split()[1], into / path)
        for fields, path in entries
        if (repository / path / ".git").exists()
    )


def origin_url(folder: Path) -> str | None:
    """Return the address of the remote `origin`."""
    return (_git_output(folder, "remote", "get-url", "origin") or "").strip() or None


def merge_file(path: Path, base: Path, other: Path) -> None:
    """Give `path` the changes from `base` to `other`, except where they conflict with its own."""
    _git(path.parent, "merge-file", "--quiet", "--ours", str(path), str(base), str(other))


def head_of(folder: Path) -> tuple[str | None, str | None]:
    """Return the commit and the branch that are checked out."""
    commit, branch = (
        (_git_output(folder, *question, "-q", "HEAD") or "").strip() or None
        for question in (("rev-parse", "--verify"), ("symbolic-ref", "--short"))
    )
    return commit, branch


def pack_commits(folder: Path, commit: str, known: str | None, into: Path) -> None:
    """Write what leads to `commit`, without what leads to `known`, as files that `take_commits` reads."""
    wanted = [commit, *([f"^{known}"] if known and has_commit(folder, known) else [])]
    _git(folder, "pack-objects", "--revs", "--quiet", str(into / "pack"), given="\n".join([*wanted, ""]))
    if (
        shallow := folder / (_git_output(folder, "rev-parse", "--git-path", "shallow") or "").strip()
    ).is_file():
        shutil.copy(shallow, into)


def take_commits(folder: Path, commit: str | None, branch: str | None, packed: Path) -> None:
    """Make a mirror's repository stand at that commit. Its files stay as they are."""
    _git(folder, "init", "--quiet", *["--object-format=sha256"] * (len(commit or "") == 64))
    for path in sorted(packed.glob("*"), reverse=True) if (folder / ".git").is_dir() else ():
        shutil.move(path, folder / ".git" / ("" if path.name == "shallow" else "objects/pack") / path.name)
    if branch:
        _git(folder, "symbolic-ref", "HEAD", f"refs/heads/{branch}")
    if commit:
        _git(folder, "update-ref", *["--no-deref"] * (not branch), "HEAD", commit)
        _git(folder, "read-tree", "HEAD")
