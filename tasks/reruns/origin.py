"""What reruns and continuations share: the record that they start from, its inputs, and its code."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.config.overrides import apply_overrides, parse_override
from prefect_reprise.tasks.config.references import redact_argument
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.config.typed_secrets import load_typed_secrets, secret_variables_in
from prefect_reprise.tasks.git import GitFacts
from prefect_reprise.tasks.launch.batch_script import check_options
from prefect_reprise.tasks.plan import make_resolver
from prefect_reprise.tasks.reruns.records import Record, is_address, open_record
from prefect_reprise.tasks.snapshot.create import seal_run
from rank_runtime.config.elements import Configs
from rank_runtime.config.paths import absolute, remap_config_paths
from rank_runtime.config.schema import Job, job_of
from rank_runtime.config.trees import merged
from rank_runtime.errors import BadInput, RepriseError, Unverifiable
from rank_runtime.record.files import read_yaml, write_atomically
from rank_runtime.record.folder import RunFolder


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
            if record.folder.facts.is_live:
                raise Unverifiable(f"{self.name} ran the live tree, so the record does not hold its code.")
            load_typed_secrets(record.folder)
            for variable in secret_variables_in(record.folder.configs) - os.environ.keys():
                raise BadInput(f"{self.name} needs a secret that its record does not hold. Set {variable}.")
            place: dict[str, Any] = {"run_dir": str(record.folder.root.parent)}
            if is_address(self.name):
                place = {"run_dir": str(run_dir), "store": {"credentials": credentials}}
            elif credentials:
                place["store"] = {"credentials": credentials}
            yield record, self._configs(record.folder.configs, place | {"timestamp_id": None})

    def _configs(self, recorded: Configs, place: dict[str, Any]) -> Configs:
        site, overrides = Site(), [parse_override(text) for text in self.overrides]
        resolver = make_resolver(recorded.first["job"]["run_name"], site, self.here)
        configs = recorded.mapped(
            lambda each: resolver.resolve(apply_overrides(merged(each, {"job": place}), overrides))
        )
        check_options(job_of(configs.first))
        site.check(job_of(configs.first), has_reducer="reducer" in configs.first)
        return configs

    def command(self, verb: str, options: Sequence[str] = ()) -> str:
        overrides = map(redact_argument, self.overrides)
        return shlex.join(["reprise", verb, self.name, *overrides, *options])


def find_inputs(record: Record, job: Job, origin: Origin, missing: type[RepriseError]) -> dict[str, Path]:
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


def seal_derived_run(
    run: RunFolder,
    record: Record,
    configs: Configs,
    inputs: dict[str, Path],
    command: str,
    **lineage: Any,
) -> None:
    source, job_env = record.folder, read_yaml(record.folder.job_env_file)
    record.unpack_code(run.code)
    for path in filter(Path.exists, [source.code_archive, source.git_diff_file, source.base_config_file]):
        shutil.copyfile(path, run.root / path.name)
    # Inductor picks kernels by timing them, and another pick may sum in another order.
    for choice in source.compile_cache.glob("*/*.best_config"):
        write_atomically(run.compile_cache / choice.relative_to(source.compile_cache), choice.read_bytes())
    by_place = {
        os.path.normpath(os.path.join(source.facts.start_folder, name)): path for name, path in inputs.items()
    }
    moves = moves_of(record, inputs)
    seal_run(
        run,
        configs.mapped(lambda config: remap_config_paths(config, moves)),
        git_facts=GitFacts(job_env["commit_id"], job_env["git_branch"], job_env["git_diff"]),
        inputs=inputs,
        launch_info=read_yaml(source.launch_info_file) | {"cmd": command},
        project_dir=job_env["PWD"],
        live_root=source.facts.live_root,
        start_folder=source.facts.start_folder,
        input_links={place: str(by_place[place]) for place in source.facts.input_links},
        runtime_version=source.facts.runtime_version,
        **lineage,
    )


def moves_of(record: Record, inputs: dict[str, Path]) -> dict[str, str]:
    """A relative input is linked in where it was. An absolute one is named in the config, which must follow it."""
    recorded = read_yaml(record.folder.job_env_file)["inputs"]
    return {
        facts["path"]: str(inputs[name])
        for name, facts in recorded.items()
        if facts["path"] != str(inputs[name])
    }
