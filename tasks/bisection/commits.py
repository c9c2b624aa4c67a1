"""The versions of the code from the good run's to the bad one's. The user's work tree is never written to."""

import bisect
import os
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from prefect_reprise.tasks import git
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.snapshot.files import copy_files, select_files
from rank_runtime.config.schema import job_of
from rank_runtime.errors import Unverifiable
from rank_runtime.record.files import digest_of_file, files_under


@dataclass(frozen=True)
class Version:
    """One state of the code: a run's snapshot, or a commit."""

    name: str
    commit: str | None = None
    """None for a snapshot that is not that of a commit."""
    record: Record | None = None


def contents_of(tree: Path) -> dict[str, str]:
    """Return the digest of each file, and the target of each link, by name."""
    return {
        str(path.relative_to(tree)): os.readlink(path) if path.is_symlink() else digest_of_file(path)
        for path in files_under(tree)
    }


def differing_files(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return sorted(name for name in old | new if old.get(name) != new.get(name))


class Commits:
    """Makes the snapshot that a launch at each commit would have taken."""

    def __init__(self, good: Record, bad: Record, project: Path, scratch: Path) -> None:
        self.good = Version("the good run's code", record=good)
        self.bad = Version("the bad run's code", record=bad)
        self._good, self._bad, self._project, self._scratch = good, bad, project, scratch

    @cached_property
    def _repository(self) -> Path | None:
        """The top of a work tree that has both runs' commits."""
        commits = [self._good.folder.facts.commit, self._bad.folder.facts.commit]
        for folder in (Path(self._bad.folder.facts.live_root), self._project):
            if all(commit and git.has_commit(folder, commit) for commit in commits):
                return git.work_tree(folder)
        return None

    def between(self) -> list[Version] | None:
        """Return the versions after the good run's, up to the bad run's. None if no repository here has them."""
        old, new = self._good.folder.facts.commit, self._bad.folder.facts.commit
        if not (old and new and self._repository):
            return None
        subjects = git.commits_after(self._repository, old, new)
        versions = [
            Version(f"commit {commit[:10]} ({subject})", commit) for commit, subject in subjects.items()
        ]
        if not versions or self.files_changed(versions[-1], self.bad):
            versions.append(Version("what is in no commit: the two runs' own edits", record=self._bad))
        return versions

    def files_changed(self, old: Version, new: Version) -> list[str]:
        return differing_files(contents_of(self.tree(old)), contents_of(self.tree(new)))

    def first_to_undo(self, before: Version, after: Version, later: list[Version]) -> Version | None:
        """Return the first of `later` without the change from `before` to `after`, if the bad run lacks it."""

        def lines(version: Version) -> Counter[tuple[str, bytes]]:
            paths = ((name, self.tree(version) / name) for name in names)
            return Counter(
                (name, line)
                for name, path in paths
                if path.is_file()
                for line in path.read_bytes().splitlines()
            )

        def lacks_it(version: Version) -> bool:
            own = lines(version)
            return not (own - old) & (new - old) if new - old else not (old - own) & (old - new)

        names = self.files_changed(before, after)
        old, new = lines(before), lines(after)
        if not later or not lacks_it(self.bad):
            return None
        with suppress(Unverifiable, IndexError):
            return later[bisect.bisect_left(later, True, key=lacks_it)]
        return None

    def tree(self, version: Version) -> Path:
        """Return a folder with that version's snapshot. Raise Unverifiable if git cannot check it out."""
        tree = self._scratch / (version.record.folder.facts.run_id if version.record else str(version.commit))
        if tree.exists():
            return tree
        if version.record:
            tree.mkdir(parents=True)
            version.record.unpack_code(tree)
            return tree
        assert self._repository is not None and version.commit is not None
        shutil.copytree(self._checkout(version.commit), tree, symlinks=True)
        if base := git.merge_base(self._repository, version.commit, str(self._good.folder.facts.commit)):
            self._add_good_runs_work(tree, self._checkout(base))
        return tree

    def _add_good_runs_work(self, tree: Path, base: Path) -> None:
        """Merge in what the good run had and the commit lacks: untracked files, edits, or commits of its branch.

        Otherwise a commit would be blamed for lacking them. Where the two conflict, the commit wins.
        """
        good = self.tree(self.good)
        in_base, in_good, in_commit = map(contents_of, (base, good, tree))
        for name in differing_files(in_base, in_good):
            if in_commit.get(name) == in_base.get(name):
                (tree / name).unlink(missing_ok=True)
                copy_files(good, [name], tree)
            elif all(
                (each / name).is_file() and not (each / name).is_symlink() for each in (tree, base, good)
            ):
                git.merge_file(tree / name, base / name, good / name)

    def _checkout(self, commit: str) -> Path:
        """Return a folder with the files of the commit that a snapshot would hold."""
        assert self._repository is not None
        if (into := self._scratch / f"plain-{commit}").exists():
            return into
        shutil.rmtree(clone := self._scratch / "clone", ignore_errors=True)
        self._scratch.mkdir(parents=True, exist_ok=True)
        if not git.export(self._repository, commit, clone):
            raise Unverifiable(f"git cannot check out {commit} or one of its submodules.")
        root = clone / self._snapshot_folder(self._repository)
        links = {*self._bad.folder.facts.input_links, *self._good.folder.facts.input_links}
        names = select_files(root, job_of(self._bad.folder.config).code, {root / link for link in links})
        into.mkdir()
        copy_files(root, names, into)
        shutil.rmtree(clone)
        return into

    def _snapshot_folder(self, repository: Path) -> Path:
        """Where `job.code.root` lies in the repository. In another clone, only the end of its path is the same."""
        root = Path(self._bad.folder.facts.live_root)
        if root.is_relative_to(repository):
            return root.relative_to(repository)
        endings = [root.relative_to(parent) for parent in reversed(root.parents)]
        is_set = job_of(self._bad.folder.config).code.root
        return next((each for each in endings if is_set and (repository / each).is_dir()), Path())
