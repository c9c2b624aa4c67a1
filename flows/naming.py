"""A flow run's name, tags and parameters, by which people find it in the UI."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import coolname
from coolname.loader import load_config
from prefect import get_client
from prefect.context import FlowRunContext

from prefect_reprise.flows import artifacts
from prefect_reprise.flows.server import SERVER_ERRORS
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.find import find_run
from prefect_reprise.tasks.runs.launch import draft_plan
from rank_runtime.errors import RepriseError

_GIVEN_NAME_LABEL = "reprise.given_name"


def _flow_run() -> Any:
    context: Any = FlowRunContext.get()
    return context.flow_run


def identify(name: str, tags: Iterable[str] = ()) -> None:
    """Let the flow run be found by `name` and by these tags. A name that the user has given it stays in front."""
    flow_run = _flow_run()
    with artifacts.warn_on_error("The run's name and tags"), get_client(sync_client=True) as client:
        given = flow_run.labels.get(_GIVEN_NAME_LABEL, "" if _is_generated(flow_run.name) else flow_run.name)
        client.update_flow_run_labels(flow_run.id, {_GIVEN_NAME_LABEL: given})
        flow_run.labels[_GIVEN_NAME_LABEL], flow_run.tags = (
            given,
            list(dict.fromkeys([*flow_run.tags, *tags])),
        )
        client.update_flow_run(flow_run.id, name=f"{given} ({name})" if given else name, tags=flow_run.tags)


def identify_refused(request: Request, run: str | None = None) -> None:
    """For a flow run that never gets a folder. It goes by the run that it was given, or else by its job."""
    name, tags = run or request.config, list(request.tags)
    with suppress(RepriseError):
        if run:
            found = find_run(run)
            name, tags = f"{found.facts.job_path} {found.facts.run_id}", found.configs.shared_tags()
        else:  # It may be only the overrides that are wrong.
            job = draft_plan(Request(request.config, project_dir=request.project_dir), Site()).job
            name, tags = job.path, [*job.tags, *tags]
    identify(f"{name}, not started", tags)


def _is_generated(name: str) -> bool:
    """True of names such as `brave-otter`, which Prefect draws from coolname's words when the user gives none."""
    lists: dict[str, Any] = load_config(Path(coolname.__file__).with_name("data"))
    words = {word for each in lists.values() for word in each.get("words", ())}
    return name.count("-") == 1 and words.issuperset(name.lower().split("-"))


def record_parameters(used: dict[str, Any]) -> None:
    """Have the UI show the parameters that the flow goes by."""
    with suppress(*SERVER_ERRORS), get_client(sync_client=True) as client:
        client.update_flow_run(_flow_run().id, parameters=used)
