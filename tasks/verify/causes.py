"""Naming a cause of two runs' first difference, where the records hold evidence of one."""

import re
from collections.abc import Iterator
from importlib.metadata import packages_distributions

from prefect_reprise.tasks.models.summary import Restart
from prefect_reprise.tasks.models.verdict import Divergence
from prefect_reprise.tasks.records import Record
from rank_runtime.config.elements import element_label
from rank_runtime.record.entries import Proof
from rank_runtime.record.files import read_yaml
from rank_runtime.wording import first_few

_STEPS_OF_LOOKAHEAD = 2
"""A prefetched batch shows its effect a step or two after the resume."""
_MAX_NAMED = 3
_OWN_CHANGES = ("code ", "config ", "input ")


def likely_cause(first: Record, second: Record, found: Divergence, changes: list[str]) -> str | None:
    """The evidence is a resume at that very step, or a package that the run has used if nothing else has changed."""
    causes = [
        cause
        for record, side in ((first, "first"), (second, "second"))
        for cause in _restart_causes(record, side, found)
    ]
    has_other_changes = any(change.startswith(_OWN_CHANGES) for change in changes)
    if not has_other_changes and (packages := _used_software(changes, found, first, second)):
        is_rebuilt = second.folder.config["job"]["scheduler"]["environment"]
        advice = "" if is_rebuilt else " `rerun --rebuild` takes it back."
        causes.append(f"Software that the run uses has changed: {', '.join(packages[:_MAX_NAMED])}.{advice}")
    return " ".join(causes[:_MAX_NAMED]) or None


def restarts_in(first: Record, second: Record) -> list[str]:
    """Return a line for each resume that has no proof."""
    lines = [
        f"restart in {element_label(row.element)} of the {side} run: {restart.describe()}"
        for record, side in ((first, "first"), (second, "second"))
        for row in record.summary.rows
        for restart in row.restarts
        if restart.proof != Proof.EXACT
    ]
    return first_few(lines, _MAX_NAMED)


def _used_software(changes: list[str], found: Divergence, *records: Record) -> list[str]:
    if not (software := [change for change in changes if change.startswith(("package ", "version of "))]):
        return []
    modules = {"torch", "numpy"}
    for run in (record.folder for record in records):
        path = run.cluster_env(run.elements[0] if found.element is None else found.element, 0)
        modules.update(read_yaml(path).get("imported", ()) if path.exists() else ())
        modules.update(name.partition(".")[0] for name in run.config["job"]["scheduler"].get("preload", ()))
    providers = packages_distributions()
    names = (name for module in modules for name in providers.get(module, [module]))
    used = tuple(f"package {re.sub(r'[_.]+', '-', name).lower()}:" for name in names)
    return [change for change in software if change.startswith(("version of ", *used))]


def _restart_causes(record: Record, side: str, found: Divergence) -> Iterator[str]:
    for row in (row for row in record.summary.rows if found.element in (None, row.element)):
        for restart in row.restarts:
            if text := _describe(restart, found):
                changed = _changed_in(record, row.element, restart.attempt)
                also = f" That attempt also had another {', '.join(changed[:_MAX_NAMED])}." if changed else ""
                yield f"{text} (In {element_label(row.element)} of the {side} run.){also}"
                break


def _describe(restart: Restart, found: Divergence) -> str | None:
    attempt, step = restart.attempt, restart.step
    if restart.proof == Proof.EXACT:
        return None
    if found.kind == "file":
        is_named = found.name.rpartition("/")[2] in restart.detail
        return f"Attempt {attempt} has resumed, and {restart.detail}." if is_named else None
    if not step or found.step is None:
        return None
    if step == found.step:
        return (
            f"The first difference is at the step where attempt {attempt} resumed: some state is not tracked."
        )
    was_first_look = found.kind in ("tensor", "state") and (found.last_equal_step or 0) < step
    if step < found.step and (was_first_look or found.step <= step + _STEPS_OF_LOOKAHEAD):
        return (
            f"The first difference shows at the first look after attempt {attempt} resumed at step {step}: "
            "some state may not be tracked."
        )
    return None


def _changed_in(record: Record, element: int, attempt: int) -> list[str]:
    """Return what differed in the environment of `attempt`, as rank 0 recorded it."""
    path = record.folder.cluster_env(element, 0)
    return list(read_yaml(path).get("changed_in_attempt", {}).get(attempt, [])) if path.exists() else []
