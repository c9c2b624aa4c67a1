"""What the snapshot asks of git."""

import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rank_runtime.errors import BadInput
from rank_runtime.secrets import redact


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    # A git hook that launches a run sets these, and they would override -C.
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0"}
    argv = ["git", "-C", str(folder), *arguments]
    try:
        return subprocess.run(argv, capture_output=True, stdin=subprocess.DEVNULL, env=env)
    except FileNotFoundError:
        return subprocess.CompletedProcess(argv, 127, b"", b"git is not installed")


def _ask(folder: Path, *arguments: str) -> str | None:
    done = _git(folder, *arguments)
    return os.fsdecode(done.stdout) if done.returncode == 0 else None


def work_tree(folder: Path) -> Path | None:
    """None also for a folder that an enclosing repository ignores, such as one of dotfiles."""
    top = _ask(folder, "rev-parse", "--show-toplevel")
    if not top:
        return None
    root = Path(top.removesuffix("\n"))
    is_ignored = (
        root != folder.resolve() and _ask(root, "check-ignore", "-q", str(folder.resolve())) is not None
    )
    return None if is_ignored else root


def list_files(folder: Path, *options: str) -> list[str]:
    return [name.rstrip("/") for name in (_ask(folder, "ls-files", "-z", *options) or "").split("\0") if name]


def is_edited(path: Path) -> bool:
    """By its content: `git diff` overlooks a filled-in template that is marked `--skip-worktree`."""
    committed = _ask(path.parent, "rev-parse", "--verify", "-q", f"HEAD:./{path.name}")
    return committed is None or committed != _ask(path.parent, "hash-object", "--", path.name)


@dataclass(frozen=True)
class GitFacts:
    commit: str | None
    branch: str | None
    diff: str


def read_facts(root: Path, is_private: Callable[[str], bool]) -> GitFacts:
    """The diff leaves out the files for which `is_private` holds."""
    if not work_tree(root):
        # An image that was built without its repository may carry these instead.
        commit, branch, diff = (_text(root / f"git_{name}.txt") for name in ("commit", "branch", "diff"))
        return GitFacts(commit.strip() or None, branch.strip() or None, redact(diff))
    commit = _ask(root, "rev-parse", "--verify", "-q", "HEAD") or ""
    branch = _ask(root, "symbolic-ref", "--short", "-q", "HEAD") or ""
    plain = ("--no-color", "--no-ext-diff", "--no-textconv", "--submodule=diff")
    changed = (_ask(root, "diff", "--name-only", "--no-renames", "--relative", "-z", "HEAD") or "").split(
        "\0"
    )
    left_out = [f":(exclude,literal){name}" for name in changed if name and is_private(name)]
    diff = _ask(root, "diff", *plain, "HEAD", "--", ".", *left_out) or ""
    return GitFacts(
        commit.strip() or None, branch.strip() or None, redact(os.fsencode(diff).decode(errors="replace"))
    )


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""


def check_out(url: str, ref: str, into: Path, *, relative_to: Path) -> None:
    def must(folder: Path, *arguments: str) -> None:
        if (done := _git(folder, *arguments)).returncode != 0:
            problem = done.stderr.decode(errors="replace").strip()
            raise BadInput(f"job.code.git: cannot check out {ref} of {url}: {problem}")

    must(relative_to, "clone", "--quiet", "--", url, str(into))
    if ref.startswith("-"):
        raise BadInput(f"job.code.git.ref={ref}: name a branch, a tag or a commit.")
    must(into, "checkout", "--quiet", ref, "--")
    must(into, "submodule", "update", "--quiet", "--init", "--recursive")
