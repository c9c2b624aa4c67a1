"""Which files of a run folder belong to its record, the copy on S3, and what they are called there."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from rank_runtime.outputs.journal import OUTSIDE, Kind, names_of, read_events
from rank_runtime.outputs.written import all_outputs, shared_files, written_by
from rank_runtime.record.files import DRAFT_PREFIX, files_under
from rank_runtime.record.folder import RunFolder
from rank_runtime.secrets import is_secret_file

CONFIG_NAME = "config.yaml"


def name_in_record(run: RunFolder, path: Path) -> str:
    if not path.is_relative_to(run.root):
        return f"{OUTSIDE}{path}"
    return CONFIG_NAME if path == run.config_file else str(path.relative_to(run.root))


def path_in_folder(run: RunFolder, name: str) -> Path:
    return run.config_file if name == CONFIG_NAME else run.root / name


def is_from_snapshot(run: RunFolder, element: int, path: Path) -> bool:
    """Whether a file in the element's working folder is one that the element did not make or change."""
    relative = path.relative_to(run.work(element))
    if "__pycache__" in relative.parts:
        return True
    try:
        copy, original = path.lstat(), (run.code / relative).lstat()
    except OSError:
        return False
    return (copy.st_size, copy.st_mtime_ns) == (original.st_size, original.st_mtime_ns)


def outputs(run: RunFolder, element: int) -> list[Path]:
    """Return the files that the element has created or changed in its working folder."""
    made = (path for path in files_under(run.work(element)) if not is_from_snapshot(run, element, path))
    return [
        path for path in made if not path.is_symlink() and not is_secret_file(str(path.relative_to(run.root)))
    ]


def results(run: RunFolder) -> list[Path]:
    """Return the files that all elements share: those of the results folder and the dump folder."""
    return list(_regular_files(shared_files(run)))


def runner_checkpoints(run: RunFolder, element: int) -> list[Path]:
    return list(_regular_files(files_under(run.checkpoints(element).runner)))


def launch_files(run: RunFolder) -> list[Path]:
    """Return the files that exist before anything is queued, and those of later additions."""
    files = [run.config_file, run.job_env_file, run.launch_info_file, run.git_diff_file, run.code_archive]
    optional = [run.sweep_file, run.base_config_file, run.earlier_file, *run.ready_made.values()]
    return [*files, *run.additions.paths, *_regular_files([*optional, run.facts_file])]


def element_files(run: RunFolder, element: int) -> list[Path]:
    """Return the element's checkpoints, metrics, fingerprints, logs, environment reports and outputs."""
    checkpoints = run.checkpoints(element)
    preemption = checkpoints.saved_preemption()
    folders = [
        *map(checkpoints.at, checkpoints.steps()),
        checkpoints.of_parent,
        checkpoints.runner,
        *([preemption] if preemption else []),
        run.metrics(element, 0).parent,
        run.fingerprints(element, 0).parent,
        run.element_logs(element),
        run.writes(element),
    ]
    found = [path for folder in folders for path in files_under(folder)]
    found += [preemption, checkpoints.preemption_pointer] if preemption else []
    found += run.cluster_env(element, 0).parent.glob("RANK_*.yaml")
    return [*_regular_files(found), *outputs(run, element)]


def journaled_files(run: RunFolder, element: int) -> list[Path]:
    """Return what the element has written to the results and outside the run folder, and what had to make way."""
    set_aside = [run.root / name for name in names_of(Kind.SET_ASIDE, read_events(run, element))]
    return list(_regular_files([*set_aside, *(each.path for each in written_by(run, element) if each.path)]))


def all_files(run: RunFolder) -> list[Path]:
    of_elements = (path for element in run.elements_and_reducer for path in element_files(run, element))
    return [
        *launch_files(run),
        *of_elements,
        *_regular_files({each.path: None for each in all_outputs(run) if each.path}),
        *files_under(run.removals),
        *_regular_files(files_under(run.all_evaluated)),
        *(_files_of_evaluations(run.evaluations) if run.evaluations else ()),
        *_regular_files([run.verdict_file, run.regression_file, run.outside_file]),
    ]


def _files_of_evaluations(evaluations: RunFolder) -> Iterator[Path]:
    yield from results(evaluations)
    for number in evaluations.elements:
        yield from (
            *_regular_files(files_under(evaluations.element_logs(number))),
            *outputs(evaluations, number),
        )


def _regular_files(paths: Iterable[Path]) -> Iterator[Path]:
    return (
        path
        for path in paths
        if path.is_file() and not path.is_symlink() and not path.name.startswith(DRAFT_PREFIX)
    )
