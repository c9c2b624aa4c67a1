"""Suggesting a cause for two runs' first difference, from their restarts and software changes."""

from collections.abc import Iterator

from prefect_reprise.tasks.models.verdict import Divergence
from prefect_reprise.tasks.records import Record
from rank_runtime.config.elements import element_label
from rank_runtime.record.files import read_yaml

_STEPS_OF_LOOKAHEAD = 2
"""A prefetched batch shows its effect a step or two after the resume."""
_MAX_NAMED = 3


def likely_cause(first: Record, second: Record, found: Divergence, changes: list[str]) -> str | None:
    causes = [
        cause
        for record, side in ((first, "first"), (second, "second"))
        for cause in _restart_causes(record, side, found)
    ]
    if packages := [change for change in changes if change.startswith(("package ", "version of "))]:
        advice = (
            ""
            if second.folder.config["job"]["scheduler"]["environment"]
            else " `rerun --rebuild` takes it back."
        )
        causes.append(f"The software has changed: {', '.join(packages[:_MAX_NAMED])}.{advice}")
    return " ".join(causes[:_MAX_NAMED]) or None


def _restart_causes(record: Record, side: str, found: Divergence) -> Iterator[str]:
    for row in record.summary.rows:
        if found.element not in (None, element := row.element):
            continue
        for restart in row.restarts:
            if text := _describe(restart.attempt, restart.step, found):
                changed = _changed_in(record, element, restart.attempt)
                also = f" That attempt also had another {', '.join(changed[:_MAX_NAMED])}." if changed else ""
                yield f"{text} (In {element_label(element)} of the {side} run.){also}"
                break


def _describe(attempt: int, step: int | None, found: Divergence) -> str | None:
    if found.kind == "file" or found.step is None:
        where = "" if step is None else f" from step {step}"
        return (
            f"The run was restarted: attempt {attempt} went on{where}. What the code appends to a file is then "
            "there twice, and what it keeps outside rt.track and rt.state is lost."
        )
    if step is None:
        return f"The run was restarted (attempt {attempt}), and its code may not resume exactly."
    if step and step == found.step:
        return (
            f"The first difference is at the step where attempt {attempt} resumed: some state is not tracked."
        )
    was_first_fingerprint = found.last_equal_step is None or found.last_equal_step < step
    if 0 < step < found.step and (was_first_fingerprint or found.step <= step + _STEPS_OF_LOOKAHEAD):
        return (
            f"The first difference shows at the first look after attempt {attempt} resumed at step {step}: "
            "some state may not be tracked."
        )
    return None


def _changed_in(record: Record, element: int, attempt: int) -> list[str]:
    """Return what differed in the environment of `attempt`, as rank 0 recorded it."""
    path = record.folder.cluster_env(element, 0)
    return list(read_yaml(path).get("changed_in_attempt", {}).get(attempt, [])) if path.exists() else []
