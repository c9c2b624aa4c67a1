"""A small git directory in the run folder, so that code which asks git for its commit gets the snapshot's."""

import re
from pathlib import Path

from prefect_reprise.tasks import git
from rank_runtime.record.folder import RunFolder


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
