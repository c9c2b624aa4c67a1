"""Reruns: new runs that repeat an old one, whole or in part, so that the two can be compared."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.reruns.earlier_files import earlier_files
from prefect_reprise.tasks.reruns.environment import in_environment, rebuild_environment
from prefect_reprise.tasks.reruns.origin import (
    Origin,
    complete_derived_run,
    find_inputs,
    link_checkpoint,
)
from prefect_reprise.tasks.reruns.records import Record, is_address, is_needed_to_compare, open_record
from prefect_reprise.tasks.runs import new_run_folder
from rank_runtime.config.elements import Configs
from rank_runtime.config.schema import job_of
from rank_runtime.config.trees import dotted
from rank_runtime.errors import BadInput, Unverifiable
from rank_runtime.record.facts import Rerun
from rank_runtime.record.files import read_json, read_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import add_note
from rank_runtime.record.rows import position, read_rows

_STEPS_TO_TRACE = 100
_MANIFEST = re.compile(r"/step-\d+/complete\.json$")


def create_rerun(
    origin: Origin,
    *,
    steps: int | None,
    from_step: int | None,
    tolerance: float | None,
    locate: bool,
    interrupt_at: int | None = None,
    rebuild: bool = False,
) -> RunFolder:
    """Create the folder of a rerun. The keyword arguments are the options of `reprise rerun`."""
    for name, value, least in (("steps", steps, 1), ("from-step", from_step, 0), ("tolerance", tolerance, 0)):
        if value is not None and not value >= least:
            raise BadInput(f"--{name} {value}: it must be {least} or more.")
    first_step = from_step or 0
    layout = RunFolder(Path()).checkpoints(0)
    checkpoint = f"/{(layout.at(first_step) if first_step else layout.of_parent).name}/"

    def wanted(name: str) -> bool:
        return is_needed_to_compare(name) or bool(_MANIFEST.search(name)) or checkpoint in name

    with origin.open(wanted, rebuilds=rebuild) as (record, configs):
        check_repeatable(origin.name, record, configs)
        inputs = find_inputs(record, job_of(configs.first), origin, Unverifiable)
        rerun = Rerun(
            original=origin.name if is_address(origin.name) else str(record.folder.root),
            original_id=record.folder.facts.run_id,
            first_step=first_step,
            end_step=None if steps is None else (first_step or _last_start(record)) + steps,
            tolerance=tolerance,
            locate=locate,
            interrupt_at=interrupt_at,
            changed=_changed_values(record.folder.config, configs.first) if first_step else {},
        )
        _check_interrupt_step(record, rerun)
        options = {
            "--steps": steps,
            "--from-step": from_step,
            "--tolerance": tolerance,
            "--interrupt-at": interrupt_at,
        }
        flags = [f"{name}={value}" for name, value in options.items() if value is not None]
        flags += ["--locate"] * locate + ["--rebuild"] * rebuild
        if rebuild and job_of(configs.first).scheduler.environment:
            raise BadInput("--rebuild chooses job.scheduler.environment, so leave out one of the two.")
        if rebuilt := rebuild_environment(record) if rebuild else None:
            configs, rerun = in_environment(configs, rebuilt), replace(rerun, not_rebuilt=rebuilt.shortfalls)
        with new_run_folder(Path(job_of(configs.first).run_dir)) as run:
            _copy_checkpoints(record, run, first_step, record.folder.elements, configs)
            earlier_files(run, [record], configs, inputs).store(run)
            complete_derived_run(run, record, configs, inputs, origin.command("rerun", flags), rerun=rerun)
            _note_differences(run, rerun)
            if rebuilt:
                add_note(run, "rebuilt", rebuilt.account, is_warning=False)
            if is_address(origin.name):
                shutil.move(record.folder.root, run.original)
    return run


def _last_start(record: Record) -> int:
    """The step from which on all elements have trained in this run. Only in a fork is that not 0."""
    return max(map(record.folder.facts.first_step_of, record.folder.elements))


def check_repeatable(name: str, record: Record, configs: Configs) -> None:
    """Refuse a run that is itself only a part, or whose repetition would write into it."""
    if (rerun := record.folder.facts.rerun) and rerun.leaves_out_reducer:
        raise BadInput(f"{name} played only a part of {rerun.original}. Rerun that.")
    if record.folder.facts.is_reduction:
        raise BadInput(
            f"{name} has only reduced {record.folder.facts.parent}. Rerun that, or reduce it again."
        )
    check_takes_its_folder(name, record, configs)


def check_takes_its_folder(name: str, record: Record, configs: Configs) -> None:
    """Refuse a script for stool that cannot be told to write elsewhere than it did."""
    if record.folder.facts.dump_dir and "dump_dir=" not in repr(configs.first["script"]["args"]):
        raise Unverifiable(
            f"The script of {name} takes its folder from its config, so a rerun would write into the "
            "original. Launch with script_args=config,dump_dir to make a run that can be checked."
        )


def _note_differences(run: RunFolder, rerun: Rerun) -> None:
    for number, text in enumerate(rerun.not_rebuilt):
        add_note(run, f"not-rebuilt-{number}", f"Not rebuilt: {text}")
    if rerun.changed:
        text = (
            f"The checkpoint of step {rerun.first_step} is loaded over all that is tracked. "
            f"If it holds a value of {', '.join(rerun.changed)}, the ranks refuse to start."
        )
        add_note(run, "overrides", text, is_warning=False)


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


def _check_interrupt_step(original: Record, rerun: Rerun) -> None:
    if (step := rerun.interrupt_at) is None:
        return
    run = original.folder
    files = (path for each in run.elements for path in (run.fingerprints(each, 0), run.metrics(each, 0)))
    steps = (at for path in files for row in read_rows(path) if (at := position(row)) is not None)
    if (last := max(steps, default=None)) is None:
        raise BadInput(
            f"--interrupt-at {step}: the run counts no steps. That takes rt.steps, rt.batches or rt.log(step=...)."
        )
    last = last if rerun.end_step is None else min(last, rerun.end_step - 1)
    if not (first := rerun.first_step or _last_start(original)) <= step < last:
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
        original, run.original, job_of(run.config).store.credentials
    )  # `clean` removes the copy.


def create_replay(rerun: RunFolder, number: int, element: int, last_step: int) -> RunFolder:
    """Create a replay: one element of a rerun once more, with its modules traced up to `last_step`.

    `--locate` compares replays to find the module in which a run first differs.
    """
    assert rerun.facts.rerun is not None
    record, first_step = Record(rerun), rerun.facts.rerun.first_step
    window = replace(
        rerun.facts.rerun,
        end_step=last_step + 1,
        trace_from=max(first_step, last_step + 1 - _STEPS_TO_TRACE),
        only_element=element,
        replay=number,
        own_places={},
        store_address=rerun.facts.record and f"{rerun.facts.record}/replays/{number}",
    )
    inputs = {name: Path(facts["path"]) for name, facts in read_yaml(rerun.job_env_file)["inputs"].items()}
    with new_run_folder(rerun.replays) as run:
        original = original_of(rerun)
        _copy_checkpoints(original, run, first_step, [element], rerun.configs)
        earlier_files(run, [original], rerun.configs, inputs).store(run)
        complete_derived_run(
            run, record, rerun.configs, inputs, read_yaml(rerun.launch_info_file)["cmd"], rerun=window
        )
    return run


def _copy_checkpoints(
    record: Record, run: RunFolder, step: int, elements: Sequence[int], configs: Configs
) -> None:
    """Copy the checkpoints of `step` into a run that starts there. Step 0 needs none."""
    for element in elements if step else ():
        stored = record.folder.checkpoints(element)
        if damage := record.damaged_checkpoints.get(stored.at(step)):
            raise BadInput(f"--from-step {step}: that checkpoint is damaged: {damage}. Name another.")
        if step not in stored.steps():
            raise BadInput(
                f"--from-step {step}: element {element} has checkpoints at {stored.steps() or 'no step'}. "
                "Name one of them; job.recovery.keep says how many a run keeps."
            )
        saved_by = len(read_json(stored.at(step) / stored.MANIFEST)["digests_by_rank"])
        if saved_by != (world_size := job_of(configs.first).scheduler.world_size):
            raise BadInput(
                f"--from-step {step}: {saved_by} ranks saved that checkpoint, and it does not load on {world_size}. "
                "Leave out --from-step, keep the number of ranks, or use `reprise fork`."
            )
        link_checkpoint(stored.at(step), run.checkpoints(element).at(step))
