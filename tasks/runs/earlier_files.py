"""Deciding what a run that is made from another finds outside its folder."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.origin import moved_inputs
from rank_runtime.config.elements import Configs
from rank_runtime.config.paths import remap_paths
from rank_runtime.config.schema import job_of
from rank_runtime.config.trees import dotted
from rank_runtime.errors import Unverifiable
from rank_runtime.fence.earlier import Earlier
from rank_runtime.fence.places import Places, shared_places
from rank_runtime.record.folder import RunFolder


def earlier_files(
    run: RunFolder, originals: Iterable[Record], configs: Configs, inputs: dict[str, Path]
) -> Earlier:
    """Return the state from before the originals ran. Raise Unverifiable if one has overwritten its input."""
    earlier, named_anew = Earlier(), set[str]()
    for original in originals:
        folder = original.folder
        earlier.add(folder, min(original.end, time.time()))
        own_inputs = {name: path for name, path in inputs.items() if name in original.inputs}
        moves = moved_inputs(original, own_inputs)
        earlier.hidden |= {remap_paths(place, moves) for place in earlier.hidden}
        shared = Places(folder, shared_places(folder, job_of(configs.first).verify.shared_paths))
        for place in (os.path.realpath(path) for path in own_inputs.values() if path.is_file()):
            if place in earlier.hidden and not shared.is_shared(place):
                raise Unverifiable(
                    f"The original has overwritten its input {place}, so what it read is gone. Have the code write "
                    f"to another path. If runs may share it, add job.verify.shared_paths=[{place}]."
                )
        named_anew |= {new for _, new in changed_paths(folder.configs, configs) if os.path.lexists(new)}
    for path in (run.root, *inputs.values()):
        earlier.reveal(os.path.realpath(path))
    # An override may name one of the original's outputs, to start from it.
    for name in named_anew:
        earlier.reveal(os.path.realpath(name), with_content=True)
    return earlier


def changed_paths(old: Configs, new: Configs) -> set[tuple[str, str]]:
    """Return the old and the new value wherever `new` has another absolute path than `old`, also after an `=`."""
    pairs = set()
    for element in {*old.indices} & {*new.indices} if old.changes or new.changes else [0]:
        before = dict(dotted(old.of(element)))
        for key, value in dotted(new.of(element)):
            is_read_by_code = not key.startswith("job.") or key.startswith("job.env.")
            if is_read_by_code and isinstance(value, str) and before.get(key) != value:
                first, second = (str(each).rpartition("=")[2] for each in (before.get(key, ""), value))
                pairs |= {(first, second)} if os.path.isabs(os.path.expanduser(second)) else set()
    return {(os.path.expanduser(first), os.path.expanduser(second)) for first, second in pairs}
