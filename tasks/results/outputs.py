"""The files that a run has written, for `reprise outputs` and for a run's last lines."""

import filecmp
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from prefect_reprise.tasks.config.site_file import site_credentials
from prefect_reprise.tasks.find import find_run, look_up_run
from prefect_reprise.tasks.records import Record, is_address, open_record
from prefect_reprise.tasks.verify.contents.parts import holds_weights
from rank_runtime.config.elements import REDUCER
from rank_runtime.errors import BadInput
from rank_runtime.outputs import contents
from rank_runtime.outputs.journal import place_of
from rank_runtime.outputs.written import all_outputs
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.model import element_name

_MAX_NAMED, _MAX_OPENED = 3, 200


@dataclass(frozen=True)
class File:
    """One file that a run has written."""

    element: int | None
    name: str
    """Its path within the working folder or the run folder, or else the absolute path that the code wrote to."""
    path: Path | None
    """Where it lies now. None if it has been changed or deleted since."""
    size: int

    def as_json(self) -> dict[str, Any]:
        return {
            "element": element_name(self.element),
            "name": self.name,
            "path": self.path,
            "bytes": self.size,
        }


def record_with_outputs(name: str, credentials: str | None, copy_to: Path | None) -> Record:
    """Return the run's record. One on S3 is downloaded beside the folder that is to get its files."""
    if not is_address(name) or look_up_run(name):
        return Record(find_run(name))
    if not copy_to:
        raise BadInput(f"{name} is not on this machine. Add --to FOLDER to download its files.")
    return open_record(name, copy_to.absolute().parent, credentials or site_credentials())


def files_of(run: RunFolder, elements: Sequence[int] = ()) -> list[File]:
    """Return the files of these elements, or else all, without links and without Reprise's own checkpoints."""
    files = []
    for element in elements or run.elements_and_reducer:
        for base, paths in (
            (run.work(element), contents.outputs(run, element)),
            (run.checkpoints(element).root, contents.runner_checkpoints(run, element)),
        ):
            files += [File(element, str(path.relative_to(base)), path, path.stat().st_size) for path in paths]
    only = run.elements[0] if len(run.elements_and_reducer) == 1 else None
    for output in (each for each in all_outputs(run) if not each.is_link):
        writer = only if output.element is None else output.element
        if not elements or writer in elements:
            files.append(File(writer, place_of(output.name) or output.name, output.path, output.size))
    return sorted(files, key=lambda file: (file.element in (None, REDUCER), file.element or 0, file.name))


def copy_files(files: list[File], folder: Path) -> list[File]:
    """Copy the files, each element's into a subfolder if there are several. Nothing that is there is replaced."""
    outside = [os.path.dirname(file.name) for file in files if os.path.isabs(file.name)]
    common, has_several = os.path.commonpath(outside or ["/"]), len({file.element for file in files}) > 1

    def target(file: File, start: str) -> Path:
        name = os.path.relpath(file.name, start) if os.path.isabs(file.name) else file.name
        owner = "reducer" if file.element == REDUCER else f"element-{file.element}"
        return folder / (owner if has_several and file.element is not None else "") / name

    uses = Counter(target(file, common) for file in files)
    copies = {target(file, common if uses[target(file, common)] == 1 else "/"): file for file in files}
    try:
        for path, file in copies.items():
            if os.path.lexists(path) and not filecmp.cmp(path, str(file.path), shallow=False):
                raise BadInput(f"--to {folder}: {path} exists, and has other content. Name another folder.")
        for path, file in copies.items():
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(str(file.path), path)
    except OSError as error:
        raise BadInput(f"--to {folder}: {error}") from None
    return [File(file.element, file.name, path, file.size) for path, file in copies.items()]


def describe_outputs(run: RunFolder) -> list[str]:
    """Return the lines that say where a run's model is."""
    files, command = [file for file in files_of(run) if file.path], f"reprise outputs {run.facts.run_id}"
    # A final model lies above the checkpoints, and is written last.
    likely = sorted(files, key=lambda file: (file.name.count("/"), -os.lstat(str(file.path)).st_mtime))
    largest = set(sorted(files, key=lambda file: -file.size)[:_MAX_OPENED])
    shown = sorted(likely, key=lambda file: not (file in largest and holds_weights(Path(str(file.path)))))
    shown = shown[:_MAX_NAMED]
    lines = [f"Wrote {file.path} ({decimal(file.size)})" for file in shown]
    if len(files) > len(shown):
        best = " Add --best METRIC for the best element's." if len(run.elements) > 1 else ""
        lines.append(f"`{command}` lists all {len(files)} files.{best}")
    checkpoints = run.checkpoints(run.elements[0])
    if (steps := checkpoints.steps()) and not (shown and holds_weights(Path(str(shown[0].path)))):
        where = checkpoints.at(steps[-1]) if len(run.elements) == 1 else run.all_checkpoints
        lines.append(f"The weights are in {where}")
    return lines
