"""`create_run`, which turns any plan into a run folder. Nothing is queued yet."""

import os
import platform
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.config.inline_secrets import save_inline_secrets
from prefect_reprise.tasks.config.interpreters import interpreter_of
from prefect_reprise.tasks.containers import image_digest
from prefect_reprise.tasks.environments.description import Environment, Package
from prefect_reprise.tasks.environments.installed import inspect_environment
from prefect_reprise.tasks.environments.slots import prepare_slots
from prefect_reprise.tasks.find import EVALUATIONS_SUFFIX, add_to_index, user_name
from prefect_reprise.tasks.inputs import describe_input
from prefect_reprise.tasks.runs.code import ProjectCode, Snapshot
from prefect_reprise.tasks.runs.plan import RunPlan, StartFrom
from prefect_reprise.tasks.snapshot.files import write_git_directory
from rank_runtime import environment
from rank_runtime.config.elements import REDUCER
from rank_runtime.config.schema import Job, Shape, job_of
from rank_runtime.errors import BadInput, RepriseError
from rank_runtime.fence.earlier import Earlier
from rank_runtime.fence.owners import Owners
from rank_runtime.fence.walk import make_folders
from rank_runtime.outputs import dump
from rank_runtime.outputs.contents import launch_files, name_in_record
from rank_runtime.outputs.journal import Journal, place_of
from rank_runtime.outputs.variables import store_variables
from rank_runtime.outputs.written import all_outputs
from rank_runtime.record import space
from rank_runtime.record.evaluations import config_of_evaluation
from rank_runtime.record.facts import Part, RunFacts
from rank_runtime.record.files import (
    copy_file,
    digest_of_file,
    files_under,
    link_or_copy,
    with_version,
    write_yaml,
)
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.notes import add_note
from rank_runtime.record.sweeps import write_sweep
from rank_runtime.s3.store import RUNS_FOLDER, Store, StoreError


def create_run(plan: RunPlan) -> RunFolder:
    run, start = plan.folder, plan.start_from
    with _making(run):
        for source in (record.folder for record in start.records):
            run.restrict_to(source.root.stat().st_mode if source.ledger.exists() else 0o700)
        ledger = Ledger(run)
        for number, warning in enumerate(plan.warnings):
            add_note(run, f"config-{number}", warning)
        snapshot = plan.code.write(run, plan.job, plan.inputs)
        _inherit(run, start)
        for entry in plan.entries:
            ledger.add(entry)
        _write_records(plan, snapshot)
        is_whole = not (plan.part.leaves_out_reducer or plan.lineage.is_reduction)
        if "evaluator" in plan.configs.first and is_whole:
            _make_evaluations(run)
        prepare_slots(run)
        if run.all_writes.exists():
            _adopt_outputs(run)
    for record in start.records:
        if record.scratch:
            record.scratch.cleanup()
    add_to_index(run)
    return run


@contextmanager
def _making(run: RunFolder) -> Iterator[None]:
    """Make the folder, and remove it again if the block fails."""
    if run.root.exists():
        raise BadInput(
            f"job.timestamp_id={run.root.name}: {run.root} exists. Use `reprise resume`, or another id."
        )
    try:
        run.make()
    except OSError as error:
        raise BadInput(
            f"job.run_dir={run.root.parent}: {error.strerror}. Name a folder that you can write to."
        ) from None
    try:
        yield
    except BaseException as error:
        shutil.rmtree(run.root, ignore_errors=True)
        if isinstance(error, OSError) and space.is_out_of_space(error):
            raise RepriseError(
                f"{space.describe_no_space(run, error.errno)}. Make room there first."
            ) from None
        raise


def _inherit(run: RunFolder, start: StartFrom) -> None:
    for pairs, take in ((start.links, link_or_copy), (start.copies, copy_file)):
        for source, target in pairs:
            if target.is_relative_to(run.outside):
                make_folders(
                    str(run.outside), f"/{target.parent.relative_to(run.outside)}".removesuffix("/.")
                )
            for file in files_under(source) if source.is_dir() else [source]:
                (new := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                try:
                    take(file, new)
                except FileNotFoundError:  # A parent that still trains deletes its old checkpoints.
                    raise BadInput(
                        f"{source} cannot be taken, since {file.name} has just been deleted."
                    ) from None
    if start.earlier:
        start.earlier.store(run)


def _make_evaluations(run: RunFolder) -> None:
    """Make the run whose elements are the evaluations. It has none yet, and shares the snapshot."""
    inner, facts, config = RunFolder(run.all_evaluations), run.facts, config_of_evaluation(run.config)
    inner.make()
    inner.code.rmdir()
    for shared in (
        run.code,
        run.git,
        run.job_env_file,
        run.launch_info_file,
        run.earlier_file,
        run.variables_file,
    ):
        if shared.exists():
            link = inner.root / shared.relative_to(run.root)
            link.symlink_to(os.path.relpath(shared, link.parent))
    write_yaml(inner.config_file, config)
    own = replace(
        facts, num_elements=0, subset=None, has_reducer=False, rerun=None, fork=None, part=Part(), digests={}
    )
    inner.seal(
        replace(
            own,
            run_id=facts.run_id + EVALUATIONS_SUFFIX,
            job_label=facts.job_label and facts.job_label + EVALUATIONS_SUFFIX,
            launcher=job_of(config).scheduler.launcher_in_effect,
            root=str(inner.root),
            record=None,
            store_address=(address := facts.record or facts.store_address) and f"{address}/{inner.root.name}",
            dump_dir=None,
            evaluates=facts.run_id,
            evaluates_in_fence=facts.is_fenced,
        )
    )


def _adopt_outputs(run: RunFolder) -> None:
    """Give this machine the outside files that inherited journals name, and each element its claim on them."""
    for output in all_outputs(run):
        if output.path != run.root / output.name:
            continue
        if output.element not in (None, REDUCER) and run.is_sweep:
            Owners(run, output.element, Journal(run, output.element)).claim(output.name)
        if (place := place_of(output.name)) and not run.facts.is_fenced and not os.path.lexists(place):
            with suppress(OSError):
                os.makedirs(os.path.dirname(place), exist_ok=True)
                shutil.copy2(output.path, place)


def _write_records(plan: RunPlan, snapshot: Snapshot) -> None:
    run, configs, job, lineage = plan.folder, plan.configs, plan.job, plan.lineage
    record = None if lineage.rerun and lineage.rerun.replay else _record_address(run, job)
    hides = (plan.start_from.earlier or Earlier()).hides
    job_env = {
        "PWD": snapshot.project_dir,
        **environment.job_variables(),
        "job_local_path": str(run.root),
        "s3": record,
        "commit_id": snapshot.git.commit,
        "git_branch": snapshot.git.branch,
        "git_diff": snapshot.git.diff,
        "python": {"version": platform.python_version(), "executable": sys.executable},
        "packages": environment.packages(),
        **_describe_software(job.scheduler, Path(snapshot.live_root)),
        "inputs": {name: describe_input(path, hides) for name, path in snapshot.inputs.items()},
    }
    space.require_space(run)
    is_live = job.code.live and isinstance(plan.code, ProjectCode)
    if not is_live:
        write_git_directory(run, snapshot.git, Path(snapshot.live_root))
    write_yaml(run.config_file, configs.first)
    if configs.changes is not None:
        write_sweep(run.sweep_file, configs.changes)
    write_yaml(run.job_env_file, with_version(job_env))
    write_yaml(run.launch_info_file, with_version(plan.launch_info))
    store_variables(run, plan.start_from.variables)
    run.restrict_to(run.root.stat().st_mode)
    indices = list(configs.indices)
    size = max(job.scheduler.num_array_jobs, indices[-1] + 1)
    run.seal(
        RunFacts(
            run_id=run.root.name,
            job_path=job.path,
            created=time.time(),
            user=user_name(),
            launcher="external" if plan.is_external else job.scheduler.launcher_in_effect,
            num_elements=size,
            subset=indices if len(indices) < size else None,
            has_reducer="reducer" in configs.first and not plan.part.leaves_out_reducer,
            record=record,
            commit=snapshot.git.commit,
            live_root=snapshot.live_root,
            start_folder=snapshot.start_folder,
            input_links=snapshot.input_links,
            private_links=snapshot.private_links,
            secret_variables=snapshot.secret_variables,
            root=str(run.root),
            digests={name_in_record(run, path): digest_of_file(path) for path in launch_files(run)},
            dump_dir=str(run.dump.resolve()) if run.base_config_file.exists() else None,
            is_live=is_live,
            job_label=job.timestamp_id and f"{job.timestamp_id}-{secrets.token_hex(3)}",
            part=plan.part,
            **vars(lineage),
        )
    )
    save_inline_secrets(
        run, [configs, list(os.environ) if snapshot.private_links else snapshot.secret_variables]
    )
    dump.link_to_run(run)


def _describe_software(shape: Shape, project: Path) -> dict[str, Any]:
    if not shape.container:
        return {"environment": inspect_environment(shape.environment, project).environment.as_record()}
    found = interpreter_of(shape)
    packages = {name: Package(version) for name, version in found.packages.items()}
    image = {"image": shape.container.image, "digest": image_digest(shape.container.image)}
    return {"environment": Environment(found.version, packages).as_record(), "container": image}


def _record_address(run: RunFolder, job: Job) -> str | None:
    """Return the S3 address of the run's record. If the record stays local, note why and return None."""
    if not job.store.url:
        add_note(run, "local", "job.store.url is not set, so the record stays local.", is_warning=False)
        return None
    if not (store := Store(job.store.credentials)).has_credentials:
        fix = "Set job.store.credentials, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        add_note(
            run, "local", f"There are no credentials for {job.store.url}, so the record stays local. {fix}"
        )
        return None
    address = f"{job.store.url}/{job.path}/{RUNS_FOLDER}/{run.root.name}"
    with suppress(StoreError):  # A store that is down does not stop a launch.
        if job.timestamp_id and store.digest(f"{address}/{run.facts_file.name}") is not None:
            raise BadInput(
                f"job.timestamp_id={job.timestamp_id}: {address} holds another run. "
                f"Choose another id, or go on with `reprise resume {address}`."
            )
    return address
