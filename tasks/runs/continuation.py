"""Continuations: new runs that resume from a record on S3, on a machine that never had the run's folder."""

import os
from collections.abc import Sequence

from prefect_reprise.tasks import control
from prefect_reprise.tasks.config.overrides import parse_override
from prefect_reprise.tasks.inputs import changed_inputs
from prefect_reprise.tasks.models.summary import ElementRow
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.earlier_files import earlier_files
from prefect_reprise.tasks.runs.origin import Origin, find_inputs, plan_like
from prefect_reprise.tasks.runs.plan import RunPlan
from rank_runtime.config.elements import element_label
from rank_runtime.config.schema import job_of
from rank_runtime.errors import BadInput
from rank_runtime.outputs.variables import HIDDEN, as_recorded, variables_read
from rank_runtime.outputs.written import all_outputs
from rank_runtime.record.entries import Skip
from rank_runtime.record.files import files_under
from rank_runtime.record.ledger import State

# More may change than in a plain resume, since another machine has other paths and another scheduler.
_CHANGEABLE_PREFIXES = ("job.scheduler.slurm.", "job.scheduler.reducer.slurm.", "job.recovery.", "job.store.")
_CHANGEABLE_KEYS = ("job.run_dir", "job.inputs", "job.scheduler.mode", "job.scheduler.max_parallel")
_CARRIED_OVER_FOLDERS = (
    "checkpoints",
    "metrics",
    "fingerprints",
    "cluster_env",
    "writes",
    "removals",
    "evaluated",
)


def plan_continuation(origin: Origin, revived: Sequence[int] = ()) -> RunPlan:
    """The run gets the record's code, checkpoints and finished elements."""
    for override in map(parse_override, origin.overrides):
        if not override.key.startswith(_CHANGEABLE_PREFIXES) and override.key not in _CHANGEABLE_KEYS:
            allowed = ", ".join([*(f"{prefix}*" for prefix in _CHANGEABLE_PREFIXES), *_CHANGEABLE_KEYS])
            raise BadInput(
                f"{override.text}: a resumed run keeps its config. Only these can change: {allowed}."
            )
    record, configs = origin.open(lambda name: not name.startswith("logs/"))
    parent, job = record.folder, job_of(configs.first)
    if parent.facts.rerun:
        raise BadInput(f"{origin.name} is a rerun. Start it again with `reprise rerun`.")
    control.check_elements(parent, revived)
    inputs = find_inputs(record, job, origin, BadInput)
    if job.recovery.check_inputs:
        control.refuse_changed_inputs(origin.name, changed_inputs(parent, inputs))

    plan = plan_like(record, configs, inputs, origin.command("resume"))
    lineage, start = plan.lineage, plan.start_from
    lineage.parent, lineage.is_reduction = origin.name, parent.facts.is_reduction
    lineage.has_journals = parent.facts.has_journals
    start.variables = _variables_of(record)
    start.earlier = earlier_files(plan.folder, [record], configs, inputs) if parent.facts.is_fenced else None
    fetched = {
        each.path for each in all_outputs(parent) if each.path and each.path.is_relative_to(parent.root)
    }
    fetched = fetched.union(*(files_under(parent.root / name) for name in _CARRIED_OVER_FOLDERS))
    start.links = [(path, plan.folder.root / path.relative_to(parent.root)) for path in fetched]
    for row in record.summary.rows:
        _carry_over(record, row, plan)
        if row.is_skipped and row.element not in revived:
            plan.entries.append(Skip(element=row.element, generation=0))
    return plan


def _variables_of(record: Record) -> dict[str, str]:
    """Return this shell's variables, with those that the code has read as they were. A path may be this machine's."""
    env = dict(os.environ)
    for name, value in variables_read(record.folder).items():
        if name in job_of(record.folder.config).env or (
            env.get(name, "").startswith("/") and "/" in (value or "")
        ):
            continue
        if value is None:
            env.pop(name, None)
        elif not value.startswith(HIDDEN):
            env[name] = value
        elif as_recorded(env.get(name, "")) != value and not env.get(name, "").startswith("/"):
            raise BadInput(
                f"The code reads ${name}, whose value the record does not hold. Set it as it was at the launch."
            )
    return env


def _warn_of_damaged_checkpoints(record: Record, plan: RunPlan, element: int) -> bool:
    """Add a warning for each of the element's damaged checkpoints. Return whether its newest is among them."""
    folder = record.folder.checkpoints(element)
    newest = max(folder.steps(), default=0)
    damaged = {
        path: damage for path, damage in record.damaged_checkpoints.items() if path.parent == folder.root
    }
    for damage in damaged.values():
        text = (
            f"{element_label(element)} goes on from step {newest}. A checkpoint on S3 is damaged: {damage}."
        )
        plan.warnings.append(text)
    return any(path > folder.at(newest) for path in damaged)


def _carry_over(record: Record, row: ElementRow, plan: RunPlan) -> None:
    """Take the element's outputs and past attempts, so that it does not run again if it has finished."""
    has_lost_steps = _warn_of_damaged_checkpoints(record, plan, row.element)
    has_succeeded = row.state is State.SUCCEEDED and not has_lost_steps
    if (outputs := record.folder.work(row.element)).is_dir():
        sources = [outputs] if has_succeeded else [plan.folder.code, outputs]
        plan.start_from.copies += ((source, plan.folder.work(row.element)) for source in sources)
    plan.add_past_attempts(record.folder, row, has_succeeded=has_succeeded)
