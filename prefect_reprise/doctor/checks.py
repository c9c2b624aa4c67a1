"""`reprise doctor`'s checks, in order: config → Prefect → Slurm → a probe job → bucket → W&B."""

from collections.abc import Iterator
from pathlib import Path

from prefect_reprise.doctor import Finding
from prefect_reprise.doctor.probe import probe
from prefect_reprise.doctor.services import check_bucket, check_wandb
from prefect_reprise.doctor.slurm import check_slurm
from prefect_reprise.services.connection import connected
from prefect_reprise.tasks.config.overrides import apply_overrides, parse_override
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.runs.launch import make_resolver, plan_run
from rank_runtime.config.schema import Job, job_of
from rank_runtime.errors import BadInput, RepriseError
from rank_runtime.secrets import redact
from rank_runtime.slurm.cluster import address_facing_nodes


def examine(config: str | None, overrides: list[str], timeout_s: float) -> Iterator[Finding]:
    """Run all checks that apply to the config. `timeout_s` limits the probe job's wait in the queue."""
    site = Site()
    try:
        job, has_reducer, warnings = _job(config, overrides, site)
    except BadInput as error:
        yield Finding("config", "failed", str(error))
        return
    launcher = job.scheduler.launcher_in_effect
    yield Finding("config", "ok", f"{config or 'the defaults'}: launcher {launcher}, on {job.device_type}")
    for warning in warnings:
        problem, _, fix = warning.partition(". ")
        yield Finding("config", "warning", problem, fix or None)
    try:
        with connected() as connection:
            yield Finding("Prefect", "ok", connection.notice or redact(connection.api_url))
    except RepriseError as error:
        yield Finding("Prefect", "failed", str(error))
    if launcher in ("dask", "sbatch"):
        yield from check_slurm(job, site.slurm, has_reducer=has_reducer)
        yield from probe(job, site.slurm, address_facing_nodes(), timeout_s)
    else:
        why = (
            f"the {launcher} launcher queues no jobs"
            if not site.slurm.error
            else "there is none here, so runs stay on this machine"
        )
        yield Finding("Slurm", "skipped", why)
    yield check_bucket(job)
    yield check_wandb(job)


def _job(config: str | None, overrides: list[str], site: Site) -> tuple[Job, bool, list[str]]:
    if config:
        plan = plan_run(Request(config, overrides))
        return plan.job, "reducer" in plan.configs.first, plan.warnings
    anything = {"job": {"scheduler": {"mode": "auto"}}, "script": {"module": "this"}}
    resolver = make_resolver("doctor", site, Path.cwd())
    job = job_of(resolver.resolve(apply_overrides(anything, map(parse_override, overrides))))
    site.check(job, has_reducer=False)
    return job, False, sorted(site.warnings)
