"""What a run shows in the Prefect UI. The user's text stays text, and no failure here fails a flow."""

import base64
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self, cast
from urllib.parse import quote
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.logging import get_logger
from prefect.runtime import flow_run

from prefect_reprise.flows.plots import MAX_CURVES, line_plot
from prefect_reprise.flows.server import SERVER_ERRORS, read_all
from prefect_reprise.tasks.models.summary import Summary
from prefect_reprise.tasks.models.verdict import RerunVerdict, Verdict
from prefect_reprise.tasks.status.summary import summarize
from prefect_reprise.tasks.status.values import curve_of, describe_metrics, legend_of, main_metric
from rank_runtime.record.files import read_yaml, to_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.heartbeat import Heartbeat
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.model import element_name

_RESULTS_KEY = "reprise-elements"
_MAX_ROWS = 500
_MAX_WARNINGS = 20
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
    _add("reprise-config", f"{heading}, and the commit.", f"{_paragraphs(lines)}\n\n{_code_block(config)}")


@warn_on_error("The run's results")
def show_results(run: RunFolder, flow_run_id: UUID | None = None) -> None:
    """Show the table of elements, their curves, and links to S3 and W&B."""
    summary = summarize(Ledger(run))
    lines = [
        *([describe_cancel(run)] if Ledger(run).is_cancelled else []),
        *([summary.time.describe()] if summary.time else []),
        f"Folder: {run.root}",
        f"Record: {run.facts.record or 'local only'}",
        *summary.describe_resumes()[-_MAX_WARNINGS:],
        *(f"Warning: {text}" for text in summary.warnings[:_MAX_WARNINGS]),
    ]
    report = f"{_table(summary)}\n\n{_paragraphs(lines)}"
    _add(_RESULTS_KEY, "The elements, and where the time went.", report, flow_run_id)
    if name := main_metric(run):
        elements = run.elements[:MAX_CURVES]
        if curves := {
            legend_of(run, each): curve for each in elements if (curve := curve_of(run, each, name))
        }:
            plot = _image(line_plot(name, curves))
            _add("reprise-curves", "Rank 0's curve, for the first elements.", plot, flow_run_id)
    if record := run.facts.record:  # A browser cannot open an s3:// address, so it is shown for copying.
        text = _paragraphs([record, f"To repeat the run on any machine: reprise rerun {record}"])
        _add("reprise-record", "The record on S3.", text, flow_run_id)
    if url := summary.wandb:
        _add("reprise-wandb", "The run in W&B.", f"[{_text(url)}]({quote(url, safe=':/')})", flow_run_id)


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
        _add(key, f"{subject}: {answer}", f"# {answer.capitalize()}\n\n{_paragraphs(lines)}")


def show_plots(key: str, description: str, plots: list[str]) -> None:
    """Show SVG plots, one below the other."""
    _add(key, description, "\n\n".join(map(_image, plots)))


@warn_on_error("The verdict's plot")
def show_verdict_plot(verdict: Verdict, original: RunFolder, rerun: RunFolder) -> None:
    """Show both runs' curves, with the first difference marked."""
    found = verdict.first_divergence
    element = found.element if found and found.element is not None else rerun.elements[0]
    name, rank = (
        (found.name, found.rank or 0) if found and found.kind == "metric" else (main_metric(rerun), 0)
    )
    if name is None:
        return
    curves = {
        side: curve_of(run, element, name, rank) for side, run in (("original", original), ("rerun", rerun))
    }
    mark = (found.step, f"first difference: step {found.step}") if found and found.step is not None else None
    if all(curves.values()):
        _add("reprise-verdict-plot", "The original and the rerun.", _image(line_plot(name, curves, mark)))


def has_results(flow_run_id: UUID) -> bool:
    """Whether `show_results` has been called for this flow run."""
    return any(each.key == _RESULTS_KEY for each in _artifacts_of(flow_run_id))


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
        text = f"{_text(self._name)}: step {heartbeat.step} of {heartbeat.num_steps}. {remark}".strip()
        with suppress(*SERVER_ERRORS):
            if self._id:
                update_progress_artifact(self._id, percent, text)
            else:
                self._id = cast(UUID, create_progress_artifact(percent, description=text))
        self._update_at = time.monotonic() + self._every_s


def _add(key: str, description: str, markdown: str, flow_run_id: UUID | None = None) -> None:
    """Prefect's own helpers need a running flow, which a hook does not have."""
    artifact = ArtifactCreate(
        key=key,
        type="markdown",
        description=description,
        data=markdown,
        flow_run_id=flow_run_id or flow_run.id,
    )
    with get_client(sync_client=True) as client:
        client.create_artifact(artifact)


def _artifacts_of(flow_run_id: UUID) -> list[Any]:
    with get_client(sync_client=True) as client:
        wanted = ArtifactFilter.model_validate({"flow_run_id": {"any_": [flow_run_id]}})
        return read_all(client.read_artifacts, artifact_filter=wanted)


def _text(value: object) -> str:
    """Escapes with character references, which Markdown never takes for markup."""
    return re.sub(r"[^\w ,=]|_", lambda match: f"&#{ord(match[0])};", "" if value is None else str(value))


def _paragraphs(lines: list[str]) -> str:
    """Unlike a code block, these wrap in a narrow window. An indented line becomes an item of a list."""
    return "\n\n".join(f"{'- ' * line.startswith(' ')}{_text(line.strip())}" for line in lines)


def _code_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _image(svg: str) -> str:
    """An image artifact would do, but the UI prints its whole address below it."""
    return f"![plot](data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()})"


def _table(summary: Summary) -> str:
    rows = sorted(summary.elements, key=lambda row: row.state != "failed")[:_MAX_ROWS]
    rows.sort(key=lambda row: row.element)
    lines = [["element", "values", "state", "attempts", "Slurm job", "final metrics"], ["---"] * 6]
    for row in filter(None, [*rows, summary.reducer]):
        index = element_name(row.element)
        metrics = describe_metrics(row.metrics, 6)
        lines.append(list(map(_text, [index, row.label, row.state, row.attempts, row.job_id, metrics])))
    left_out = len(summary.elements) - len(rows)
    rest = f"\n\n`reprise status --json` has {left_out} more." if left_out else ""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) + rest
