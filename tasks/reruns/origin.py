"""The steps that all runs made from another share: opening the old record, finding its inputs, copying its code."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.config.inline_secrets import load_inline_secrets, secret_variables_in
from prefect_reprise.tasks.config.overrides import apply_overrides, parse_override
from prefect_reprise.tasks.config.references import redact_argument
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.config.site_file import site_credentials, site_value
from prefect_reprise.tasks.git import GitFacts
from prefect_reprise.tasks.launch.batch_script import check_options
from prefect_reprise.tasks.plan import make_resolver
from prefect_reprise.tasks.reruns.records import Record, is_address, open_record
from prefect_reprise.tasks.snapshot.create import write_run_records
from prefect_reprise.tasks.snapshot.files import write_archive
from rank_runtime.config.elements import Configs
from rank_runtime.config.paths import absolute, remap_config_paths
from rank_runtime.config.schema import Job, job_of
from rank_runtime.config.trees import merged
from rank_runtime.errors import BadInput, RepriseError, Unverifiable
from rank_runtime.record.files import read_yaml, write_atomically
from rank_runtime.record.folder import CheckpointFolder, RunFolder
from rank_runtime.record.ledger import add_note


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

    def _override_value(self, key: str) -> Any:
        values = [each.value for each in map(parse_override, self.overrides) if each.key == key]
        return values[-1] if values else None

    @contextmanager
    def open(
        self, wanted: Callable[[str], bool], *, rebuilds: bool = False
    ) -> Iterator[tuple[Record, Configs]]:
        """Yield the old run's record and the new run's configs.

        From S3, only the files whose names pass `wanted` are fetched, and they are deleted when the block ends.
        If the caller `rebuilds` the environment, the configs name none, since the recorded folder may be gone.
        """
        named = self._override_value("job.store.credentials") or self.credentials
        named = named or (site_credentials() if is_address(self.name) else None)
        credentials = named and str(absolute(named, self.project))
        run_dir = absolute(
            str(self._override_value("job.run_dir") or site_value("run_dir") or "runs"), self.project
        )
        # A record can be far larger than /tmp, so it is fetched next to where the new run will be.
        scratch_parent = next(folder for folder in (run_dir, *run_dir.parents) if folder.is_dir())
        with tempfile.TemporaryDirectory(
            prefix=".fetching-", dir=scratch_parent if is_address(self.name) else None
        ) as scratch:
            record = open_record(self.name, Path(scratch, "record"), credentials, wanted)
            if record.folder.facts.is_live:
                raise Unverifiable(f"{self.name} ran the live tree, so the record does not hold its code.")
            load_inline_secrets(record.folder)
            for variable in secret_variables_in(record.folder.configs) - os.environ.keys():
                raise BadInput(f"{self.name} needs a secret that its record does not hold. Set {variable}.")
            job_changes: dict[str, Any] = {"run_dir": str(record.folder.root.parent)}
            if is_address(self.name):
                job_changes = {"run_dir": str(run_dir), "store": {"credentials": credentials}}
            elif credentials:
                job_changes["store"] = {"credentials": credentials}
            if rebuilds:
                job_changes["scheduler"] = {"environment": None}
            yield record, self.resolve_configs(record.folder.configs, job_changes | {"timestamp_id": None})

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


def complete_derived_run(
    run: RunFolder,
    record: Record,
    configs: Configs,
    inputs: dict[str, Path],
    command: str,
    *,
    other_code: GitFacts | None = None,
    more_links: Iterable[str] = (),
    runtime_version: int | None = None,
    **lineage: Any,
) -> None:
    """Copy the record's code into a new run folder, and write its records. `lineage` are fields of RunFacts.

    With `other_code`, the folder has its code already. `more_links` are links to inputs that the record lacks.
    """
    source, job_env = record.folder, read_yaml(record.folder.job_env_file)
    run.restrict_to(source.root.stat().st_mode if source.ledger.exists() else 0o700)
    variables = source.facts.secret_variables
    for name in sorted(set(variables) - os.environ.keys()):
        add_note(
            run,
            f"secret-{name}",
            f"The code had a secret that its record does not hold. Set {name} to give it back.",
        )
    if other_code:
        variables = write_archive(run.code, run.code_archive)
        write_atomically(run.git_diff_file, other_code.diff)
    else:
        record.unpack_code(run.code)
    for path in filter(Path.exists, [source.code_archive, source.git_diff_file, source.base_config_file]):
        if not (run.root / path.name).exists():
            shutil.copyfile(path, run.root / path.name)
    # Inductor picks kernels by timing them, and another kernel may sum in another order. So its picks are copied.
    for choice in source.compile_cache.glob("*/*.best_config"):
        write_atomically(run.compile_cache / choice.relative_to(source.compile_cache), choice.read_bytes())
    if source.facts.fork and "fork" not in lineage:
        lineage["fork"] = source.facts.fork
        for element in source.elements:
            if (start := source.checkpoints(element).of_parent / CheckpointFolder.MANIFEST).exists():
                link_checkpoint(start.parent, run.checkpoints(element).of_parent)
    by_link = {
        os.path.normpath(os.path.join(source.facts.start_folder, name)): path for name, path in inputs.items()
    }
    moves = moved_inputs(record, inputs)
    write_run_records(
        run,
        configs.mapped(lambda config: remap_config_paths(config, moves)),
        git_facts=other_code or GitFacts(job_env["commit_id"], job_env["git_branch"], job_env["git_diff"]),
        inputs=inputs,
        launch_info=lineage.pop("launch_info", read_yaml(source.launch_info_file)) | {"cmd": command},
        project_dir=job_env["PWD"],
        live_root=source.facts.live_root,
        start_folder=source.facts.start_folder,
        input_links={link: str(by_link[link]) for link in [*source.facts.input_links, *more_links]},
        private_links=source.facts.private_links,
        secret_variables=variables,
        runtime_version=runtime_version or source.facts.runtime_version,
        **lineage,
    )


def link_checkpoint(source: Path, target: Path) -> None:
    """Give a checkpoint a second name, which costs no space. Its files never change, and outlive either name."""
    try:
        shutil.copytree(source, target, copy_function=os.link)
    except OSError:  # It is on another file system, or is another user's.
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target)


def moved_inputs(record: Record, inputs: dict[str, Path]) -> dict[str, str]:
    """Return the new path of each input that has moved, by its old path.

    The config may name an input by its absolute path, which must then be rewritten.
    """
    return {
        facts["path"]: str(inputs[name])
        for name, facts in record.inputs.items()
        if facts["path"] != str(inputs[name])
    }
