"""Making a run that plays another again, whole or in part."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rank_runtime.errors import BadInput
from rank_runtime.record.binding import job_of
from rank_runtime.record.facts import Rerun
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder
from tasks.reruns.origin import Origin, Unverifiable, find_inputs, seal_offspring
from tasks.reruns.records import Record, is_address, is_needed_to_compare, open_record
from tasks.runs import new_run_folder

_STEPS_TO_TRACE = 100


def create_rerun(
    origin: Origin, *, steps: int | None, from_step: int | None, tolerance: float | None, locate: bool
) -> RunFolder:
    for name, value, least in (("steps", steps, 1), ("from-step", from_step, 0), ("tolerance", tolerance, 0)):
        if value is not None and not value >= least:
            raise BadInput(f"--{name} {value}: it must be {least} or more.")
    first_step = from_step or 0
    checkpoint = f"/{RunFolder(Path()).checkpoints(0).at(first_step).name}/"

    def wanted(name: str) -> bool:
        return is_needed_to_compare(name) or name.endswith("/complete.json") or checkpoint in name

    with origin.opened(wanted) as (record, configs):
        if record.folder.facts.rerun and record.folder.facts.rerun.is_partial:
            raise BadInput(
                f"{origin.name} played only a part of {record.folder.facts.rerun.original}. Rerun that."
            )
        if record.folder.facts.dump_dir and "dump_dir=" not in repr(configs.first["script"]["args"]):
            raise Unverifiable(
                f"The script of {origin.name} takes its folder from its config, so a rerun would write into the "
                "original. Launch with script_args=config,dump_dir to make a run that can be checked."
            )
        inputs = find_inputs(record, job_of(configs.first), origin, Unverifiable)
        rerun = Rerun(
            original=origin.name if is_address(origin.name) else str(record.folder.root),
            original_id=record.folder.facts.run_id,
            first_step=first_step,
            end_step=None if steps is None else first_step + steps,
            tolerance=tolerance,
            locate=locate,
        )
        options = {"--steps": steps, "--from-step": from_step, "--tolerance": tolerance}
        flags = [f"{name}={value}" for name, value in options.items() if value is not None] + [
            "--locate"
        ] * locate
        with new_run_folder(Path(job_of(configs.first).run_dir)) as run:
            _copy_checkpoints(record, run, first_step, record.folder.elements)
            seal_offspring(run, record, configs, inputs, origin.command("rerun", flags), rerun=rerun)
            if is_address(origin.name):
                shutil.move(record.folder.root, run.original)
    return run


def original_of(run: RunFolder) -> Record:
    assert run.facts.rerun is not None
    original = run.facts.rerun.original
    return (
        open_record(original, Path(), None) if not is_address(original) else Record(RunFolder(run.original))
    )


def create_replay(rerun: RunFolder, number: int, element: int, last_step: int) -> RunFolder:
    """One element of a rerun once more, with hooks on its modules for the steps up to `last_step`."""
    assert rerun.facts.rerun is not None
    record, first_step = Record(rerun), rerun.facts.rerun.first_step
    window = replace(
        rerun.facts.rerun,
        end_step=last_step + 1,
        trace_from=max(first_step, last_step + 1 - _STEPS_TO_TRACE),
        only_element=element,
        replay=number,
        store_address=rerun.facts.record and f"{rerun.facts.record}/replays/{number}",
    )
    inputs = {name: Path(facts["path"]) for name, facts in read_yaml(rerun.job_env_file)["inputs"].items()}
    with new_run_folder(rerun.replays) as run:
        _copy_checkpoints(original_of(rerun), run, first_step, [element])
        seal_offspring(
            run, record, rerun.configs, inputs, read_yaml(rerun.launch_info_file)["cmd"], rerun=window
        )
    return run


def _copy_checkpoints(record: Record, run: RunFolder, step: int, elements: Sequence[int]) -> None:
    for element in elements if step else ():
        stored = record.folder.checkpoints(element)
        if step not in stored.steps():
            raise BadInput(
                f"--from-step {step}: element {element} has checkpoints at {stored.steps() or 'no step'}. "
                "Name one of them; job.recovery.keep says how many a run keeps."
            )
        shutil.copytree(stored.at(step), run.checkpoints(element).at(step))
