"""Continuations: new runs that resume from a record on S3, on a machine that never had the run's folder."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from prefect_reprise.tasks import control
from prefect_reprise.tasks.config.overrides import parse_override
from prefect_reprise.tasks.inputs import changed_inputs
from prefect_reprise.tasks.reruns.earlier_files import earlier_files
from prefect_reprise.tasks.reruns.origin import Origin, complete_derived_run, find_inputs
from prefect_reprise.tasks.reruns.records import Record
from prefect_reprise.tasks.runs import new_run_folder
from rank_runtime.config.schema import job_of
from rank_runtime.errors import BadInput
from rank_runtime.fence.owners import Owners
from rank_runtime.record.entries import Action, Cause, Claim, Ending, Outcome, Skip
from rank_runtime.record.files import files_under
from rank_runtime.record.folder import REDUCER, RunFolder, element_label
from rank_runtime.record.journal import Journal, place_of
from rank_runtime.record.ledger import Ledger, add_note
from rank_runtime.record.outputs import all_outputs
from rank_runtime.record.variables import HIDDEN, as_recorded, store_variables, variables_read

# More may change than in a plain resume, since another machine has other paths and another scheduler.
_CHANGEABLE_PREFIXES = ("job.scheduler.slurm.", "job.scheduler.reducer.slurm.", "job.recovery.", "job.store.")
_CHANGEABLE_KEYS = ("job.run_dir", "job.inputs", "job.scheduler.mode", "job.scheduler.max_parallel")
_CARRIED_OVER_FOLDERS = ("checkpoints", "metrics", "fingerprints", "cluster_env", "writes", "removals")
_NO_ALLOCATION = -1


def create_continuation(origin: Origin, revived: Sequence[int] = ()) -> RunFolder:
    """Create a run folder with the record's code, checkpoints and finished elements."""
    for override in map(parse_override, origin.overrides):
        if not override.key.startswith(_CHANGEABLE_PREFIXES) and override.key not in _CHANGEABLE_KEYS:
            allowed = ", ".join([*(f"{prefix}*" for prefix in _CHANGEABLE_PREFIXES), *_CHANGEABLE_KEYS])
            raise BadInput(
                f"{override.text}: a resumed run keeps its config. Only these can change: {allowed}."
            )
    with origin.open(lambda name: not name.startswith("logs/")) as (record, configs):
        if record.folder.facts.rerun:
            raise BadInput(f"{origin.name} is a rerun. Start it again with `reprise rerun`.")
        control.check_elements(record.folder, revived)
        is_reduction = record.folder.facts.is_reduction
        inputs = find_inputs(record, job_of(configs.first), origin, BadInput)
        if job_of(configs.first).recovery.check_inputs:
            control.refuse_changed_inputs(origin.name, changed_inputs(record.folder, inputs))
        variables = _variables_of(record)
        with new_run_folder(Path(job_of(configs.first).run_dir)) as run:
            if record.folder.facts.is_fenced:
                earlier_files(run, [record], configs, inputs).store(run)
            _move_files(record.folder, run)
            complete_derived_run(
                run,
                record,
                configs,
                inputs,
                origin.command("resume"),
                parent=origin.name,
                is_reduction=is_reduction,
                has_journals=record.folder.facts.has_journals,
            )
            store_variables(run, variables)
            _carry_over_elements(record, run)
            _put_outputs_back(run)
            for row in record.summary["elements"]:
                if row.get("is_skipped") and row["index"] not in revived:
                    Ledger(run).add(Skip(element=row["index"], generation=0))
    return run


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


def _move_files(fetched: RunFolder, run: RunFolder) -> None:
    paths = {
        each.path for each in all_outputs(fetched) if each.path and each.path.is_relative_to(fetched.root)
    }
    for path in paths.union(*(files_under(fetched.root / name) for name in _CARRIED_OVER_FOLDERS)):
        (new := run.root / path.relative_to(fetched.root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, new)


def _put_outputs_back(run: RunFolder) -> None:
    """Give this machine the outside files that it lacks, and each element its claim on those that it wrote."""
    for output in all_outputs(run):
        if output.path != run.root / output.name:
            continue
        if output.element not in (None, REDUCER) and len(run.elements) > 1:
            Owners(run, output.element, Journal(run, output.element)).claim(output.name)
        if (place := place_of(output.name)) and not run.facts.is_fenced and not os.path.lexists(place):
            with suppress(OSError):
                os.makedirs(os.path.dirname(place), exist_ok=True)
                shutil.copy2(output.path, place)


def _warn_of_damaged_checkpoints(record: Record, run: RunFolder, element: int) -> bool:
    """Add a warning for each of the element's damaged checkpoints. Return whether its newest is among them."""
    folder, newest = record.folder.checkpoints(element), max(run.checkpoints(element).steps(), default=0)
    damaged = {
        path: damage for path, damage in record.damaged_checkpoints.items() if path.parent == folder.root
    }
    for path, damage in damaged.items():
        text = (
            f"{element_label(element)} goes on from step {newest}. A checkpoint on S3 is damaged: {damage}."
        )
        add_note(run, f"damaged-{element}-{path.name}", text)
    return any(path > folder.at(newest) for path in damaged)


def _carry_over_elements(record: Record, run: RunFolder) -> None:
    """Copy each element's outputs and past attempts, so that a finished element does not run again."""
    ledger = Ledger(run)
    for row in filter(None, [*record.summary["elements"], record.summary["reducer"]]):
        element = REDUCER if row["index"] is None else row["index"]
        has_lost_steps = _warn_of_damaged_checkpoints(record, run, element)
        has_succeeded = row["state"] == "succeeded" and not has_lost_steps
        if (outputs := record.folder.work(element)).is_dir():
            if not has_succeeded:
                shutil.copytree(run.code, run.work(element), symlinks=True)
            shutil.copytree(outputs, run.work(element), dirs_exist_ok=True)
        enter_past_attempts(ledger, element, row["attempts"], has_succeeded=has_succeeded)


def enter_past_attempts(ledger: Ledger, element: int, num_attempts: int, *, has_succeeded: bool) -> None:
    """Enter the attempts that ran in the parent, since metrics and saved states carry their attempt's number."""
    num_attempts = max(num_attempts, has_succeeded)
    for attempt in range(num_attempts):
        is_final = has_succeeded and attempt == num_attempts - 1
        ledger.add(Claim(element=element, attempt=attempt, allocation=_NO_ALLOCATION, restart=0))
        outcome = Outcome(
            element=element,
            attempt=attempt,
            generation=0,
            ending=Ending.SUCCEEDED if is_final else Ending.INTERRUPTED,
            cause=Cause.NONE,
            action=Action.FINISH if is_final else Action.STOP,
            resume_point=ledger.run.checkpoints(element).resume_point(),
            made_progress=True,
            failure=None,
        )
        ledger.add(outcome)
