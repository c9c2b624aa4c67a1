"""What a run shows in the Prefect UI. The user's text stays text, and no failure here fails a flow."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self, cast
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.logging import get_logger
from prefect.runtime import flow_run

from prefect_reprise.flows import markdown
from prefect_reprise.flows.plots import line_plot
from prefect_reprise.flows.server import SERVER_ERRORS, read_all
from prefect_reprise.tasks.models.verdict import RerunVerdict, Verdict
from prefect_reprise.tasks.status.values import curves_of, metrics_to_plot
from rank_runtime.record.files import read_yaml, to_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.heartbeat import Heartbeat

CONFIG_KEY = "reprise-config"
_MAX_CONFIG_LENGTH = 100_000


def _logger() -> Any:
    return get_run_logger() if FlowRunContext.get() else get_logger()


@contextmanager
def warn_on_error(what: str) -> Iterator[None]:
    """Turn any error in the block into a warning in the flow's log."""
    try:
        yield
    except Exception as error:
        _logger().warning("%s could not be stored in Prefect: %r", what, error)


@warn_on_error("The config")
def show_config(run: RunFolder) -> None:
    """Show the command, the commit and the resolved config."""
    source = read_yaml(run.job_env_file)
    commit = f"{source['commit_id']} on {source['git_branch']}" if source["commit_id"] else "none"
    lines = [
        f"Command: {read_yaml(run.launch_info_file)['cmd']}",
        f"Commit: {commit}{', with uncommitted changes' if source['git_diff'] else ''}",
        f"Folder: {run.root}",
    ]
    config = to_yaml(run.config)
    if len(config) > _MAX_CONFIG_LENGTH:
        config = f"{config[:_MAX_CONFIG_LENGTH]}\n# The rest is in {run.config_file}"
    heading = "The first element's config" if run.configs.changes else "The config"
    put(
        CONFIG_KEY,
        f"{heading}, and the commit.",
        f"{markdown.paragraphs(lines)}\n\n{markdown.code_block(config)}",
    )


def describe_cancel(run: RunFolder) -> str:
    """What the user is told of a cancelled run."""
    run_id = run.facts.run_id
    return f"Run {run_id} was cancelled. Retry, or `reprise resume {run_id}`, goes on with it."


def show_verdict(verdict: Verdict, job_path: str) -> None:
    """Log the verdict, show it, and emit the event on which automations trigger."""
    get_run_logger().info("%s", verdict.describe())
    emit_job_event(f"reprise.verdict.{verdict.answer}", job_path, verdict.as_json())
    lines = verdict.describe().splitlines()
    if isinstance(verdict, RerunVerdict):
        lines += [f"Original: {verdict.original}", f"Rerun: {verdict.run_dir}"]
    show_text("reprise-verdict", "The verdict", str(verdict.answer), lines)


def emit_job_event(name: str, job_path: str, payload: dict[str, Any]) -> None:
    """Emit an event about a job. Prefect relates it to the flow run and its deployment."""
    resource = {"prefect.resource.id": f"reprise.job.{job_path}", "prefect.resource.name": job_path}
    emit_event(event=name, resource=resource, payload=payload)


def show_text(key: str, subject: str, answer: str, lines: list[str]) -> None:
    """Show a report, under its answer as the heading."""
    with warn_on_error(subject):
        put(key, f"{subject}: {answer}", f"# {answer.capitalize()}\n\n{markdown.paragraphs(lines)}")


@warn_on_error("The verdict's plot")
def show_verdict_plot(verdict: Verdict, original: RunFolder, rerun: RunFolder) -> None:
    """Show both runs' curves, with the first difference marked."""
    found = verdict.first_divergence
    element = found.element if found and found.element is not None else rerun.elements[0]
    rank = (found.rank or 0) if found and found.kind == "metric" else 0
    sides = {"original": curves_of(original, element, rank), "rerun": curves_of(rerun, element, rank)}
    names = [found.name] if found and found.name in sides["rerun"] else metrics_to_plot(rerun, sides["rerun"])
    curves = {side: own.get(names[0], []) if names else [] for side, own in sides.items()}
    mark = (found.step, f"first difference: step {found.step}") if found and found.step is not None else None
    if all(curves.values()):
        put(
            "reprise-verdict-plot",
            "The original and the rerun.",
            markdown.image(line_plot(names[0], curves, mark)),
        )


@warn_on_error("The removal of the last try's artifacts")
def delete(flow_run_id: UUID, *, only_progress_bars: bool = False) -> None:
    """Remove what an earlier try has shown, so that it does not stand beside the new."""
    with get_client(sync_client=True) as client:
        for each in _artifacts_of(flow_run_id):
            if each.type == "progress" or (
                not only_progress_bars and (each.key or "").startswith("reprise-")
            ):
                client.delete_artifact(each.id)


def delete_progress_bar(task_run_id: UUID) -> None:
    with get_client(sync_client=True) as client:
        wanted = {"task_run_id": {"any_": [task_run_id]}, "type": {"any_": ["progress"]}}
        for each in client.read_artifacts(artifact_filter=ArtifactFilter.model_validate(wanted)):
            client.delete_artifact(each.id)


class ProgressBar:
    """A progress bar on the current task, for as long as the `with` block lasts."""

    def __init__(self, name: str, num_elements: int) -> None:
        self._name = name
        self._id: UUID | None = None
        self._every_s = min(max(5, num_elements / 20), 120)  # All elements call the one server.
        self._update_at = time.monotonic() + self._every_s

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._id:
            with suppress(*SERVER_ERRORS), get_client(sync_client=True) as client:
                client.delete_artifact(self._id)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._update_at

    def update(self, heartbeat: Heartbeat, remark: str) -> None:
        if not (heartbeat.step and heartbeat.num_steps):
            return
        percent = min(100.0, round(100 * heartbeat.step / heartbeat.num_steps, 1))
        text = (
            f"{markdown.text(self._name)}: step {heartbeat.step} of {heartbeat.num_steps}. {remark}".strip()
        )
        with suppress(*SERVER_ERRORS):
            if self._id:
                update_progress_artifact(self._id, percent, text)
            else:
                self._id = cast(UUID, create_progress_artifact(percent, description=text))
        self._update_at = time.monotonic() + self._every_s


def put(key: str, description: str, content: str, flow_run_id: UUID | None = None) -> None:
    """Show an artifact, in place of the flow run's earlier one. Prefect's own helpers need a running flow."""
    owner = flow_run_id or UUID(flow_run.id)
    with get_client(sync_client=True) as client:
        if shown := find(key, owner):
            client.update_artifact(shown.id, ArtifactUpdate(data=content, description=description))
        else:
            fields: dict[str, Any] = {"description": description, "data": content, "flow_run_id": owner}
            client.create_artifact(ArtifactCreate(key=key, type="markdown", **fields))


def find(key: str, flow_run_id: UUID) -> Any:
    wanted = ArtifactFilter.model_validate({"flow_run_id": {"any_": [flow_run_id]}, "key": {"any_": [key]}})
    with get_client(sync_client=True) as client:
        return next(iter(client.read_artifacts(artifact_filter=wanted)), None)


def _artifacts_of(flow_run_id: UUID) -> list[Any]:
    with get_client(sync_client=True) as client:
        wanted = ArtifactFilter.model_validate({"flow_run_id": {"any_": [flow_run_id]}})
        return read_all(client.read_artifacts, artifact_filter=wanted)
