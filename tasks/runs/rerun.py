"""Reruns: new runs that repeat an old one, whole or in part, so that the two can be compared."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.environments.description import Environment
from prefect_reprise.tasks.environments.rebuild import Project, Rebuilt, rebuild
from prefect_reprise.tasks.records import Record, is_address, is_needed_to_compare, open_record
from prefect_reprise.tasks.runs.earlier_files import earlier_files
from prefect_reprise.tasks.runs.origin import (
    Origin,
    check_has_step,
    check_takes_its_folder,
    find_inputs,
    plan_like,
)
from prefect_reprise.tasks.runs.plan import RunPlan, new_folder
from rank_runtime.config.elements import Configs
from rank_runtime.config.schema import Job, job_of
from rank_runtime.config.trees import dotted, merged
from rank_runtime.errors import BadInput, Unverifiable
from rank_runtime.record.facts import Part, Rerun
from rank_runtime.record.files import read_json, read_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.rows import position, read_rows

_STEPS_TO_TRACE = 100
_MANIFEST = re.compile(r"/step-\d+/complete\.json$")


@dataclass(frozen=True)
class RerunOptions:
    """The options of `reprise rerun`, which are parameters of the `reproduce` flow too."""

    steps: int | None = None
    from_step: int | None = None
    tolerance: float | None = None
    interrupt_at: int | None = None
    locate: bool = False
    rebuild: bool = False

    def flags(self) -> list[str]:
        given = (
            (f"--{name.replace('_', '-')}", value) for name, value in vars(self).items() if value is not None
        )
        return [flag if value is True else f"{flag}={value}" for flag, value in given if value is not False]

    def check(self) -> None:
        least = [("steps", self.steps, 1), ("from-step", self.from_step, 0), ("tolerance", self.tolerance, 0)]
        for name, value, bound in least:
            if value is not None and not value >= bound:
                raise BadInput(f"--{name} {value}: it must be {bound} or more.")


def plan_rerun(origin: Origin, options: RerunOptions) -> RunPlan:
    options.check()
    first_step, layout = options.from_step or 0, RunFolder(Path()).checkpoints(0)
    checkpoint = f"/{(layout.at(first_step) if first_step else layout.of_parent).name}/"
    record, configs = origin.open(
        lambda name: is_needed_to_compare(name) or bool(_MANIFEST.search(name)) or checkpoint in name,
        rebuilds=options.rebuild,
    )
    check_repeatable(origin.name, record, configs)
    inputs = find_inputs(record, job_of(configs.first), origin, Unverifiable)
    part = Part(
        first_step=first_step,
        end_step=None if options.steps is None else (first_step or _last_start(record)) + options.steps,
        interrupt_at=options.interrupt_at,
        changed=_changed_values(record.folder.config, configs.first) if first_step else {},
    )
    _check_interrupt_step(record, part)
    if options.rebuild and job_of(configs.first).scheduler.environment:
        raise BadInput("--rebuild chooses job.scheduler.environment, so leave out one of the two.")
    if rebuilt := rebuild_environment(record) if options.rebuild else None:
        configs = in_environment(configs, rebuilt)

    plan = plan_like(record, configs, inputs, origin.command("rerun", options.flags()))
    _play(plan, part, record, configs)
    shortfalls = rebuilt.shortfalls if rebuilt else []
    plan.lineage.rerun = Rerun(
        origin.name_of(record),
        record.folder.facts.run_id,
        options.tolerance,
        options.locate,
        not_rebuilt=shortfalls,
    )
    if record.scratch:
        plan.start_from.links.append((record.folder.root, plan.folder.original))
    plan.warnings += (f"Not rebuilt: {text}" for text in shortfalls)
    if rebuilt:
        plan.note("rebuilt", rebuilt.account)
    if part.changed:
        plan.note(
            "overrides",
            f"The checkpoint of step {first_step} is loaded over all that is tracked. "
            f"If it holds a value of {', '.join(part.changed)}, the ranks refuse to start.",
        )
    return plan


def plan_replay(rerun: RunFolder, number: int, element: int, last_step: int) -> RunPlan:
    """One element of a rerun once more, with its modules traced up to `last_step`. `--locate` compares two."""
    facts, record = rerun.facts, Record(rerun)
    assert facts.rerun is not None
    inputs = {name: Path(each["path"]) for name, each in record.inputs.items()}
    folder = RunFolder(rerun.replays / new_folder(rerun.configs).root.name)
    plan = plan_like(record, rerun.configs, inputs, read_yaml(rerun.launch_info_file)["cmd"], folder)
    trace_from = max(facts.part.first_step, last_step + 1 - _STEPS_TO_TRACE)
    part = replace(facts.part, end_step=last_step + 1, trace_from=trace_from, only_element=element)
    _play(plan, part, original_of(rerun), rerun.configs)
    plan.lineage.rerun = replace(facts.rerun, replay=number)
    plan.lineage.store_address = facts.record and f"{facts.record}/replays/{number}"
    return plan


def _play(plan: RunPlan, part: Part, original: Record, configs: Configs) -> None:
    """Have the run play that part of the original, and find the disk as the original did."""
    plan.part = part
    plan.start_from.records.append(original)
    elements = original.folder.elements if part.only_element is None else [part.only_element]
    for element in elements if part.first_step else ():
        source = _checkpoint_to_start_from(original, element, part.first_step, plan.job)
        plan.start_from.links.append((source, plan.folder.checkpoints(element).at(part.first_step)))
    plan.start_from.earlier = earlier_files(plan.folder, [original], configs, plan.inputs)


def _last_start(record: Record) -> int:
    """The step from which on all elements have trained in this run. Only in a fork is that not 0."""
    return max(map(record.folder.facts.first_step_of, record.folder.elements))


def check_repeatable(name: str, record: Record, configs: Configs) -> None:
    """Refuse a run that is itself only a part, or whose repetition would write into it."""
    if record.folder.facts.part.leaves_out_reducer:
        raise BadInput(f"{name} played only a part of {record.folder.facts.made_from}. Rerun that.")
    if record.folder.facts.is_reduction:
        raise BadInput(
            f"{name} has only reduced {record.folder.facts.parent}. Rerun that, or reduce it again."
        )
    check_takes_its_folder(name, record, configs)


def _changed_values(old: dict[str, Any], new: dict[str, Any]) -> dict[str, list[Any]]:
    """Return the old and the new value of each number or string outside `job` that differs, by its dotted key."""
    before = dict(dotted(old))
    return {
        key: [before[key], value]
        for key, value in dotted(new)
        if not key.startswith("job")
        and isinstance(value, int | float | str)
        and before.get(key, value) != value
    }


def _check_interrupt_step(original: Record, part: Part) -> None:
    if (step := part.interrupt_at) is None:
        return
    run = original.folder
    files = (path for each in run.elements for path in (run.fingerprints(each, 0), run.metrics(each, 0)))
    steps = (at for path in files for row in read_rows(path) if (at := position(row)) is not None)
    if (last := max(steps, default=None)) is None:
        raise BadInput(
            f"--interrupt-at {step}: the run counts no steps. That takes rt.steps, rt.batches or rt.log(step=...)."
        )
    last = last if part.end_step is None else min(last, part.end_step - 1)
    if not (first := part.first_step or _last_start(original)) <= step < last:
        raise BadInput(
            f"--interrupt-at {step}: the rerun has the steps {first} to {last}, and one must follow."
        )


def original_of(run: RunFolder) -> Record:
    """Return the record of the run that a rerun repeats."""
    assert run.facts.rerun is not None
    original = run.facts.rerun.original
    if is_address(original) and run.original.exists():
        return Record(RunFolder(run.original))
    return open_record(
        original, run.private, job_of(run.config).store.credentials
    )  # `clean` removes the copy.


def _checkpoint_to_start_from(record: Record, element: int, step: int, job: Job) -> Path:
    stored = record.folder.checkpoints(element)
    if damage := record.damaged_checkpoints.get(stored.at(step)):
        raise BadInput(f"--from-step {step}: that checkpoint is damaged: {damage}. Name another.")
    check_has_step(element, step, stored.steps())
    saved_by = len(read_json(stored.at(step) / stored.MANIFEST)["digests_by_rank"])
    if saved_by != (world_size := job.scheduler.world_size):
        raise BadInput(
            f"--from-step {step}: {saved_by} ranks saved that checkpoint, and it does not load on {world_size}. "
            "Leave out --from-step, keep the number of ranks, or use `reprise fork`."
        )
    return stored.at(step)


def rebuild_environment(record: Record, wanted: Environment | None = None) -> Rebuilt:
    """Build the record's environment, or `wanted` for the record's code. Raise Unverifiable if uv cannot."""
    run, scheduler = record.folder, job_of(record.folder.config).scheduler
    if scheduler.container:
        raise Unverifiable(
            "The run's environment is its image, which uv cannot build. Name the one that it had."
        )
    project = Project(Path(run.facts.live_root), run.code_archive, record.unpack_code)
    rebuilt = rebuild(wanted or Environment.of_run(run), project, scheduler.environment)
    if folder := scheduler.reducer.get("environment"):
        rebuilt.shortfalls.append(
            f"The reducer has its own environment, {folder}, which is used as it is today."
        )
    return rebuilt


def in_environment(configs: Configs, rebuilt: Rebuilt) -> Configs:
    """Return the configs with their ranks in that environment."""
    return configs.mapped(
        lambda config: merged(config, {"job": {"scheduler": {"environment": rebuilt.folder}}})
    )
