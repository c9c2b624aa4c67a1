"""Everything about a run that is decided before its folder exists."""

import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rank_runtime.errors import BadInput
from rank_runtime.record.binding import job_of
from rank_runtime.record.schema import GitSource, Job
from rank_runtime.record.secrets import redact
from rank_runtime.record.store import read_credentials
from rank_runtime.training.imports import import_roots
from tasks.config.compose import compose
from tasks.config.references import with_secret_values, with_secrets_as_references
from tasks.config.resolve import resolve
from tasks.config.site import Site, absolute
from tasks.config.targets import check_target_keys, check_target_modules
from tasks.launchers.batch_script import check_options
from tasks.snapshot import git
from tasks.snapshot.inputs import locate_inputs


@dataclass(frozen=True)
class Plan:
    config: dict[str, Any]
    launch_info: dict[str, Any]
    project_dir: Path
    live_root: Path
    source: GitSource | None
    """`job.code.git` with its login, which the config must not hold."""
    checkout: tempfile.TemporaryDirectory[str] | None = None
    """With `job.code.git`, the tree to snapshot in place of the live one."""

    @property
    def job(self) -> Job:
        return job_of(self.config)

    @property
    def tree(self) -> Path:
        return Path(self.checkout.name).resolve() if self.checkout else self.live_root

    @property
    def start_folder(self) -> str:
        is_inside = self.project_dir.is_relative_to(self.live_root)
        return str(self.project_dir.relative_to(self.live_root)) if is_inside else "."


@dataclass(frozen=True)
class Request:
    """What the user asked for, on the command line or in a deployment's parameters."""

    config: str
    overrides: Sequence[str] = ()
    project_dir: str | None = None
    tags: Sequence[str] = ()

    @property
    def project(self) -> Path:
        return Path(self.project_dir or ".").expanduser().resolve()

    def launch_info(self) -> dict[str, Any]:
        overrides = [redact(with_secrets_as_references(override)) for override in self.overrides]
        tags = ["--tags", *self.tags] if self.tags else []
        command = shlex.join(["reprise", "run", self.config, *overrides, *tags])
        return {"cmd": command, "args_cfg_path": self.config, "args_override": overrides}


def draft_plan(request: Request, site: Site) -> Plan:
    """Only resolves: it writes nothing, and needs neither a cluster nor the user's code."""
    if not request.project.is_dir():
        raise BadInput(f"project_dir={request.project_dir}: there is no such folder.")
    canonical, source = _resolve(absolute(request.config, request.project), request, site)
    named_root = job_of(canonical).code.root
    root = absolute(named_root, request.project).resolve() if named_root else git.work_tree(request.project)
    if root and not root.is_dir():
        raise BadInput(f"job.code.root={named_root}: there is no folder {root}.")
    return Plan(canonical, request.launch_info(), request.project, root or request.project, source)


def make_plan(request: Request) -> Plan:
    site = Site()
    plan = draft_plan(request, site)
    if plan.source:
        plan = _from_fresh_checkout(plan, plan.source, request, site)
    job = plan.job
    site.check(job, has_reducer="reducer" in plan.config)
    read_credentials(job.store.credentials)
    locate_inputs(job.inputs, plan.project_dir)
    _check_run_dir(Path(job.run_dir))
    # Setup lines and containers give the ranks packages that cannot be seen from here.
    shapes = (job.scheduler, job.scheduler.for_reducer())
    if not any(shape.rank_prefix or (shape.slurm.setup and shape.mode == "slurm") for shape in shapes):
        check_target_modules(plan.config, import_roots(plan.tree, plan.start_folder))
    return plan


def _resolve(path: Path, request: Request, site: Site) -> tuple[dict[str, Any], GitSource | None]:
    sources = []

    def settle(job: Job) -> Job:
        sources.append(job.code.git)
        return site.settle(job.model_copy(update={"tags": [*job.tags, *request.tags]}), request.project)

    canonical = resolve(compose(path, request.overrides), path.stem, settle)
    check_target_keys(canonical)
    check_options(job_of(canonical))
    return canonical, sources[0]


def _from_fresh_checkout(plan: Plan, source: GitSource, request: Request, site: Site) -> Plan:
    plan = replace(plan, checkout=tempfile.TemporaryDirectory(prefix="reprise-checkout-"))
    git.check_out(with_secret_values(source.url), source.ref, plan.tree, relative_to=plan.project_dir)
    # New code may need its new config.
    config = absolute(request.config, plan.project_dir)
    if (
        config.is_relative_to(plan.live_root)
        and (fresh := plan.tree / config.relative_to(plan.live_root)).is_file()
    ):
        canonical, _ = _resolve(fresh, request, site)
        canonical["job"]["code"]["git"] = plan.config["job"]["code"]["git"]
        return replace(plan, config=canonical)
    return plan


def _check_run_dir(run_dir: Path) -> None:
    if any(re.fullmatch(r"tmp\w{8}prefect", part) for part in run_dir.parts):
        raise BadInput(
            f"job.run_dir={run_dir} lies in a folder that the Prefect worker deletes after the flow run. "
            "Set job.run_dir to an absolute path."
        )
