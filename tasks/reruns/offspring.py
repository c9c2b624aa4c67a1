"""Making a new run from a record: to play it again, or to go on with it on another machine."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rank_runtime.errors import BadInput, RepriseError
from rank_runtime.record.binding import job_of, map_texts
from rank_runtime.record.configs import Configs
from rank_runtime.record.entries import Action, Cause, Claim, Ending, Outcome
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import REDUCER, Rerun, RunFolder
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.schema import Job, merged
from rank_runtime.record.secrets import redact
from tasks.config.overrides import apply_overrides, parse_override
from tasks.config.references import with_secrets_as_references
from tasks.config.resolve import Resolver
from tasks.config.site import Site, absolute
from tasks.launchers.batch_script import check_options
from tasks.reruns.records import Record, is_address, is_needed_to_compare, open_record
from tasks.runs import new_run_folder
from tasks.snapshot.create import seal_run
from tasks.snapshot.git import GitFacts

# On another machine, a resumed run may also need another place for everything.
_MOVABLE = ("job.scheduler.slurm.", "job.scheduler.reducer.slurm.", "job.recovery.", "job.store.")
_MOVABLE_KEYS = ("job.run_dir", "job.inputs", "job.scheduler.mode", "job.scheduler.max_parallel")
_CARRIED_OVER = ("checkpoints", "metrics", "fingerprints", "cluster_env", "results")
_STEPS_TO_TRACE = 100
NO_ALLOCATION = -1


class Unverifiable(RepriseError):
    exit_code = 4


@dataclass(frozen=True)
class Origin:
    """Where a record is, and what the user wants changed on the way."""

    name: str
    overrides: Sequence[str] = ()
    credentials: str | None = None
    project_dir: str | None = None

    @property
    def here(self) -> Path:
        return Path(self.project_dir or ".").resolve()

    def setting(self, key: str) -> Any:
        values = [each.value for each in map(parse_override, self.overrides) if each.key == key]
        return values[-1] if values else None

    @contextmanager
    def opened(self, wanted: Callable[[str], bool]) -> Iterator[tuple[Record, Configs]]:
        """The record, and the configs of a run that is made from it."""
        named = self.setting("job.store.credentials") or self.credentials
        credentials = named and str(absolute(named, self.here))
        run_dir = absolute(str(self.setting("job.run_dir") or "runs"), self.here)
        # Next to where the new run will be: a record can be far larger than /tmp.
        beside = next(folder for folder in (run_dir, *run_dir.parents) if folder.is_dir())
        with tempfile.TemporaryDirectory(
            prefix=".fetching-", dir=beside if is_address(self.name) else None
        ) as scratch:
            record = open_record(self.name, Path(scratch, "record"), credentials, wanted)
            place: dict[str, Any] = {"run_dir": str(record.folder.root.parent)}
            if is_address(self.name):
                place = {"run_dir": str(run_dir), "store": {"credentials": credentials}}
            elif credentials:
                place["store"] = {"credentials": credentials}
            yield record, self._configs(record.folder.configs, place | {"timestamp_id": None})

    def _configs(self, recorded: Configs, place: dict[str, Any]) -> Configs:
        site, overrides = Site(), [parse_override(text) for text in self.overrides]
        resolver = Resolver(recorded.first["job"]["run_name"], lambda job: site.settle(job, self.here))
        configs = recorded.mapped(
            lambda each: resolver.resolve(apply_overrides(merged(each, {"job": place}), overrides))
        )
        check_options(job_of(configs.first))
        site.check(job_of(configs.first), has_reducer="reducer" in configs.first)
        return configs

    def command(self, verb: str, options: Sequence[str] = ()) -> str:
        overrides = (redact(with_secrets_as_references(each)) for each in self.overrides)
        return shlex.join(["reprise", verb, self.name, *overrides, *options])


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
        inputs = _locate_inputs(record, job_of(configs.first), origin, Unverifiable)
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
            _seal(run, record, configs, inputs, origin.command("rerun", flags), rerun=rerun)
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
        _seal(run, record, rerun.configs, inputs, read_yaml(rerun.launch_info_file)["cmd"], rerun=window)
    return run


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
        inputs = _locate_inputs(record, job_of(configs.first), origin, BadInput)
        with new_run_folder(Path(job_of(configs.first).run_dir)) as run:
            for name in _CARRIED_OVER:
                if (record.folder.root / name).is_dir():
                    shutil.copytree(
                        record.folder.root / name,
                        run.root / name,
                        copy_function=shutil.move,
                        dirs_exist_ok=True,
                    )
            _seal(run, record, configs, inputs, origin.command("resume"), parent=origin.name)
            _carry_over_elements(record, run)
    return run


def _carry_over_elements(record: Record, run: RunFolder) -> None:
    ledger = Ledger(run)
    for row in filter(None, [*record.summary["elements"], record.summary["reducer"]]):
        element = REDUCER if row["index"] is None else row["index"]
        if (outputs := record.folder.work(element)).is_dir():
            if row["state"] != "succeeded":
                shutil.copytree(run.code, run.work(element), symlinks=True)
            shutil.copytree(outputs, run.work(element), dirs_exist_ok=True)
        # The count of attempts goes on, since rows and saved states carry an attempt's number.
        has_succeeded = row["state"] == "succeeded"
        num_attempts = max(row["attempts"], has_succeeded)
        for attempt in range(num_attempts):
            is_final = has_succeeded and attempt == num_attempts - 1
            ledger.add(Claim(element=element, attempt=attempt, allocation=NO_ALLOCATION, restart=0))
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


def _locate_inputs(record: Record, job: Job, origin: Origin, missing: type[RepriseError]) -> dict[str, Path]:
    """By their recorded names. An override of `job.inputs` gives their new places, in the same order."""
    recorded = {
        name: Path(facts["path"]) for name, facts in read_yaml(record.folder.job_env_file)["inputs"].items()
    }
    if job.inputs != job_of(record.folder.config).inputs:
        if len(job.inputs) != len(recorded):
            raise BadInput(
                f"job.inputs={job.inputs}: give one place for each of {list(recorded)}, in that order."
            )
        places = {
            name: absolute(place, origin.here) for name, place in zip(recorded, job.inputs, strict=True)
        }
    else:
        beside_us = {name: absolute(name, origin.here) for name in recorded}
        places = {
            name: path if path.exists() or not beside_us[name].exists() else beside_us[name]
            for name, path in recorded.items()
        }
    for name, path in places.items():
        if not path.exists():
            raise missing(
                f"The input {name} is no longer at {path}. Name its new place with job.inputs=[...]."
            )
    return places


def _copy_checkpoints(record: Record, run: RunFolder, step: int, elements: Sequence[int]) -> None:
    for element in elements if step else ():
        stored = record.folder.checkpoints(element)
        if step not in stored.steps():
            raise BadInput(
                f"--from-step {step}: element {element} has checkpoints at {stored.steps() or 'no step'}. "
                "Name one of them; job.recovery.keep says how many a run keeps."
            )
        shutil.copytree(stored.at(step), run.checkpoints(element).at(step))


def _seal(
    run: RunFolder,
    record: Record,
    configs: Configs,
    inputs: dict[str, Path],
    command: str,
    **lineage: Any,
) -> None:
    source, job_env = record.folder, read_yaml(record.folder.job_env_file)
    record.unpack_code(run.code)
    for name in ("code_archive", "git_diff_file"):
        shutil.copyfile(getattr(source, name), getattr(run, name))
    by_place = {
        os.path.normpath(os.path.join(source.facts.start_folder, name)): path for name, path in inputs.items()
    }
    seal_run(
        run,
        configs.mapped(lambda config: _with_moved_inputs(config, job_env["inputs"], inputs)),
        git_facts=GitFacts(job_env["commit_id"], job_env["git_branch"], job_env["git_diff"]),
        inputs=inputs,
        launch_info=read_yaml(source.launch_info_file) | {"cmd": command},
        project_dir=job_env["PWD"],
        live_root=source.facts.live_root,
        start_folder=source.facts.start_folder,
        input_links={place: str(by_place[place]) for place in source.facts.input_links},
        **lineage,
    )


def _with_moved_inputs(
    config: dict[str, Any], recorded: dict[str, Any], places: dict[str, Path]
) -> dict[str, Any]:
    """A relative input is linked in where it was. An absolute one is named in the config, which must follow it."""
    moves = {facts["path"]: str(places[name]) for name, facts in recorded.items()}

    def moved(text: str) -> str:
        old = next((old for old in moves if f"{text}/".startswith(f"{old}/")), None)
        return text if old is None else moves[old] + text.removeprefix(old)

    sections = {name: map_texts(moved, section) for name, section in config.items() if name != "job"}
    return merged(config | sections, {"job": {"env": map_texts(moved, config["job"]["env"])}})
