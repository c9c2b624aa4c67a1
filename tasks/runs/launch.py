"""The plan of a new run: the user's request resolved into configs, and checked against the site."""

import os
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import psutil

from prefect_reprise.tasks import git
from prefect_reprise.tasks.compat import fairchem
from prefect_reprise.tasks.compat.mpi_launcher import experiment_targets
from prefect_reprise.tasks.config.references import reveal_secret_values
from prefect_reprise.tasks.config.request import Request, read_configs
from prefect_reprise.tasks.config.resolve import Resolver
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.config.targets import check_target_modules, hydra_targets
from prefect_reprise.tasks.inputs import locate_inputs
from prefect_reprise.tasks.runs.code import ProjectCode
from prefect_reprise.tasks.runs.plan import RunPlan, new_folder
from prefect_reprise.tasks.schedulers.batch_script import check_options
from rank_runtime.config.elements import Configs
from rank_runtime.config.paths import absolute
from rank_runtime.config.schema import Job, job_of
from rank_runtime.config.trees import dotted
from rank_runtime.errors import BadInput
from rank_runtime.hooks.imports import import_roots
from rank_runtime.record.evaluations import config_of_evaluation
from rank_runtime.s3.store import read_credentials

_CODE_KEYS = ("_target_", "file", "module")


def draft_plan(request: Request, site: Site) -> RunPlan:
    """Resolve the configs, as a dry run needs. It writes nothing, and needs neither a cluster nor the user's code."""
    if not request.project.is_dir():
        raise BadInput(f"project_dir={request.project_dir}: there is no such folder.")
    resolver = make_resolver(request.default_name, site, request.project)
    configs, warnings = read_configs(request, lambda name: absolute(name, request.project), resolver)
    job = job_of(configs.first)
    check_options(job)
    if job.code.live and job.code.git:
        raise BadInput("job.code.live runs this tree, and job.code.git another. Keep one.")
    return RunPlan(
        folder=new_folder(configs),
        code=ProjectCode.of(request, job, resolver.git_source),
        configs=configs,
        launch_info=request.launch_info(),
        warnings=[*warnings, *sorted(site.warnings), *_activation_warnings(job)],
        is_external=request.world is not None,
    )


def _activation_warnings(job: Job) -> list[str]:
    """Warn of a setup line that seems to choose the ranks' Python, which it does not."""
    shape = job.scheduler
    return [
        f"The setup line `{line}` does not change the ranks' Python, which is {sys.executable}. "
        "To use another environment, name its folder in job.scheduler.environment."
        for line in shape.slurm.setup
        if re.search(r"\bactivate\b|\bworkon\b", line)
        and not (shape.environment or shape.container)
        and not _names_our_environment(line)
    ][:1]


def _names_our_environment(line: str) -> bool:
    return bool(
        re.search(
            rf"{re.escape(sys.prefix)}(/bin/activate|\s|$)|activate {re.escape(Path(sys.prefix).name)}$", line
        )
    )


def plan_run(request: Request) -> RunPlan:
    """Resolve the configs, and check that the run can start here. Raise BadInput if it cannot."""
    site = Site()
    plan = draft_plan(request, site)
    assert isinstance(plan.code, ProjectCode)
    if plan.code.source:
        _read_from_fresh_checkout(plan, plan.code, site)
    job = plan.job
    if not request.world:
        site.check(job, has_reducer="reducer" in plan.configs.first)
    elif "evaluator" in plan.configs.first or job.scheduler.elements_per_job > 1 or job.scheduler.container:
        raise BadInput(
            "An evaluator, a container and elements_per_job need ranks that Reprise itself starts."
        )
    if "evaluator" in plan.configs.first:
        check_options(evaluating := job_of(config_of_evaluation(plan.configs.first)))
        site.check(evaluating, has_reducer=False)
    read_credentials(job.store.credentials)
    plan.inputs = locate_inputs(job.inputs, request.project)
    plan.warnings += [*_single_machine_warnings(plan), *_torchrun_warnings(plan)]
    _check_run_dir(Path(job.run_dir))
    if job.runner_state_path and not Path(job.runner_state_path).exists():
        raise BadInput(f"job.runner_state_path={job.runner_state_path} does not exist.")
    check_code_exists(plan.configs, plan.code)
    return plan


def make_resolver(default_name: str, site: Site, project_dir: Path) -> Resolver:
    """Return a resolver for the configs of one run on `site`. It accepts fairchem's keys as well as ours."""
    return Resolver(
        default_name,
        complete_job=lambda job: site.complete_job(job, project_dir),
        translate_job=fairchem.translate_job,
        job_aliases=fairchem.job_aliases,
    )


def check_code_exists(configs: Configs, project: ProjectCode) -> None:
    """Raise BadInput if the config names a script or a module that the project lacks."""
    # Setup lines and containers give the ranks packages that cannot be seen from here.
    scheduler = job_of(configs.first).scheduler
    for shape in (scheduler, scheduler.for_reducer(), scheduler.for_evaluator()):
        if (
            shape.rank_prefix
            or shape.environment
            or shape.container
            or (shape.slurm.setup and shape.mode == "slurm")
        ):
            return
    # A sweep may have thousands of elements, so only those that name other code than the first are checked.
    changes = configs.changes or {}
    with_other_code = [
        index
        for index, each in changes.items()
        if any(key.endswith(_CODE_KEYS) or value in _CODE_KEYS for key, value in dotted(each))
    ]
    for config in [configs.first, *map(configs.of, with_other_code)]:
        targets = experiment_targets(config) or hydra_targets(config)
        check_target_modules(config, targets, roots := import_roots(project.tree, project.start_folder))
        if "script" in config.get("evaluator", {}):
            check_target_modules(config_of_evaluation(config), {}, roots)


def _read_from_fresh_checkout(plan: RunPlan, project: ProjectCode, site: Site) -> None:
    """Clone `job.code.git`, and read the configs again from the clone."""
    assert project.source is not None
    request, (url, ref) = project.request, (project.source.url, project.source.ref)
    plan.code = project = replace(project, checkout=tempfile.TemporaryDirectory(prefix="reprise-checkout-"))
    git.check_out(reveal_secret_values(url), ref, project.tree, relative_to=request.project)
    locate = locate_in_copy(project.tree, project.live_root, request.project)
    configs, warnings = read_configs(
        request, locate, make_resolver(request.default_name, site, request.project)
    )
    configs.first["job"]["code"]["git"] = plan.configs.first["job"]["code"]["git"]
    check_options(job_of(configs.first))
    plan.folder, plan.configs, plan.warnings = (
        new_folder(configs),
        configs,
        [*warnings, *sorted(site.warnings)],
    )


def locate_in_copy(tree: Path, live_root: Path, project_dir: Path) -> Callable[[str], Path]:
    """Return a function that prefers the config files in a copy of the code, which may need its own config."""

    def locate(name: str) -> Path:
        local = absolute(name, project_dir)
        copy = tree / local.relative_to(live_root) if local.is_relative_to(live_root) else local
        return copy if copy.is_file() else local

    return locate


def _check_run_dir(run_dir: Path) -> None:
    if any(re.fullmatch(r"tmp\w{8}prefect", part) for part in run_dir.parts):
        raise BadInput(
            f"job.run_dir={run_dir} lies in a folder that the Prefect worker deletes after the flow run. "
            "Set job.run_dir to an absolute path."
        )


def _single_machine_warnings(plan: RunPlan) -> list[str]:
    shape = plan.job.scheduler
    text = (
        f"This is a local run, so the {shape.world_size} ranks of {shape.num_nodes} nodes share this machine."
    )
    return [text] if shape.mode == "local" and shape.num_nodes > 1 and not plan.is_external else []


def _torchrun_warnings(plan: RunPlan) -> list[str]:
    text = (
        "torchrun kills its ranks 30 s after a signal, whether or not they have saved, and USR1 or USR2 kills torchrun "
        "itself. Give it --shutdown-timeout=600 --signals-to-handle=SIGTERM,SIGINT,SIGUSR1,SIGUSR2."
    )
    if not plan.is_external or "TORCHELASTIC_RUN_ID" not in os.environ:
        return []
    options = " ".join(psutil.Process(os.getppid()).cmdline()).replace("_", "-")
    has_time = "--shutdown-timeout" in options or "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in os.environ
    return [] if has_time and "SIGUSR2" in options else [text]
