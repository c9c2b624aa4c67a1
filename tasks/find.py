"""Finding runs by name, through the index that has a link to each."""

import glob
import itertools
import os
import pwd
import re
from contextlib import suppress
from pathlib import Path

from rank_runtime.errors import BadInput
from rank_runtime.record.files import digest_of
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.pid_files import is_alive

_MAX_NAMED = 5
EVALUATIONS_SUFFIX = "-evaluations"
"""After a run's name, it names the run of its evaluations."""


def reprise_home() -> Path:
    """Return the folder of this user's own Reprise files: $REPRISE_HOME, or ~/.reprise."""
    return Path(os.environ.get("REPRISE_HOME") or Path.home() / ".reprise").absolute()


def _index() -> Path:
    """Return the folder that has a link to each of this user's runs, named by its run id."""
    return reprise_home() / "runs"


def process_files() -> Path:
    """Return the folder with a pid file for each flow run that a process serves, named by the flow run's id."""
    return reprise_home() / "flows"


def lost_process_files() -> list[Path]:
    """Return those that a killed process has left."""
    return [path for path in process_files().glob("[!.]*") if not is_alive(path)]


def user_name() -> str:
    """Return the user's name as Slurm knows it, whatever $USER says."""
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return str(os.getuid())


def folder_name(project: Path) -> str:
    """Return the name of a project's folder, as far as a job's path and a deployment's name can hold it."""
    return re.sub(r"[^\w.-]+", "-", project.name, flags=re.ASCII).strip("-.")[:60] or "project"


def unique_name(project: Path) -> str:
    """Return that name, with a number if another of this user's projects has taken it."""
    (taken := reprise_home() / "projects").mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        link = taken / (folder_name(project) + f"-{number}" * (number > 1))
        with suppress(FileExistsError):
            link.symlink_to(project)
        if link.readlink() == project:
            break
    return link.name


def add_to_index(run: RunFolder) -> None:
    """Make a run findable by its id. A later run with the same id gets a link of another name."""
    with suppress(OSError):  # The index only saves typing.
        _index().mkdir(parents=True, exist_ok=True)
        link = _index() / run.root.name
        if link.exists() and link.resolve() != run.root:
            link = link.with_name(f"{link.name}~{digest_of(bytes(run.root))[:8]}")
        if not link.exists():
            link.unlink(missing_ok=True)
            link.symlink_to(run.root)


def _links_for(run_id: str) -> list[Path]:
    return (
        [_index() / run_id, *_index().glob(f"{glob.escape(run_id)}~*")]
        if run_id and "/" not in run_id
        else []
    )


def _runs_with_id(run_id: str) -> list[RunFolder]:
    """Return the runs that have this id, those of the current project first."""
    roots = dict.fromkeys(path.resolve() for path in (Path("runs", run_id), *_links_for(run_id)))
    runs = [run for run in map(RunFolder, roots) if os.path.isfile(run.facts_file)]
    return sorted(runs, key=lambda run: not is_of_this_project(run)) if len(runs) > 1 else runs


def find_run_exactly(name: str) -> RunFolder:
    """Return the run that a folder or a whole id names beyond doubt, as deleting it takes."""
    if "/" in name and (run := look_up_run(name)):
        return run
    runs = _runs_with_id(name) or [
        run for run in [RunFolder(Path(name).resolve())] if run.facts_file.is_file()
    ]
    if not runs:
        meant = find_run(name)
        raise BadInput(f"{name} is no whole run id. If you mean {meant.root}, write {meant.facts.run_id}.")
    # An id that the user chose may also be that of a run which this machine has not heard of.
    if len(runs) > 1 or (runs[0].facts.job_label and not is_of_this_project(runs[0])):
        folders = " or ".join(str(run.root) for run in runs)
        raise BadInput(f"The id {name} may be that of another project's run. Name the folder: {folders}.")
    return runs[0]


def look_up_run(name: str) -> RunFolder | None:
    """Return the run on this machine that a folder, a run id or an s3:// address names, or None."""
    is_address = name.startswith("s3://")
    run_id = name.rstrip("/").rpartition("/")[2] if is_address else name
    by_path = [] if is_address else [RunFolder(Path(name).expanduser().resolve())]
    for run in [*by_path, *_runs_with_id(run_id)]:
        if run.facts_file.is_file() and (not is_address or run.facts.record == name.rstrip("/")):
            return run
    return None


def find_run(name: str) -> RunFolder:
    """Return the run that `look_up_run` finds, or that `last` or a unique part of an id stands for."""
    if run := look_up_run(name):
        return run
    if name.endswith(EVALUATIONS_SUFFIX) and (
        inner := find_run(name.removesuffix(EVALUATIONS_SUFFIX)).evaluations
    ):
        return inner
    if name == "last":
        own = (
            run
            for run in known_runs(Path("runs"))
            if run.facts.user == user_name() and not run.facts.is_replay
        )
        if not (runs := list(filter(is_of_this_project, own))):
            raise BadInput(
                f"`last` is your newest run of the project in {Path.cwd()}, and there is none. Give a run id."
            )
        return runs[-1]
    if name and "/" not in name:
        roots = {
            path.resolve()
            for folder in (Path("runs"), _index())
            for path in folder.glob("*")
            if name in path.name
        }
        runs = [run for run in map(RunFolder, sorted(roots)) if os.path.isfile(run.facts_file)]
        if len(runs := [run for run in runs if not run.facts.is_replay] or runs) == 1:
            return runs[0]
        if runs:
            ids = ", ".join(run.facts.run_id for run in runs[-_MAX_NAMED:])
            raise BadInput(f"{len(runs)} runs have {name} in their id, such as {ids}. Give more of it.")
    raise BadInput(
        f"There is no run {name} on this machine. Give a run folder, a run id or a part of one, or `last`."
    )


def is_of_this_project(run: RunFolder) -> bool:
    """Whether the current folder lies in the project from which the run was launched, or has it in `runs`."""
    return Path.cwd().is_relative_to(run.facts.live_root) or run.root.parent == Path("runs").resolve()


def remove_from_index(run: RunFolder) -> None:
    """Forget a run that has been deleted."""
    for link in _links_for(run.root.name):
        if link.is_symlink() and not link.exists():
            link.unlink()


def runs_in(*folders: Path) -> list[RunFolder]:
    """Return the runs that lie directly in these folders, oldest first."""
    runs = (RunFolder(root) for root in {path.resolve() for folder in folders for path in folder.glob("*")})
    # Unlike `Path.is_file`, this passes over a folder that the user may no longer enter.
    return sorted((run for run in runs if os.path.isfile(run.facts_file)), key=lambda run: run.facts.created)


def known_runs(run_dir: Path) -> list[RunFolder]:
    """Return the runs in `run_dir`, and all others that this user has launched, oldest first."""
    return runs_in(run_dir, _index())
