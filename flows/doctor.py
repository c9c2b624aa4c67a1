"""config → Prefect → Slurm → a probe job → bucket → W&B"""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from prefect.settings import get_current_settings

from flows.services.connection import connected
from rank_runtime.errors import BadInput, RepriseError
from rank_runtime.record.binding import job_of
from rank_runtime.record.schema import Job
from rank_runtime.record.secrets import redact
from tasks.config.overrides import apply_overrides, parse_override
from tasks.config.request import Request
from tasks.config.resolve import Resolver
from tasks.config.site import Site
from tasks.doctor.finding import Finding
from tasks.doctor.probe import probe
from tasks.doctor.services import check_bucket, check_wandb
from tasks.doctor.slurm import check_slurm
from tasks.launchers.relay import address_facing_nodes, url_for_nodes
from tasks.plan import make_plan


def examine(config: str | None, overrides: list[str], patience_s: float) -> Iterator[Finding]:
    site = Site()
    try:
        job, has_reducer = _job(config, overrides, site)
    except BadInput as error:
        yield Finding("config", "failed", str(error))
        return
    launcher = job.scheduler.launcher_in_effect
    yield Finding("config", "ok", f"{config or 'the defaults'}: launcher {launcher}, on {job.device_type}")
    with ExitStack() as stack:
        connection = None
        try:
            connection = stack.enter_context(connected())
            yield Finding("Prefect", "ok", connection.notice or redact(connection.api_url))
        except RepriseError as error:
            yield Finding("Prefect", "failed", str(error))
        if launcher in ("dask", "sbatch"):
            yield from check_slurm(job, site, has_reducer=has_reducer)
            host, api_url = address_facing_nodes(), None
            if connection and launcher == "dask":
                api_url = stack.enter_context(url_for_nodes(get_current_settings().api, host))
            yield from probe(job, site, host, api_url, patience_s)
        else:
            why = f"the {launcher} launcher queues no jobs" if site.partitions else "it does not answer here"
            yield Finding("Slurm", "skipped", why)
    yield check_bucket(job)
    yield check_wandb(job)


def _job(config: str | None, overrides: list[str], site: Site) -> tuple[Job, bool]:
    if config:
        plan = make_plan(Request(config, overrides))
        return plan.job, "reducer" in plan.configs.first
    anything = {"job": {"scheduler": {"mode": "auto"}}, "script": {"module": "this"}}
    resolver = Resolver("doctor", lambda job: site.settle(job, Path.cwd()))
    job = job_of(resolver.resolve(apply_overrides(anything, map(parse_override, overrides))))
    site.check(job, has_reducer=False)
    return job, False
