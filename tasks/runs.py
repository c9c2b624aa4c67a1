"""Creating run folders, and finding them again by name."""

import os
import pwd
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rank_runtime.errors import BadInput
from rank_runtime.record.folder import RunFolder

_MAX_NAMED = 5


def reprise_home() -> Path:
    """Return the folder of this user's own Reprise files: $REPRISE_HOME, or ~/.reprise."""
    return Path(os.environ.get("REPRISE_HOME") or Path.home() / ".reprise").absolute()


def _index() -> Path:
    """Return the folder that has a link to each of this user's runs, named by its run id."""
    return reprise_home() / "runs"


def user_name() -> str:
    """Return the user's name as Slurm knows it, whatever $USER says."""
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return str(os.getuid())


@contextmanager
def new_run_folder(run_dir: Path, run_id: str | None = None) -> Iterator[RunFolder]:
    """Yield a new run folder. It is added to the index if the block succeeds, and removed if not."""
    run = RunFolder(
        run_dir.resolve() / (run_id or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
    )
    if run.root.exists():
        raise BadInput(f"job.timestamp_id={run_id}: {run.root} exists. Use `reprise resume`, or another id.")
    try:
        run.make()
    except OSError as error:
        raise BadInput(
            f"job.run_dir={run_dir}: {error.strerror}. Name a folder that you can write to."
        ) from None
    try:
        yield run
    except BaseException:
        shutil.rmtree(run.root, ignore_errors=True)
        raise
    add_to_index(run)


def add_to_index(run: RunFolder) -> None:
    """Make a run findable by its id. The link of an existing run with the same id stays."""
    with suppress(OSError):  # The index only saves typing.
        _index().mkdir(parents=True, exist_ok=True)
        if not (_index() / run.root.name).exists():
            (_index() / run.root.name).unlink(missing_ok=True)
        (_index() / run.root.name).symlink_to(run.root)


def look_up_run(name: str) -> RunFolder | None:
    """Return the run on this machine that a folder, a run id or an s3:// address names, or None."""
    is_address = name.startswith("s3://")
    run_id = name.rstrip("/").rpartition("/")[2] if is_address else name
    candidates = [] if is_address else [Path(name).expanduser(), Path("runs", name)]
    for candidate in [*candidates, _index() / run_id]:
        run = RunFolder(candidate.resolve())
        if run.facts_file.is_file() and (not is_address or run.facts.record == name.rstrip("/")):
            return run
    return None


def find_run(name: str) -> RunFolder:
    """Return the run that `look_up_run` finds, or that `last` or a unique part of an id stands for."""
    if run := look_up_run(name):
        return run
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
    if (link := _index() / run.root.name).is_symlink() and not link.exists():
        link.unlink()


def runs_in(*folders: Path) -> list[RunFolder]:
    """Return the runs that lie directly in these folders, oldest first."""
    runs = (RunFolder(root) for root in {path.resolve() for folder in folders for path in folder.glob("*")})
    # Unlike `Path.is_file`, this passes over a folder that the user may no longer enter.
    return sorted((run for run in runs if os.path.isfile(run.facts_file)), key=lambda run: run.facts.created)


def known_runs(run_dir: Path) -> list[RunFolder]:
    """Return the runs in `run_dir`, and all others that this user has launched, oldest first."""
    return runs_in(run_dir, _index())
