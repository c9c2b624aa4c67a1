"""Planning a run: all that is decided and checked before its folder exists."""

import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from prefect_reprise.tasks import git
from prefect_reprise.tasks.compat import fairchem
from prefect_reprise.tasks.compat.mpi_launcher import experiment_targets
from prefect_reprise.tasks.config.references import reveal_secret_values
from prefect_reprise.tasks.config.request import Request, read_configs
from prefect_reprise.tasks.config.resolve import Resolver
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.config.targets import check_target_modules, hydra_targets
from prefect_reprise.tasks.inputs import locate_inputs
from prefect_reprise.tasks.launch.batch_script import check_options
from rank_runtime.config.elements import Configs
from rank_runtime.config.paths import absolute
from rank_runtime.config.schema import GitSource, Job, job_of
from rank_runtime.errors import BadInput
from rank_runtime.s3.store import read_credentials
from rank_runtime.training.imports import import_roots


@dataclass(frozen=True)
class Plan:
    """A run that is ready to be created: its resolved configs, and where its code comes from."""

    configs: Configs
    warnings: list[str]
    request: Request
    live_root: Path
    """The top folder of the user's code, as it is being edited."""
    source: GitSource | None
    """`job.code.git`, with the login that the config must not hold."""
    checkout: tempfile.TemporaryDirectory[str] | None = None
    """The fresh clone of `source`, once it has been made."""

    @property
    def job(self) -> Job:
        """The first element's `job` section."""
        return job_of(self.configs.first)

    @property
    def project_dir(self) -> Path:
        return self.request.project

    @property
    def tree(self) -> Path:
        """The folder to snapshot."""
        return Path(self.checkout.name).resolve() if self.checkout else self.live_root

    @property
    def start_folder(self) -> str:
        """The folder in which ranks start, relative to the top of the snapshot."""
        is_inside = self.project_dir.is_relative_to(self.live_root)
        return str(self.project_dir.relative_to(self.live_root)) if is_inside else "."


def draft_plan(request: Request, site: Site) -> Plan:
    """Resolve the configs, as a dry run needs. It writes nothing, and needs neither a cluster nor the user's code."""
    if not request.project.is_dir():
        raise BadInput(f"project_dir={request.project_dir}: there is no such folder.")
    resolver = make_resolver(request.default_name, site, request.project)
    configs, warnings = read_configs(request, lambda name: absolute(name, request.project), resolver)
    job = job_of(configs.first)
    check_options(job)
    if job.code.live and job.code.git:
        raise BadInput("job.code.live runs this tree, and job.code.git another. Keep one.")
    root = (
        absolute(job.code.root, request.project).resolve()
        if job.code.root
        else git.work_tree(request.project)
    )
    if root and not root.is_dir():
        raise BadInput(f"job.code.root={job.code.root}: there is no folder {root}.")
    return Plan(
        configs,
        [*warnings, *sorted(site.warnings), *_activation_warnings(job)],
        request,
        root or request.project,
        resolver.git_source,
    )


def _activation_warnings(job: Job) -> list[str]:
    """Warn of a setup line that seems to choose the ranks' Python, which it does not."""
    shape = job.scheduler
    return [
        f"The setup line `{line}` does not change the ranks' Python, which is {sys.executable}. "
        "To use another environment, name its folder in job.scheduler.environment."
        for line in shape.slurm.setup
        if re.search(r"\bactivate\b|\bworkon\b", line)
        and not shape.environment
        and not _names_our_environment(line)
    ][:1]


def _names_our_environment(line: str) -> bool:
    return bool(
        re.search(
            rf"{re.escape(sys.prefix)}(/bin/activate|\s|$)|activate {re.escape(Path(sys.prefix).name)}$", line
        )
    )


def make_plan(request: Request) -> Plan:
    """Resolve the configs, and check that the run can start here. Raise BadInput if it cannot."""
    site = Site()
    plan = draft_plan(request, site)
    if plan.source:
        plan = _from_fresh_checkout(plan, plan.source, request, site)
    job = plan.job
    if not request.world:
        site.check(job, has_reducer="reducer" in plan.configs.first)
    read_credentials(job.store.credentials)
    locate_inputs(job.inputs, plan.project_dir)
    _check_run_dir(Path(job.run_dir))
    if job.runner_state_path and not Path(job.runner_state_path).exists():
        raise BadInput(f"job.runner_state_path={job.runner_state_path} does not exist.")
    check_code_exists(plan)
    return plan


def make_resolver(default_name: str, site: Site, project_dir: Path) -> Resolver:
    """Return a resolver for the configs of one run on `site`. It accepts fairchem's keys as well as ours."""
    return Resolver(
        default_name,
        complete_job=lambda job: site.complete_job(job, project_dir),
        translate_job=fairchem.translate_job,
        job_aliases=fairchem.job_aliases,
    )


def check_code_exists(plan: Plan) -> None:
    """Raise BadInput if the config names a script or a module that the project lacks."""
    # Setup lines and containers give the ranks packages that cannot be seen from here.
    scheduler = plan.job.scheduler
    for shape in (scheduler, scheduler.for_reducer()):
        if shape.rank_prefix or shape.environment or (shape.slurm.setup and shape.mode == "slurm"):
            return
    # A sweep may have thousands of elements, so only those that name other code than the first are checked.
    changes = plan.configs.changes or {}
    with_other_code = [
        index for index in changes if re.search("'(_target_|file|module)'", repr(changes[index]))
    ]
    for config in [plan.configs.first, *map(plan.configs.of, with_other_code)]:
        targets = experiment_targets(config) or hydra_targets(config)
        check_target_modules(config, targets, import_roots(plan.tree, plan.start_folder))


def _from_fresh_checkout(plan: Plan, source: GitSource, request: Request, site: Site) -> Plan:
    """Clone `job.code.git`, and read the configs again from the clone."""
    plan = replace(plan, checkout=tempfile.TemporaryDirectory(prefix="reprise-checkout-"))
    git.check_out(reveal_secret_values(source.url), source.ref, plan.tree, relative_to=plan.project_dir)
    locate = locate_in_copy(plan.tree, plan.live_root, plan.project_dir)
    configs, warnings = read_configs(
        request, locate, make_resolver(request.default_name, site, request.project)
    )
    configs.first["job"]["code"]["git"] = plan.configs.first["job"]["code"]["git"]
    check_options(job_of(configs.first))
    return replace(plan, configs=configs, warnings=[*warnings, *sorted(site.warnings)])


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
