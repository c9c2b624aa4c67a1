"""Inputs: the data that a run reads from outside its snapshot."""

import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.containers import image_digest
from rank_runtime.config.paths import absolute
from rank_runtime.errors import BadInput
from rank_runtime.fence.earlier import Earlier
from rank_runtime.outputs.journal import by_name, is_within, place_of, read_events
from rank_runtime.record.files import digest_of, digest_of_file, read_yaml
from rank_runtime.record.folder import RunFolder

MAX_BYTES_TO_DIGEST = 1 << 30
MAX_FILES_TO_LIST = 100_000
IsOutput = Callable[[str, os.stat_result], bool]
"""Says, by a file's real path and status, that a run has written it there, so that it is no part of the input."""


def locate_inputs(names: list[str], project_dir: Path) -> dict[str, Path]:
    """Return the absolute path of each name in `job.inputs`. Raise BadInput if one does not exist."""
    paths = {name: absolute(name, project_dir) for name in names}
    for name, path in paths.items():
        if not path.exists():
            raise BadInput(f"job.inputs names {name}, but {path} does not exist.")
    return paths


def input_links(paths: dict[str, Path], start_folder: str) -> dict[str, str]:
    """Return the links that make relative inputs reachable: each one's path in the snapshot, and its target."""
    links = {}
    for name, path in paths.items():
        if os.path.isabs(os.path.expanduser(name)):
            continue
        link = os.path.normpath(os.path.join(start_folder, name))
        if link in (".", "..") or link.startswith("../.."):
            raise BadInput(f"job.inputs: {name} holds the project, or lies too far above it. Use {path}.")
        links[link] = str(path)
    # A link below another would be made inside the user's own folder.
    return {
        link: path for link, path in links.items() if not any(str(up) in links for up in Path(link).parents)
    }


def describe_input(path: Path, is_output: IsOutput = lambda _place, _found: False) -> dict[str, Any]:
    """Return what is recorded of an input: its size and digest, or its size and mtime if it is too large to read."""
    files = list(itertools.islice(_files_of(path, is_output), MAX_FILES_TO_LIST + 1))
    stats = [file.stat() for file in files]
    facts = {"path": str(path), "num_files": len(files), "size": sum(stat.st_size for stat in stats)}
    if len(files) > MAX_FILES_TO_LIST or sum(stat.st_size for stat in stats) > MAX_BYTES_TO_DIGEST:
        return facts | {"modified": max(stat.st_mtime for stat in stats)}
    listing = (bytes(file.relative_to(path)) + digest_of_file(file).encode() for file in files)
    return facts | {"digest": digest_of(b"\0".join(listing))}


def changed_inputs(run: RunFolder, paths: dict[str, Path] | None = None) -> list[str]:
    """Return the inputs, and the image, that differ from the launch's, but for what the run has written there.

    Give `paths` for inputs that were copied to this machine, and so have other times.
    """
    recorded, image = map(read_yaml(run.job_env_file).get, ("inputs", "container"))
    events = {} if run.facts.is_fenced else by_name(read_events(run, *run.elements_and_reducer))
    written = {place: each[0].before for name, each in events.items() if (place := place_of(name))}
    earlier, changed = Earlier.load(run), []

    def is_output(place: str, found: os.stat_result) -> bool:
        may_be_unrecorded = not run.facts.has_journals and not paths and found.st_mtime > run.facts.created
        return place in written or earlier.hides(place, found) or may_be_unrecorded

    for name in (name for name in recorded if name in run.config["job"]["inputs"]):
        path = (paths or {}).get(name) or Path(recorded[name]["path"])
        if any(before and is_within(place, {os.path.realpath(path)}) for place, before in written.items()):
            continue  # The run itself has changed what it found there.
        now = describe_input(path, is_output)
        if any(
            now.get(key) != recorded[name].get(key) for key in ("size", "digest", *["modified"] * (not paths))
        ):
            changed.append(name)
    if (
        image
        and not paths
        and os.path.exists(image["image"])
        and image_digest(image["image"]) != image["digest"]
    ):
        changed.append(image["image"])
    return changed


def _files_of(path: Path, is_output: IsOutput) -> Iterator[Path]:
    if path.is_file():
        yield path
    seen = set()
    for folder, subfolders, names in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
        files = (Path(folder, name) for name in sorted(names))
        readable = (file for file in files if file.is_file() and os.access(file, os.R_OK))
        yield from (file for file in readable if not is_output(f"{real}/{file.name}", file.stat()))
