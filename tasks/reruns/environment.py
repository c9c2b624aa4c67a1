"""Giving a run that is made from a record the environment of that record."""

from pathlib import Path

from prefect_reprise.tasks.environments.description import Environment
from prefect_reprise.tasks.environments.rebuild import Project, Rebuilt, rebuild
from prefect_reprise.tasks.reruns.records import Record
from rank_runtime.config.elements import Configs
from rank_runtime.config.schema import job_of
from rank_runtime.config.trees import merged


def rebuild_environment(record: Record, wanted: Environment | None = None) -> Rebuilt:
    """Build the record's environment, or `wanted` for the record's code. Raise Unverifiable if uv cannot."""
    run, scheduler = record.folder, job_of(record.folder.config).scheduler
    project = Project(Path(run.facts.live_root), run.code_archive, record.unpack_code)
    rebuilt = rebuild(wanted or Environment.of_run(run), project, scheduler.environment)
    if folder := scheduler.reducer.get("environment"):
        rebuilt.shortfalls.append(
            f"The reducer has its own environment, {folder}, which is used as it is today."
        )
    return rebuilt


def in_environment(configs: Configs, rebuilt: Rebuilt) -> Configs:
    """Return the configs with their ranks in that environment."""
    return configs.mapped(
        lambda config: merged(config, {"job": {"scheduler": {"environment": rebuilt.folder}}})
    )
