"""`$REPRISE_HOME/site.yaml`: the `job` keys that all of a user's projects share. It is the lowest layer of a config."""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from prefect_reprise.tasks.config.compose import first_line
from prefect_reprise.tasks.config.layers import read_layer
from prefect_reprise.tasks.config.validation import job_defaults, validate_job
from prefect_reprise.tasks.find import reprise_home
from rank_runtime.config.paths import absolute
from rank_runtime.config.trees import has_interpolation, merged
from rank_runtime.errors import BadInput


def site_file() -> Path:
    return reprise_home() / "site.yaml"


def read_site_layer() -> dict[str, Any]:
    """Return the file's `job` section, or its keys if it has no such heading. Errors name the file."""
    if not site_file().exists():
        return {}
    layer = read_layer(site_file())
    job = layer.pop("job") if "job" in layer else layer
    try:
        if not isinstance(job, dict) or (layer and job is not layer):
            raise BadInput("It holds only `job` and its keys, such as job.scheduler.slurm.account.")
        validate_job(merged(job_defaults("any"), _without_interpolations(job)))
    except BadInput as error:
        raise BadInput(f"{site_file()}: {error}") from None
    return job


def _without_interpolations(section: dict[str, Any]) -> dict[str, Any]:
    """Those are checked later, with the config whose keys they may read."""
    return {
        key: _without_interpolations(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if isinstance(value, dict) or not has_interpolation(value)
    }


def site_value(key: str) -> Any:
    """Return one key of the file's `job`, or None. It serves the commands that have no config to merge it into."""
    try:
        return OmegaConf.select(OmegaConf.create({"job": read_site_layer()}), f"job.{key}")
    except OmegaConfBaseException as error:
        raise BadInput(f"{site_file()}: job.{key}: {first_line(error)}.") from None


def site_credentials() -> str | None:
    named = site_value("store.credentials")
    return named and str(absolute(named, Path.cwd()))
