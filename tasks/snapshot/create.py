"""Creating a run folder from a plan: the snapshot of the code, and the records of the launch."""

import os
import platform
import secrets
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from prefect_reprise.tasks import git
from prefect_reprise.tasks.config.inline_secrets import save_inline_secrets
from prefect_reprise.tasks.environments.installed import inspect_environment
from prefect_reprise.tasks.inputs import describe_input, input_links, locate_inputs
from prefect_reprise.tasks.plan import Plan
from prefect_reprise.tasks.runs import new_run_folder, user_name
from prefect_reprise.tasks.snapshot.files import (
    copy_files,
    is_environment_or_run,
    private_file_filter,
    select_files,
    write_archive,
)
from prefect_reprise.tasks.snapshot.private import private_files, readers_of
from prefect_reprise.tasks.snapshot.repository import write_git_directory
from rank_runtime import environment
from rank_runtime.config.elements import Configs
from rank_runtime.config.schema import Job, job_of
from rank_runtime.errors import BadInput
from rank_runtime.fence.earlier import Earlier
from rank_runtime.record import dump, space
from rank_runtime.record.contents import launch_files, name_in_record
from rank_runtime.record.facts import Rerun, RunFacts
from rank_runtime.record.files import (
    FORMAT_VERSION,
    digest_of_file,
    files_under,
    with_version,
    write_atomically,
    write_yaml,
)
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import add_note
from rank_runtime.record.sweep_file import write_sweep
from rank_runtime.record.variables import store_variables
from rank_runtime.s3.store import RUNS_FOLDER, Store, StoreError

_LARGE_SNAPSHOT_MB = 500
_MAX_NAMED = 10


def create_run(plan: Plan, inherit: Callable[[RunFolder], dict[str, Any]] = lambda _run: {}) -> RunFolder:
    """Create the run folder and snapshot the code into it. Nothing is queued yet.

    `inherit` adds the files that the run takes from a parent, and returns more arguments for `write_run_records`.
    """
    job = plan.job
    inputs = locate_inputs(job.inputs, plan.project_dir)
    links = input_links(inputs, plan.start_folder)
    with new_run_folder(Path(job.run_dir), job.timestamp_id) as run:
        for number, warning in enumerate(
            [*plan.warnings, *_single_machine_warnings(plan), *_torchrun_warnings(plan)]
        ):
            add_note(run, f"config-{number}", warning)
        left_out = _paths_left_out(plan, links)
        plan.request.add_files(run)
        names = [] if job.code.live else select_files(plan.tree, job.code, left_out)
        private = [] if job.code.live else _private_files(run, plan, names, left_out)
        names = sorted(set(names).difference(private))
        run.restrict_to(readers_of(plan.tree, names, run.root.stat().st_gid) if not plan.checkout else 0o700)
        external_links = copy_files(plan.tree, names, run.code)
        external_links = {
            name: path for name, path in external_links.items() if _is_data(Path(path), left_out)
        }
        inputs |= {
            os.path.relpath(name, plan.start_folder): Path(path) for name, path in external_links.items()
        }
        secret_variables = _archive(run)
        _warn_if_large(run)
        for name, kept in run.ready_made.items():
            if (plan.tree / name).is_file() and not git.work_tree(plan.tree):
                shutil.copyfile(plan.tree / name, kept)
        facts = git.read_facts(
            plan.tree,
            private_file_filter(plan.tree, job.code, {*left_out, *(plan.tree / name for name in private)}),
        )
        write_atomically(run.git_diff_file, facts.diff)
        defaults: dict[str, Any] = {
            "launch_info": plan.request.launch_info(),
            "runtime_version": FORMAT_VERSION,
        }
        write_run_records(
            run,
            plan.configs,
            git_facts=facts,
            inputs=inputs,
            project_dir=str(plan.project_dir),
            live_root=str(plan.live_root),
            start_folder=plan.start_folder,
            input_links=external_links | links,
            private_links={name: str(plan.tree / name) for name in private},
            secret_variables=secret_variables,
            is_live=job.code.live,
            is_external=plan.request.world is not None,
            **defaults | inherit(run),
        )
    if plan.checkout:
        plan.checkout.cleanup()
    return run


def _private_files(run: RunFolder, plan: Plan, names: list[str], left_out: set[Path]) -> list[str]:
    found = private_files(plan.tree, plan.start_folder, names)
    private = [name for name in found if plan.tree / name not in left_out]
    if named := sorted(set(private).intersection(names)):
        rest = f" and {len(named) - _MAX_NAMED} more" * (len(named) > _MAX_NAMED)
        text = f"These may hold credentials, so they are linked in, and are not stored: {', '.join(named[:_MAX_NAMED])}"
        add_note(run, "private", f"{text}{rest}.")
    return private


def _archive(run: RunFolder) -> list[str]:
    if variables := write_archive(run.code, run.code_archive):
        text = f"The project's files hold a secret. The archive and the diff name ${', $'.join(variables)} instead."
        add_note(run, "secret-in-code", text)
    return variables


def write_run_records(
    run: RunFolder,
    configs: Configs,
    *,
    git_facts: git.GitFacts,
    inputs: dict[str, Path],
    launch_info: dict[str, Any],
    project_dir: str,
    is_external: bool = False,
    **facts: Any,
) -> None:
    """Write the records that complete a run folder whose code is in place. `facts` are further fields of RunFacts."""
    job, indices = job_of(configs.first), list(configs.indices)
    rerun: Rerun | None = facts.get("rerun")
    earlier = Earlier.load(run)
    record = None if rerun and rerun.replay else _record_address(run, job)
    installed = inspect_environment(job.scheduler.environment, Path(facts["live_root"]))
    job_env = {
        "PWD": project_dir,
        **environment.job_variables(),
        "job_local_path": str(run.root),
        "s3": record,
        "commit_id": git_facts.commit,
        "git_branch": git_facts.branch,
        "git_diff": git_facts.diff,
        "python": {"version": platform.python_version(), "executable": sys.executable},
        "packages": environment.packages(),
        "environment": installed.environment.as_record(),
        "inputs": {name: describe_input(path, earlier.hides) for name, path in inputs.items()},
    }
    space.require_space(run)
    if not facts.get("is_live"):
        write_git_directory(run, git_facts, Path(facts["live_root"]))
    write_yaml(run.config_file, configs.first)
    if configs.changes is not None:
        write_sweep(run.sweep_file, configs.changes)
    write_yaml(run.job_env_file, with_version(job_env))
    write_yaml(run.launch_info_file, with_version(launch_info))
    store_variables(run)
    run.restrict_to(run.root.stat().st_mode)
    run.seal(
        RunFacts(
            run_id=run.root.name,
            job_path=job.path,
            created=time.time(),
            user=user_name(),
            launcher="external" if is_external else job.scheduler.launcher_in_effect,
            num_elements=job.scheduler.num_array_jobs,
            subset=indices if len(indices) < job.scheduler.num_array_jobs else None,
            has_reducer="reducer" in configs.first and not (rerun and rerun.leaves_out_reducer),
            record=record,
            root=str(run.root),
            digests={name_in_record(run, path): digest_of_file(path) for path in launch_files(run)},
            commit=git_facts.commit,
            dump_dir=str(run.dump.resolve()) if run.base_config_file.exists() else None,
            job_label=job.timestamp_id and f"{job.timestamp_id}-{secrets.token_hex(3)}",
            has_journals=facts.pop("has_journals", True),
            **facts,
        )
    )
    save_inline_secrets(
        run, [configs, list(os.environ) if run.facts.private_links else run.facts.secret_variables]
    )
    dump.link_to_run(run)


def _single_machine_warnings(plan: Plan) -> list[str]:
    shape = plan.job.scheduler
    text = (
        f"This is a local run, so the {shape.world_size} ranks of {shape.num_nodes} nodes share this machine."
    )
    return [text] if shape.mode == "local" and shape.num_nodes > 1 and not plan.request.world else []


def _torchrun_warnings(plan: Plan) -> list[str]:
    text = (
        "torchrun kills its ranks 30 s after a signal, whether or not they have saved, and USR1 or USR2 kills torchrun "
        "itself. Give it --shutdown-timeout=600 --signals-to-handle=SIGTERM,SIGINT,SIGUSR1,SIGUSR2."
    )
    if not plan.request.world or "TORCHELASTIC_RUN_ID" not in os.environ:
        return []
    options = " ".join(psutil.Process(os.getppid()).cmdline()).replace("_", "-")
    has_time = "--shutdown-timeout" in options or "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in os.environ
    return [] if has_time and "SIGUSR2" in options else [text]


def _paths_left_out(plan: Plan, links: dict[str, str]) -> set[Path]:
    """Return the paths that are not code even if they lie in the project: inputs, outputs and credentials."""
    job = plan.job
    others = [job.run_dir, job.store.credentials, os.environ.get("AWS_SHARED_CREDENTIALS_FILE")]
    others += map(str, plan.request.output_folders())
    return {plan.tree / name for name in links} | {Path(path).resolve() for path in others if path}


def _is_data(target: Path, left_out: set[Path]) -> bool:
    """True if a link's target is an input. On clusters, `runs` and `.venv` are often links to scratch space."""
    return not is_environment_or_run(target) and not any(path.is_relative_to(target) for path in left_out)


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


def _warn_if_large(run: RunFolder) -> None:
    sizes = {path: path.lstat().st_size for path in files_under(run.code)}
    if (size_mb := sum(sizes.values()) // 10**6) >= _LARGE_SNAPSHOT_MB:
        largest = max(sizes, key=sizes.__getitem__).relative_to(run.code)
        advice = "Each job gets a copy. Name data in job.inputs, and the rest in job.code.exclude."
        add_note(run, "large", f"The snapshot has {size_mb} MB, and its largest file is {largest}. {advice}")
