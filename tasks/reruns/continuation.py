"""Making a run that goes on with a record from S3, on a machine that never had its folder."""

import shutil
from pathlib import Path

from prefect_reprise.tasks.config.overrides import parse_override
from prefect_reprise.tasks.reruns.origin import Origin, find_inputs, seal_derived_run
from prefect_reprise.tasks.reruns.records import Record
from prefect_reprise.tasks.runs import new_run_folder
from rank_runtime.config.schema import job_of
from rank_runtime.errors import BadInput
from rank_runtime.record.entries import Action, Cause, Claim, Ending, Outcome
from rank_runtime.record.folder import REDUCER, RunFolder, element_label
from rank_runtime.record.ledger import Ledger, add_note

# On another machine, a resumed run may also need another place for everything.
_MOVABLE = ("job.scheduler.slurm.", "job.scheduler.reducer.slurm.", "job.recovery.", "job.store.")
_MOVABLE_KEYS = ("job.run_dir", "job.inputs", "job.scheduler.mode", "job.scheduler.max_parallel")
_CARRIED_OVER = ("checkpoints", "metrics", "fingerprints", "cluster_env", "results", "dump")
_NO_ALLOCATION = -1


def create_continuation(origin: Origin) -> RunFolder:
    for override in map(parse_override, origin.overrides):
        if not override.key.startswith(_MOVABLE) and override.key not in _MOVABLE_KEYS:
            allowed = ", ".join([*(f"{prefix}*" for prefix in _MOVABLE), *_MOVABLE_KEYS])
            raise BadInput(
                f"{override.text}: a resumed run keeps its config. Only these can change: {allowed}."
            )
    with origin.opened(lambda name: not name.startswith("logs/")) as (record, configs):
        if record.folder.facts.rerun:
            raise BadInput(f"{origin.name} is a rerun. Start it again with `reprise rerun`.")
        inputs = find_inputs(record, job_of(configs.first), origin, BadInput)
        with new_run_folder(Path(job_of(configs.first).run_dir)) as run:
            for name in _CARRIED_OVER:
                if (record.folder.root / name).is_dir():
                    shutil.copytree(
                        record.folder.root / name,
                        run.root / name,
                        copy_function=shutil.move,
                        dirs_exist_ok=True,
                    )
            seal_derived_run(run, record, configs, inputs, origin.command("resume"), parent=origin.name)
            _carry_over_elements(record, run)
    return run


def _tell_of_damage(record: Record, run: RunFolder, element: int) -> bool:
    """Returns whether the element's newest checkpoint was lost."""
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
    ledger = Ledger(run)
    for row in filter(None, [*record.summary["elements"], record.summary["reducer"]]):
        element = REDUCER if row["index"] is None else row["index"]
        has_lost_steps = _tell_of_damage(record, run, element)
        has_succeeded = row["state"] == "succeeded" and not has_lost_steps
        if (outputs := record.folder.work(element)).is_dir():
            if not has_succeeded:
                shutil.copytree(run.code, run.work(element), symlinks=True)
            shutil.copytree(outputs, run.work(element), dirs_exist_ok=True)
        # The count of attempts goes on, since rows and saved states carry an attempt's number.
        num_attempts = max(row["attempts"], has_succeeded)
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
                resume_point=run.checkpoints(element).resume_point(),
                made_progress=True,
                failure=None,
            )
            ledger.add(outcome)
