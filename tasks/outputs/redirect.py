"""Redirecting a rerun's outputs to private copies, which look as the locations did before the original ran."""

import os
import shutil
from collections.abc import Collection
from itertools import islice
from pathlib import Path

from prefect_reprise.tasks.outputs import locations
from prefect_reprise.tasks.outputs.outputs import MAX_FILES, OutputLocation, is_shared
from prefect_reprise.tasks.outputs.walking import FileWalker
from rank_runtime.config.paths import remap_paths
from rank_runtime.errors import Unverifiable
from rank_runtime.record.folder import RunFolder

_MAX_BYTES_TO_COPY = 1 << 30


def redirect_outputs(
    run: RunFolder,
    originals: Collection[RunFolder],
    outputs: list[OutputLocation],
    *,
    inputs: Collection[Path],
    moves: dict[str, str],
    shared_paths: list[str],
) -> dict[str, str]:
    """Make the rerun's copies in `run.outside`, and return the path of each by its location.

    `moves` maps the paths of inputs that have moved. It raises Unverifiable if the rerun cannot be kept from
    overwriting the original's files.
    """
    outputs = [output for output in outputs if not is_shared(output.place, shared_paths)]
    for output in outputs:
        _refuse_if_harmful(output, inputs)
    known, walker = {output.place for output in outputs}, FileWalker()
    # A location that does not exist is redirected too. The original may have stopped before it wrote there,
    # or its files may have been removed.
    for location in dict.fromkeys(each for run in originals for each in locations.in_config(run)):
        if (
            location not in known
            and not is_shared(location, shared_paths)
            and remap_paths(location, moves) == location
        ):
            path = locations.real_path(location)
            if (
                not os.path.exists(path)
                and not walker.matching_paths(str(path))
                and os.path.isdir(path.parent)
                and path.parent.name
            ):
                outputs.append(OutputLocation(location, str(path)))
    redirects: dict[str, str] = {}
    populated: set[Path] = set()
    for output in sorted(outputs, key=lambda output: len(output.path)):
        if not locations.contains_run_id(location := remap_paths(output.place, moves)):
            target = run.outside / locations.real_path(location).relative_to("/")
            if populated.isdisjoint([target, *target.parents]):
                populated.add(target)
                source = output.path if location == output.place else str(locations.real_path(location))
                _populate(target, source, output, walker)
            redirects[location] = str(target)
    return redirects


def _refuse_if_harmful(output: OutputLocation, inputs: Collection[Path]) -> None:
    escape = f"If runs may share it, add job.verify.shared_paths=[{output.place}]."
    if "" in output.files and any(locations.real_path(str(path)) == Path(output.path) for path in inputs):
        raise Unverifiable(
            f"The original has overwritten its input {output.place}, so what it read is gone, and a rerun would "
            f"overwrite it again. Have the code write to another path. {escape}"
        )
    if output.named_in:
        raise Unverifiable(
            f"{output.path}{next(iter(output.files))} was written while the original ran, and {output.named_in} names "
            f"{output.place}, so a rerun would overwrite it. Pass that path in the config or in script.args, "
            f"where a rerun gets its own, or write below ${{job.metadata.results_dir}}. {escape}"
        )


def _populate(target: Path, source: str, output: OutputLocation, walker: FileWalker) -> None:
    """Fill `target` with all in `source` that the original did not write.

    If that is too much to copy, the files that are older than the original are linked instead.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    if output.was_absent:
        return
    if "" in output.folders:
        target.mkdir(exist_ok=True)
    entries = dict(islice(walker.walk(source), MAX_FILES + 1))
    size = sum(found.st_size for name, found in entries.items() if name not in output.files)
    if len(entries) <= MAX_FILES and size <= _MAX_BYTES_TO_COPY:
        to_copy = set(entries)
    else:
        to_copy = {*output.changed_later}
        if sum(entries[name].st_size for name in to_copy & entries.keys()) > _MAX_BYTES_TO_COPY:
            raise Unverifiable(
                f"{output.place} has changed since the original ran, and its record does not say whether it wrote "
                "there. It is too large to give the rerun a copy. If the code only reads it, add "
                f"job.verify.shared_paths=[{output.place}]."
            )
    changed = {*to_copy, *output.files, *output.folders}
    to_descend = changed | {
        name[:index] for name in changed for index, each in enumerate(name) if each == "/"
    }
    pending = [name for name in entries if "/" not in name]
    while pending:
        name = pending.pop()
        old, new = Path(source + name), Path(f"{target}{name}")
        if os.path.isdir(old) and name in to_descend:
            new.mkdir(exist_ok=True)
            pending += (f"{name}/{child}" for child in os.listdir(old))
        elif name in output.files or os.path.lexists(new):
            continue
        elif name in to_copy and os.path.isfile(old) and os.access(old, os.R_OK):
            shutil.copy2(old, new)
        else:
            new.symlink_to(old)
    _remove_folders_made_by_original(target, output)


def _remove_folders_made_by_original(target: Path, output: OutputLocation) -> None:
    """Remove the empty subfolders that the original made, since code may refuse to start if they exist.

    `target` itself stays, since code may expect it.
    """
    for name in sorted(filter(None, output.folders), key=len, reverse=True):
        if (
            (folder := Path(f"{target}{name}")).is_dir()
            and not folder.is_symlink()
            and not os.listdir(folder)
        ):
            folder.rmdir()
