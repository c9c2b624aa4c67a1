"""The loop's part in keeping the program's files in step with its checkpoints."""

import io
import os
import posix
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rank_runtime.distributed.exchange import Exchange
from rank_runtime.hooks.files import calls
from rank_runtime.hooks.objects import instances_of
from rank_runtime.record.attempt import Attempt
from rank_runtime.rewind.hidden import Hidden
from rank_runtime.rewind.plan import Plan, read_plan
from rank_runtime.rewind.put_back import put_back
from rank_runtime.rewind.trail import Act, Trail, descriptors_for_writing, read_trail, read_versions


def note_files(step: int, writers: Iterable[Any]) -> None:
    """Note how long each file is at a checkpoint. `writers` have a `flush`, and may hold back rows until then."""
    if trail := calls.trail:
        _flush(trail, writers)
        trail.note_checkpoint(step)


def rewind_files(attempt: Attempt, step: int | None, writers: Iterable[Any], exchange: Exchange) -> list[str]:
    """Put the files back as they were at the restored `step`, and return what is in doubt. All ranks call it."""
    if not (trail := calls.trail) or not calls.view:
        return []
    doubts: list[str] = []
    if (plan := read_plan(attempt)) and plan.step is not None:
        if isinstance(hidden := calls.view.hiding, Hidden):
            exchange.all_reduce_max(0)
            hidden.end([each.path for each in read_trail(trail.checkpoints) if each.act is Act.LINK])
        doubts = _put_back(plan, step, writers, exchange)
        trail.paths |= {*plan.sizes, *plan.shared} if exchange.rank == 0 else set()
        trail.step, trail.versions = (
            step,
            {} if step is None else read_versions(trail.checkpoints, step) or {},
        )
    trail.begin_loop()
    return doubts


def end_start() -> None:
    """Say that what the script makes from now on is not what the start of an earlier attempt has made."""
    if calls.trail:
        calls.trail.has_sites = False


def show_files(attempt: Attempt, until: float, writers: Iterable[Any], exchange: Exchange) -> None:
    """On a plain script's way to the checkpoint, put back the files that it had by that time. All ranks call it."""
    if (trail := calls.trail) and calls.view and (plan := read_plan(attempt)) and plan.step is not None:
        paths = {
            each.path for each in read_trail(trail.checkpoints) if each.time < until
        } & trail.versions.keys()
        sizes = {path: size for path, size in plan.sizes.items() if path in paths}
        _put_back(replace(plan, sizes=sizes, shared=[], is_partial=True), plan.step, writers, exchange)
        if isinstance(hidden := calls.view.hiding, Hidden):
            hidden.show(paths)


def _put_back(plan: Plan, step: int | None, writers: Iterable[Any], exchange: Exchange) -> list[str]:
    trail = calls.trail
    assert trail is not None
    _flush(trail, writers)
    exchange.all_reduce_max(0)
    doubts: list[str] = []
    if exchange.rank == 0:
        view, calls.view, trail.is_paused = calls.view, None, True
        try:
            doubts = put_back(plan, trail.checkpoints, step)
        finally:
            calls.view, trail.is_paused = view, False
    doubts = list(exchange.broadcast(doubts))
    for descriptor, path in descriptors_for_writing():
        if path in plan.sizes:
            posix.lseek(descriptor, 0, os.SEEK_END)
        elif path in trail.streams:
            doubts.append(f"{path} is compressed as it is written, and was not put back")
    return doubts


def _flush(trail: Trail, writers: Iterable[Any]) -> None:
    descriptors = {
        each for each, path in descriptors_for_writing() if path in trail.paths and path not in trail.streams
    }
    for file in instances_of(io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom) if descriptors else ():
        with suppress(OSError, ValueError, AttributeError):  # It may be closed, or stand for no file.
            if file.fileno() in descriptors and type(getattr(file, "buffer", file)).__module__ == "_io":
                file.flush()
    for writer in writers if trail.paths else ():
        with suppress(Exception):  # It is a stranger's, and may be closed.
            writer.flush()
