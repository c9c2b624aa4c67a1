"""What the plans of all runs that are made from another share: opening its record, and taking its code."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.config.inline_secrets import load_inline_secrets, secret_variables_in
from prefect_reprise.tasks.config.overrides import apply_overrides, parse_override
from prefect_reprise.tasks.config.references import redact_argument
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.config.site_file import site_credentials, site_value
from prefect_reprise.tasks.control import refuse_evaluations
from prefect_reprise.tasks.records import Record, is_address, open_record
from prefect_reprise.tasks.runs.code import RecordedCode
from prefect_reprise.tasks.runs.launch import make_resolver
from prefect_reprise.tasks.runs.plan import Lineage, RunPlan, StartFrom, new_folder
from prefect_reprise.tasks.schedulers.batch_script import check_options
from rank_runtime.config.elements import Configs
from rank_runtime.config.paths import absolute, remap_config_paths
from rank_runtime.config.schema import Job, job_of
from rank_runtime.config.trees import merged
from rank_runtime.errors import BadInput, RepriseError, Unverifiable
from rank_runtime.record.checkpoints import CheckpointFolder
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder


@dataclass(frozen=True)
class Origin:
    """The run that a new one is made from, and the user's overrides for the new one."""

    name: str
    """A run folder, a run id, or an s3:// address."""
    overrides: Sequence[str] = ()
    credentials: str | None = None
    project_dir: str | None = None

    @property
    def project(self) -> Path:
        """The folder at which relative paths start."""
        return Path(self.project_dir or ".").resolve()

    def name_of(self, record: Record) -> str:
        """The name under which the new run finds the old one again, from any folder."""
        return self.name if is_address(self.name) else str(record.folder.root)

    def _override_value(self, key: str) -> Any:
        values = [each.value for each in map(parse_override, self.overrides) if each.key == key]
        return values[-1] if values else None

    def open(self, wanted: Callable[[str], bool], *, rebuilds: bool = False) -> tuple[Record, Configs]:
        """Return the old run's record and the new run's configs.

        From S3, only the files whose names pass `wanted` are fetched. If the caller `rebuilds` the environment,
        the configs name none, since the recorded folder may be gone.
        """
        named = self._override_value("job.store.credentials") or self.credentials
        named = named or (site_credentials() if is_address(self.name) else None)
        credentials = named and str(absolute(named, self.project))
        run_dir = absolute(
            str(self._override_value("job.run_dir") or site_value("run_dir") or "runs"), self.project
        )
        record = open_record(self.name, run_dir, credentials, wanted)
        refuse_evaluations(record.folder)
        if record.folder.facts.is_live:
            raise Unverifiable(f"{self.name} ran the live tree, so the record does not hold its code.")
        load_inline_secrets(record.folder)
        for variable in secret_variables_in(record.folder.configs) - os.environ.keys():
            raise BadInput(f"{self.name} needs a secret that its record does not hold. Set {variable}.")
        job: dict[str, Any] = {"run_dir": str(run_dir if record.scratch else record.folder.root.parent)}
        if credentials or record.scratch:
            job["store"] = {"credentials": credentials}
        if rebuilds:
            job["scheduler"] = {"environment": None}
        return record, self.resolve_configs(record.folder.configs, job | {"timestamp_id": None})

    def resolve_configs(self, recorded: Configs, job_changes: dict[str, Any]) -> Configs:
        """Return stored configs with the changes to `job` and the overrides, checked as a new run's are."""
        site, overrides = Site(), [parse_override(text) for text in self.overrides]
        resolver = make_resolver(recorded.first["job"]["run_name"], site, self.project)
        configs = recorded.mapped(
            lambda each: resolver.resolve(apply_overrides(merged(each, {"job": job_changes}), overrides))
        )
        check_options(job_of(configs.first))
        site.check(job_of(configs.first), has_reducer="reducer" in configs.first)
        return configs

    def command(self, verb: str, options: Sequence[str] = ()) -> str:
        """Return the `reprise` command line to record for the new run, without secrets."""
        overrides = map(redact_argument, self.overrides)
        return shlex.join(["reprise", verb, self.name, *overrides, *options])


def find_inputs(record: Record, job: Job, origin: Origin, missing: type[RepriseError]) -> dict[str, Path]:
    """Return the current path of each recorded input, by its name. Raise `missing` if one is gone.

    An override of `job.inputs` gives their new paths, in the recorded order.
    """
    recorded = {name: Path(facts["path"]) for name, facts in record.inputs.items()}
    if job.inputs != job_of(record.folder.config).inputs:
        if len(job.inputs) != len(recorded):
            raise BadInput(
                f"job.inputs={job.inputs}: give one place for each of {list(recorded)}, in that order."
            )
        paths = {
            name: absolute(path, origin.project) for name, path in zip(recorded, job.inputs, strict=True)
        }
    else:
        local = {name: absolute(name, origin.project) for name in recorded}
        paths = {
            name: path if path.exists() or not local[name].exists() else local[name]
            for name, path in recorded.items()
        }
    for name, path in paths.items():
        if not path.exists():
            raise missing(
                f"The input {name} is no longer at {path}. Name its new place with job.inputs=[...]."
            )
    return paths


def plan_like(
    record: Record, configs: Configs, inputs: dict[str, Path], command: str, folder: RunFolder | None = None
) -> RunPlan:
    """Return the plan of a run that has the record's code, starts where it did, and behaves as its format did."""
    source, run, moves = record.folder, folder or new_folder(configs), moved_inputs(record, inputs)
    forked_from = (
        (source.checkpoints(each).of_parent, run.checkpoints(each).of_parent) for each in source.elements
    )
    added = origins_of(source)
    return RunPlan(
        folder=run,
        code=RecordedCode(record),
        configs=configs.mapped(lambda config: remap_config_paths(config, moves)),
        launch_info=read_yaml(source.launch_info_file)
        | {"cmd": command}
        | ({"added": added} if added else {}),
        inputs=inputs,
        start_from=StartFrom(
            records=[record],
            links=[(old, new) for old, new in forked_from if (old / CheckpointFolder.MANIFEST).exists()],
            copies=[(source.base_config_file, run.base_config_file)]
            if source.base_config_file.exists()
            else [],
        ),
        lineage=Lineage(fork=source.facts.fork, runtime_version=source.facts.runtime_version),
    )


def origins_of(run: RunFolder) -> dict[int, tuple[int, list[str]]]:
    """Return, for each element that `reprise add` has made, the launched element and the overrides that give it."""
    inherited: dict[int, Any] = read_yaml(run.launch_info_file).get("added", {})
    return inherited | run.additions.read("origins")


def moved_inputs(record: Record, inputs: dict[str, Path]) -> dict[str, str]:
    """Return the new path of each input that has moved, by its old path.

    The config may name an input by its absolute path, which must then be rewritten.
    """
    return {
        facts["path"]: str(inputs[name])
        for name, facts in record.inputs.items()
        if facts["path"] != str(inputs[name])
    }


def check_has_step(element: int, step: int, steps: list[int]) -> None:
    if step not in steps:
        raise BadInput(
            f"--from-step {step}: element {element} has checkpoints at {steps or 'no step'}. "
            "Name one of them; job.recovery.keep says how many a run keeps."
        )


def check_takes_its_folder(name: str, record: Record, configs: Configs) -> None:
    """Refuse a script for stool that cannot be told to write elsewhere than it did."""
    if record.folder.facts.dump_dir and not any(
        "dump_dir=" in str(each) for each in configs.first["script"]["args"]
    ):
        raise Unverifiable(
            f"The script of {name} takes its folder from its config, so a rerun would write into the "
            "original. Launch with script_args=config,dump_dir to make a run that can be checked."
        )
