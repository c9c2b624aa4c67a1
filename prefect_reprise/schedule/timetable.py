"""Which flows a project's prefect.yaml schedules, and when."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from prefect_reprise.tasks.config.request import Request, Trigger
from prefect_reprise.tasks.config.yaml_files import parse_yaml, read_text
from rank_runtime.config.trees import strings_in
from rank_runtime.errors import BadInput

_FLOWS = {"prefect_reprise.train": "train", "prefect_reprise.reproduce": "reproduce"}


@dataclass(frozen=True)
class Schedule:
    """One cron schedule of one deployment."""

    flow: str
    name: str
    """As in `train/nightly`."""
    parameters: dict[str, Any]
    cron: str
    timezone: str

    def next_after(self, time: float) -> float:
        start = datetime.fromtimestamp(time, UTC).astimezone(ZoneInfo(self.timezone))
        return next(CronSim(self.cron, start)).timestamp()

    def request(self, project: Path) -> Request:
        return Request.from_parameters(
            self.parameters,
            project_dir=str(project / Path(self.parameters.get("project_dir") or ".").expanduser()),
            trigger=Trigger(self.name.partition("/")[2], is_scheduled=True, parameters=self.parameters),
        )


def read_schedules(project: Path) -> list[Schedule]:
    """Return the active schedules, or raise BadInput if there is one that only Prefect could keep."""
    path = project / "prefect.yaml"
    content = parse_yaml(read_text(path), path)
    try:
        schedules = [
            each for deployment in content.get("deployments") or [] for each in _schedules_of(deployment)
        ]
        for each in schedules:
            each.next_after(0)
    except (BadInput, CronSimError, ZoneInfoNotFoundError, ValueError) as error:
        raise BadInput(f"{path}: {error}") from None
    except (AttributeError, KeyError, TypeError, StopIteration):
        raise BadInput(
            f"{path}: each deployment needs a name, an entrypoint, and schedules that come due."
        ) from None
    return schedules


def _schedules_of(deployment: dict[str, Any]) -> list[Schedule]:
    listed = deployment.get("schedules") or filter(None, [deployment.get("schedule")])
    active = [each for each in listed if each.get("active", True) and not deployment.get("paused")]
    if not active:
        return []
    flow = _FLOWS.get(deployment["entrypoint"])
    needs_prefect = any("{{" in text for text in strings_in(deployment.get("parameters"))) or any(
        "cron" not in each for each in active
    )
    if not flow or needs_prefect:
        raise BadInput(
            f"only Prefect can keep the schedule of {deployment['name']}. Slurm takes `cron` schedules of "
            f"{' and '.join(_FLOWS)}, with no templates in their parameters."
        )
    return [
        Schedule(
            flow,
            f"{flow}/{deployment['name']}",
            (deployment.get("parameters") or {}) | (each.get("parameters") or {}),
            each["cron"],
            each.get("timezone") or "UTC",
        )
        for each in active
    ]
