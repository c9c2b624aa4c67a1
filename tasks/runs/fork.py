"""Forks: new runs that start from a checkpoint of their parent."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefect_reprise.tasks import control
from prefect_reprise.tasks.config.references import redact_argument
from prefect_reprise.tasks.config.request import with_script_args
from prefect_reprise.tasks.config.validation import check_resolved
from prefect_reprise.tasks.records import Record, StoredRecord, is_address
from prefect_reprise.tasks.runs.child import open_parent, plan_child, refusing, todays_project
from prefect_reprise.tasks.runs.child_configs import derive_configs
from prefect_reprise.tasks.runs.origin import Origin, check_has_step, check_takes_its_folder
from prefect_reprise.tasks.runs.plan import RunPlan
from rank_runtime.config.elements import Config, Configs, element_label
from rank_runtime.config.schema import job_of
from rank_runtime.config.trees import dotted
from rank_runtime.errors import BadInput
from rank_runtime.record.checkpoints import CheckpointFolder
from rank_runtime.record.facts import Fork
from rank_runtime.record.folder import RunFolder


@refusing()
def plan_fork(
    origin: Origin,
    *,
    elements: Sequence[int] = (),
    from_step: int | None = None,
    new_code: bool = False,
    script_args: Sequence[str] = (),
) -> RunPlan:
    """The keyword arguments are the options of `reprise fork`."""

    def is_wanted(name: str) -> bool:
        is_small = "/" not in name or name.startswith(("added/", "compile_cache/", "writes/"))
        return is_small or name.endswith(CheckpointFolder.MANIFEST)

    record, stored = open_parent(origin, is_wanted)
    parent, today = record.folder, todays_project(origin, record) if new_code else None
    control.check_elements(parent, elements)
    check_takes_its_folder(origin.name, record, stored)
    starts = {
        index: _start_of(parent, index, from_step) for index in sorted(set(elements)) or parent.elements
    }
    derived = derive_configs(origin, record, stored, list(starts), today)
    if script_args:
        if "script" not in stored.first or stored.first["script"].get("hydra"):
            raise BadInput("Only a plain script takes arguments after --. Write overrides, as in key=value.")
        derived = replace(
            derived, configs=derived.configs.mapped(lambda each: with_script_args(each, script_args))
        )
        check_resolved(derived.configs.first)
    if is_address(origin.name):
        _fetch(origin, record, [folder for _, folder in starts.values()], derived.configs)
    pairs = [(parent.config_of(index), derived.configs.of(index)) for index in starts]
    fork = Fork(
        steps={str(index): step for index, (step, _) in starts.items()},
        changed={key: values for pair in pairs for key, values in _changed_values(*pair).items()},
        has_new_seed=any(job_of(old).seed != job_of(new).seed for old, new in pairs),
        has_new_code=new_code,
    )
    options = [f"--element={index}" for index in elements] + ["--new-code"] * new_code
    options += [] if from_step is None else [f"--from-step={from_step}"]
    options += ["--", *map(redact_argument, script_args)] if script_args else []
    plan = plan_child(origin, record, derived, origin.command("fork", options), today)
    plan.lineage.fork = fork
    plan.start_from.links = [
        (path, plan.folder.checkpoints(each).of_parent) for each, (_, path) in starts.items()
    ]
    steps = " to ".join(map(str, sorted({min(fork.steps.values()), max(fork.steps.values())})))
    plan.note("fork", f"It starts from step {steps} of {parent.facts.run_id}.")
    return plan


def _start_of(parent: RunFolder, element: int, step: int | None) -> tuple[int, Path]:
    """Return the step and the folder of the checkpoint to start from: the newest, unless a step is named."""
    checkpoints = parent.checkpoints(element)
    found = {step: checkpoints.at(step) for step in checkpoints.steps()}
    if (checkpoints.of_parent / checkpoints.MANIFEST).exists():
        found = {parent.facts.first_step_of(element): checkpoints.of_parent} | found
    if not found:
        others = " Choose elements with --element." if len(parent.elements) > 1 else ""
        raise BadInput(
            f"{element_label(element).capitalize()} of {parent.facts.run_id} has no checkpoint of Reprise's. Those "
            f"come from a plain loop, rt.track, Lightning and the Trainer.{others} Code that saves by itself takes "
            "the path in a new run, as in job.runner_state_path."
        )
    check_has_step(element, step := max(found) if step is None else step, list(found))
    return step, found[step]


def _fetch(origin: Origin, record: Record, checkpoints: list[Path], configs: Configs) -> None:
    prefixes = {str(folder.relative_to(record.folder.root)) for folder in checkpoints}
    stored = StoredRecord(origin.name, job_of(configs.first).store.credentials)
    fetched = stored.fetch(record.folder.root, lambda name: "/".join(name.split("/")[:3]) in prefixes)
    for damage in fetched.damaged_checkpoints.values():
        raise BadInput(f"That checkpoint is damaged: {damage}. Name another with --from-step.")


def _changed_values(old: Config, new: Config) -> dict[str, list[Any]]:
    """Return the old and the new value of each key that differs, of those that the training code reads."""
    before = dict(dotted(old))
    return {
        key: [before.get(key), value]
        for key, value in dotted(new)
        if key.startswith(("runner.", "script.", "job.env.")) and before.get(key) != value
    }
