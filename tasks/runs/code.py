"""Where a run's code comes from: the user's project as it is now, or the record of another run."""

import os
import shutil
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from prefect_reprise.tasks import git
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.inputs import input_links
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.snapshot.files import (
    copy_files,
    is_environment_or_run,
    private_file_filter,
    select_files,
    write_archive,
)
from prefect_reprise.tasks.snapshot.private import private_files, readers_of
from rank_runtime.config.paths import absolute
from rank_runtime.config.schema import GitSource, Job
from rank_runtime.errors import BadInput
from rank_runtime.record.files import files_under, read_yaml, write_atomically
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.notes import add_note
from rank_runtime.wording import first_few

_LARGE_SNAPSHOT_MB = 500
_MAX_NAMED = 10


@dataclass(frozen=True)
class Snapshot:
    """The facts about the code that a run folder has been given."""

    project_dir: str
    live_root: str
    start_folder: str
    git: git.GitFacts
    inputs: dict[str, Path]
    """With those that the project's own links lead to."""
    input_links: dict[str, str]
    private_links: dict[str, str]
    secret_variables: list[str]


@dataclass(frozen=True)
class ProjectCode:
    """The user's files, or a fresh clone of `job.code.git`."""

    request: Request
    live_root: Path
    """The top folder of the user's code, as it is being edited."""
    source: GitSource | None = None
    """`job.code.git`, with the login that the config must not hold."""
    checkout: tempfile.TemporaryDirectory[str] | None = None

    @classmethod
    def of(cls, request: Request, job: Job, source: GitSource | None = None) -> Self:
        project = request.project
        root = absolute(job.code.root, project).resolve() if job.code.root else git.work_tree(project)
        if root and not root.is_dir():
            raise BadInput(f"job.code.root={job.code.root}: there is no folder {root}.")
        return cls(request, root or project, source)

    @property
    def tree(self) -> Path:
        """The folder to snapshot."""
        return Path(self.checkout.name).resolve() if self.checkout else self.live_root

    @property
    def start_folder(self) -> str:
        """The folder in which ranks start, relative to the top of the snapshot."""
        is_inside = self.request.project.is_relative_to(self.live_root)
        return str(self.request.project.relative_to(self.live_root)) if is_inside else "."

    def write(self, run: RunFolder, job: Job, inputs: dict[str, Path]) -> Snapshot:
        tree, links = self.tree, input_links(inputs, self.start_folder)
        left_out = self._paths_left_out(job, links)
        self.request.add_files(run)
        names = [] if job.code.live else select_files(tree, job.code, left_out)
        private = [] if job.code.live else self._private_files(run, names, left_out)
        names = sorted(set(names).difference(private))
        run.restrict_to(0o700 if self.checkout else readers_of(tree, names, run.root.stat().st_gid))
        leading_out = copy_files(tree, names, run.code)
        to_data = {name: path for name, path in leading_out.items() if _is_data(Path(path), left_out)}
        if variables := write_archive(run.code, run.code_archive):
            named = ", $".join(variables)
            text = f"The project's files hold a secret. The archive and the diff name ${named} instead."
            add_note(run, "secret-in-code", text)
        _warn_if_large(run)
        for name, kept in run.ready_made.items():
            if (tree / name).is_file() and not git.work_tree(tree):
                shutil.copyfile(tree / name, kept)
        hidden = {*left_out, *(tree / name for name in private)}
        facts = git.read_facts(tree, private_file_filter(tree, job.code, hidden))
        write_atomically(run.git_diff_file, facts.diff)
        if self.checkout:
            self.checkout.cleanup()
        return Snapshot(
            project_dir=str(self.request.project),
            live_root=str(self.live_root),
            start_folder=self.start_folder,
            git=facts,
            inputs=inputs
            | {os.path.relpath(name, self.start_folder): Path(to) for name, to in to_data.items()},
            input_links=to_data | links,
            private_links={name: str(tree / name) for name in private},
            secret_variables=variables,
        )

    def _paths_left_out(self, job: Job, links: dict[str, str]) -> set[Path]:
        """Return the paths that are not code even if they lie in the project: inputs, outputs and credentials."""
        others = [job.run_dir, job.store.credentials, os.environ.get("AWS_SHARED_CREDENTIALS_FILE")]
        others += map(str, self.request.output_folders())
        return {self.tree / name for name in links} | {Path(path).resolve() for path in others if path}

    def _private_files(self, run: RunFolder, names: list[str], left_out: set[Path]) -> list[str]:
        found = private_files(self.tree, self.start_folder, names)
        private = [name for name in found if self.tree / name not in left_out]
        if named := ", ".join(first_few(sorted(set(private).intersection(names)), _MAX_NAMED)):
            text = f"These may hold credentials, so they are linked in, and are not stored: {named}."
            add_note(run, "private", text)
        return private


@dataclass(frozen=True)
class RecordedCode:
    """The snapshot in a record, or another version of it."""

    record: Record
    tree: Path | None = None
    """The files of `commit`, in place of the record's."""
    commit: str | None = None
    more_links: Collection[str] = ()
    """Links to inputs that the record lacks."""

    def write(self, run: RunFolder, _job: Job, inputs: dict[str, Path]) -> Snapshot:
        source = self.record.folder
        job_env, variables = read_yaml(source.job_env_file), source.facts.secret_variables
        for name in sorted(set(variables) - os.environ.keys()):
            text = f"The code had a secret that its record does not hold. Set {name} to give it back."
            add_note(run, f"secret-{name}", text)
        if self.tree:
            shutil.copytree(self.tree, run.code, symlinks=True, dirs_exist_ok=True)
            variables, facts = write_archive(run.code, run.code_archive), git.GitFacts(self.commit, None, "")
            write_atomically(run.git_diff_file, facts.diff)
        else:
            self.record.unpack_code(run.code)
            facts = git.GitFacts(job_env["commit_id"], job_env["git_branch"], job_env["git_diff"])
            shutil.copyfile(source.code_archive, run.code_archive)
            shutil.copyfile(source.git_diff_file, run.git_diff_file)
        # Inductor picks kernels by timing them, and another kernel may sum in another order. So its picks are copied.
        for choice in source.compile_cache.glob("*/*.best_config"):
            write_atomically(
                run.compile_cache / choice.relative_to(source.compile_cache), choice.read_bytes()
            )
        start = source.facts.start_folder
        by_link = {os.path.normpath(os.path.join(start, name)): path for name, path in inputs.items()}
        return Snapshot(
            project_dir=job_env["PWD"],
            live_root=source.facts.live_root,
            start_folder=start,
            git=facts,
            inputs=inputs,
            input_links={link: str(by_link[link]) for link in [*source.facts.input_links, *self.more_links]},
            private_links=source.facts.private_links,
            secret_variables=variables,
        )


def _is_data(target: Path, left_out: set[Path]) -> bool:
    """True if a link's target is an input. On clusters, `runs` and `.venv` are often links to scratch space."""
    return not is_environment_or_run(target) and not any(path.is_relative_to(target) for path in left_out)


def _warn_if_large(run: RunFolder) -> None:
    sizes = {path: path.lstat().st_size for path in files_under(run.code)}
    if (size_mb := sum(sizes.values()) // 10**6) >= _LARGE_SNAPSHOT_MB:
        largest = max(sizes, key=sizes.__getitem__).relative_to(run.code)
        advice = "Each job gets a copy. Name data in job.inputs, and the rest in job.code.exclude."
        add_note(run, "large", f"The snapshot has {size_mb} MB, and its largest file is {largest}. {advice}")
