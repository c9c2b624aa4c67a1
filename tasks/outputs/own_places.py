"""Giving a rerun places of its own, which look as its original's did before that ran."""

import os
import shutil
from collections.abc import Collection
from itertools import islice
from pathlib import Path

from prefect_reprise.tasks.outputs import places
from prefect_reprise.tasks.outputs.outputs import MAX_FILES, Output, is_shared
from prefect_reprise.tasks.outputs.walking import Walker
from rank_runtime.config.paths import remap_paths
from rank_runtime.errors import Unverifiable
from rank_runtime.record.folder import RunFolder

_MAX_BYTES_TO_COPY = 1 << 30


def make_own_places(
    run: RunFolder,
    original: RunFolder,
    outputs: list[Output],
    *,
    inputs: Collection[Path],
    moves: dict[str, str],
    shared_paths: list[str],
) -> dict[str, str]:
    """`moves` gives the new places of inputs. Raises where the rerun could not be kept from the original's files."""
    outputs = [output for output in outputs if not is_shared(output.place, shared_paths)]
    for output in outputs:
        _refuse_if_harmful(output, inputs)
    known, walker = {output.place for output in outputs}, Walker()
    # The original may have been cut off before it wrote there, or its files may have been taken away.
    for place in places.in_config(original):
        if place not in known and not is_shared(place, shared_paths) and remap_paths(place, moves) == place:
            path = places.real_path(place)
            if (
                not os.path.exists(path)
                and not walker.tops(str(path))
                and os.path.isdir(path.parent)
                and path.parent.name
            ):
                outputs.append(Output(place, str(path)))
    own_places: dict[str, str] = {}
    furnished: set[Path] = set()
    for output in sorted(outputs, key=lambda output: len(output.path)):
        if not places.differs_by_run(place := remap_paths(output.place, moves)):
            own = run.outside / places.real_path(place).relative_to("/")
            if furnished.isdisjoint([own, *own.parents]):
                furnished.add(own)
                source = output.path if place == output.place else str(places.real_path(place))
                _furnish(own, source, output, walker)
            own_places[place] = str(own)
    return own_places


def _refuse_if_harmful(output: Output, inputs: Collection[Path]) -> None:
    escape = f"If runs may share it, add job.verify.shared_paths=[{output.place}]."
    if "" in output.files and any(places.real_path(str(path)) == Path(output.path) for path in inputs):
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


def _furnish(own: Path, source: str, output: Output, walker: Walker) -> None:
    """With all that the original did not write. Beyond a limit, what is older than the original is linked."""
    own.parent.mkdir(parents=True, exist_ok=True)
    if output.was_absent:
        return
    if "" in output.folders:
        own.mkdir(exist_ok=True)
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
    to_open = changed | {name[:index] for name in changed for index, each in enumerate(name) if each == "/"}
    tops = [name for name in entries if "/" not in name]
    while tops:
        name = tops.pop()
        old, new = Path(source + name), Path(f"{own}{name}")
        if os.path.isdir(old) and name in to_open:
            new.mkdir(exist_ok=True)
            tops += (f"{name}/{child}" for child in os.listdir(old))
        elif name in output.files or os.path.lexists(new):
            continue
        elif name in to_copy and os.path.isfile(old) and os.access(old, os.R_OK):
            shutil.copy2(old, new)
        else:
            new.symlink_to(old)
    _remove_folders_of_the_original(own, output)


def _remove_folders_of_the_original(own: Path, output: Output) -> None:
    """Code may refuse to start where its folder exists. The place itself stays, since code may expect it."""
    for name in sorted(filter(None, output.folders), key=len, reverse=True):
        if (folder := Path(f"{own}{name}")).is_dir() and not folder.is_symlink() and not os.listdir(folder):
            folder.rmdir()
