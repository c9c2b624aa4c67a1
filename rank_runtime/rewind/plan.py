"""Which files an element's earlier attempts have left, as the supervisor works out before the next one starts."""

import json
import os
import shutil
import stat
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from rank_runtime.config.elements import REDUCER
from rank_runtime.errors import BadInput
from rank_runtime.fence.walk import status_of
from rank_runtime.outputs.journal import OUTSIDE, by_name, is_within, place_of, read_events
from rank_runtime.record.attempt import Attempt
from rank_runtime.record.entries import Ending, Outcome
from rank_runtime.record.files import read_json, write_scratch
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import read_entry, time_of
from rank_runtime.rewind.trail import Act, Step, exclude, read_trail

_PREPARED_BYTES = 16 << 20
_BYTES_A_FILE = 64 << 10
"""What a file weighs beside its content, since each costs a copy."""


@dataclass
class Plan:
    """It has only the files that are the element's alone."""

    step: int | None = None
    """That of the newest checkpoint."""
    sizes: dict[str, int | None] = field(default_factory=dict)
    """The size that each had before the run, or None if the run has made it."""
    replaced: list[str] = field(default_factory=list)
    left: dict[str, list[int]] = field(default_factory=dict)
    """The `mark` of each that the run has made."""
    shared: list[str] = field(default_factory=list)
    """The files to which it has added, and others may have too."""
    names: dict[str, list[str]] = field(default_factory=dict)
    """What the program's start has made, by the site of the call and the folder."""
    links: list[str] = field(default_factory=list)
    hides: bool = False
    discards: bool = True
    """Whether what was made after the checkpoint goes."""
    is_partial: bool = False
    """If so, the other files are put back later."""


def mark(found: os.stat_result) -> list[int]:
    """Return what changes when any process writes a file or adds to a folder."""
    return [found.st_ino, found.st_size, found.st_mtime_ns]


def read_plan(attempt: Attempt) -> Plan | None:
    with suppress(FileNotFoundError):
        return Plan(**read_json(attempt.folder.rewind_plan)) if attempt.number else None
    return None


def write_plan(attempt: Attempt, plan: Plan) -> None:
    write_scratch(attempt.folder.rewind_plan, json.dumps(asdict(plan)))


def make_plan(attempt: Attempt, *, is_script: bool) -> Plan | None:
    """Return None if the files are the program's own business, since it goes on from them by itself."""
    run, element = attempt.run, attempt.element
    checkpoints = run.checkpoints(element)
    trail, steps = read_trail(checkpoints), checkpoints.steps()
    is_ours = element == REDUCER or any(each.act is Act.LOOP for each in trail)
    if not trail or not is_ours or (not steps and checkpoints.resume_point()):
        return None
    last = read_entry(run, Outcome, element, attempt.number - 1)
    # A runner knows that it is restarted, and may leave itself a note before a crash.
    discards = is_script or bool(last and last.ending in (Ending.INTERRUPTED, Ending.SUCCEEDED))
    plan = Plan(max(steps, default=None), hides=is_script, discards=discards)
    plan.links = [each.path for each in trail if each.act is Act.LINK]
    by_path: dict[str, list[Step]] = {}
    for each in (each for each in trail if each.act not in (Act.LINK, Act.LOOP)):
        by_path.setdefault(each.path, []).append(each)
        # Another rank may have been the first to make it.
        if each.site and by_path[each.path][0].size is None:
            plan.names.setdefault(f"{each.site} {os.path.dirname(each.path)}", []).append(each.path)
    root, ended = os.path.realpath(run.root), time_of(run, Outcome, element, attempt.number - 1)
    adds_outside = any(each.act is Act.APPENDED and not each.path.startswith(f"{root}/") for each in trail)
    of_others = _written_by_others(run, element, with_other_runs=adds_outside)
    prepared, changed_since = _prepared(by_path), []
    for path, own in by_path.items():
        acts, found, is_inside = {each.act for each in own}, status_of(path), path.startswith(f"{root}/")
        name = path.removeprefix(f"{root}/") if is_inside else OUTSIDE + path
        is_in_own_folder = plan.sizes.get(os.path.dirname(path), 0) is None
        is_alone = name not in of_others and (is_inside or is_in_own_folder or acts != {Act.APPENDED})
        is_file = bool(found and not stat.S_ISDIR(found.st_mode))
        if found and is_file and not is_inside and found.st_mtime > ended:
            changed_since.append(path)
            is_alone = False
        if not is_alone or Act.UPDATED in acts or (Act.IN_THREAD in acts and Act.APPENDED not in acts):
            plan.shared += [path] if Act.APPENDED in acts and is_file else []
        elif not is_within(path, prepared):
            plan.sizes[path] = own[0].size
            plan.replaced += [path] if acts & {Act.REPLACED, Act.IN_THREAD} else []
            plan.left |= {path: mark(found)} if found and own[0].size is None else {}
    exclude(checkpoints, changed_since)
    return plan


def _prepared(by_path: dict[str, list[Step]]) -> set[str]:
    """Return the large files and folders that only the start has written, such as data that it has fetched."""
    weights, in_training = Counter[str](), set[str]()
    for path, own in by_path.items():
        found, is_from_start = status_of(path), all(each.site for each in own)
        while path in by_path:
            weights[path] += _BYTES_A_FILE + (found.st_size if found else 0)
            in_training |= set() if is_from_start and found else {path}
            path = os.path.dirname(path)
    large = {path for path, weight in weights.items() if weight > _PREPARED_BYTES and path not in in_training}
    # A folder that merely has such data among other things is hidden all the same.
    return large - {os.path.dirname(path) for path in large}


def _written_by_others(run: RunFolder, element: int, *, with_other_runs: bool) -> set[str]:
    """All elements have finished before the reducer begins."""
    others = [] if element == REDUCER else [each for each in run.elements if each != element]
    names = set(by_name(read_events(run, *others)))
    for other in map(RunFolder, run.root.parent.iterdir() if with_other_runs else ()):
        with suppress(OSError, BadInput):
            if (
                other.root != run.root
                and other.ledger.stat().st_mtime >= run.facts.created
                and not other.facts.is_fenced
            ):
                names.update(filter(place_of, by_name(read_events(other, *other.elements_and_reducer))))
    return names


def forget(run: RunFolder, element: int, *, keeps_undone: bool = False) -> None:
    """Delete all that a rewind would need, once the element has succeeded or starts over."""
    checkpoints = run.checkpoints(element)
    if checkpoints.trail.exists():
        for link in (each.path for each in read_trail(checkpoints) if each.act is Act.LINK):
            if os.path.islink(link):
                os.unlink(link)
        sequels = map(checkpoints.sequel, checkpoints.steps_with_sequels())
        for folder in (*sequels, checkpoints.trail, *([] if keeps_undone else [checkpoints.undone])):
            shutil.rmtree(folder, ignore_errors=True)
