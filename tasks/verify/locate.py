"""Locating the first module whose output or gradient differs between two traced replays."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from prefect_reprise.tasks.reruns.records import Record
from prefect_reprise.tasks.verify.compare import compare
from prefect_reprise.tasks.verify.verdict import Answer
from rank_runtime.config.schema import job_of
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.rows import read_rows


def not_located(text: str) -> dict[str, Any]:
    """Return a result of `locate` that names no module, with `text` as the reason."""
    return {"module": None, "what": None, "step": None, "rank": None, "text": text}


def locate(first: RunFolder, second: RunFolder) -> dict[str, Any]:
    """Return the module, step and rank at which two replays first differ, as the verdict's `located`."""
    verdict = compare(Record(first), Record(second))
    if found := min(_first_difference_of_each_rank(first, second), default=None):
        step, _, rank, module, what = found
        text = f"the {what} of {module} is the first to differ between two replays, at step {step} on rank {rank}"
        if what == "input":
            text += ", so the cause lies before it: in the data, or in code outside any module"
        return {"module": module, "what": what, "step": step, "rank": rank, "text": text}
    if verdict.answer is Answer.IDENTICAL:
        return not_located("today's machine agrees with itself, so the cause is among the changes")
    if verdict.answer is Answer.DIVERGED:
        return not_located(f"two replays differ, but in no module's output or gradient: {verdict.reason}")
    return not_located(f"the replays could not be compared: {verdict.reason}")


def _first_difference_of_each_rank(
    first: RunFolder, second: RunFolder
) -> Iterator[tuple[int, int, int, str, str]]:
    (element,) = first.elements
    for rank in range(job_of(first.config).scheduler.world_size):
        old, new = (
            {
                row["step"]: row["trace"]
                for row in read_rows(run.fingerprints(element, rank), b'"trace"')
                if "trace" in row
            }
            for run in (first, second)
        )
        differences = (
            (step, position, rank, (one or other)[0], (one or other)[1])
            for step in sorted(old.keys() & new.keys())
            for position, (one, other) in enumerate(zip_longest(old[step], new[step]))
            if one != other
        )
        if difference := next(differences, None):
            yield difference
