"""The tie between a Prefect flow run and a run folder. A label on the flow run lets a retry find the folder."""

import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

import coolname
from coolname.loader import load_config
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed
from prefect.task_runners import ThreadPoolTaskRunner

from prefect_reprise.flows import artifacts
from prefect_reprise.flows.server import SERVER_ERRORS, in_thread, read_all
from prefect_reprise.flows.stopping import finish_stop, stop_request, stopping_on_request
from prefect_reprise.tasks import control
from prefect_reprise.tasks.bisection.folder import BisectionFolder
from prefect_reprise.tasks.config.inline_secrets import load_inline_secrets
from prefect_reprise.tasks.config.request import Trigger
from prefect_reprise.tasks.schedulers.slurm import SlurmScheduler
from rank_runtime.errors import RepriseError
from rank_runtime.record.folder import RunFolder, RunFolderGone
from rank_runtime.record.pid_files import is_alive, keep_pid_file

FOLDER_LABEL = "reprise.run_folder"
RECONNECT_LABEL = "reprise.reconnect"
"""True if the next try is to watch the run as it stands, and not to resume what has failed or was cancelled."""
_BISECTION_LABEL = "reprise.bisection"
_DESCRIBE_TIMEOUT_S = 5
_FLOW_RUN_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def _context() -> Any:
    return FlowRunContext.get()


def start_time() -> float:
    """When this try of the flow run began."""
    return float(_context().start_time.timestamp())


def attached_folder() -> str | None:
    """The run folder of an earlier try of this flow run, if there was one."""
    folder: str | None = _context().flow_run.labels.get(FOLDER_LABEL)
    return folder


def attached_bisection() -> str | None:
    """The bisection of an earlier try of this flow run, if there was one."""
    folder: str | None = _context().flow_run.labels.get(_BISECTION_LABEL)
    return folder


def attach_bisection(folder: BisectionFolder) -> None:
    """Tie the flow run to the bisection."""
    flow_run = _context().flow_run
    if attached_bisection():
        close_open_tasks(flow_run, begun_before=start_time())
        artifacts.delete(flow_run.id)
        folder.reopen()
    with get_client(sync_client=True) as client:
        client.update_flow_run_labels(flow_run.id, {_BISECTION_LABEL: str(folder.root)})


def scheduled_defaults() -> dict[str, Any]:
    """The deployment's parameters, if a schedule has started this flow run.

    The UI's schedule form stores null for each optional parameter, and Prefect lets that null win.
    """
    context = _context()
    if not (context and context.flow_run.auto_scheduled and context.flow_run.deployment_id):
        return {}
    with get_client(sync_client=True) as client:
        return client.read_deployment(context.flow_run.deployment_id).parameters


def trigger() -> Trigger | None:
    """The deployment of this flow run, if it has one."""
    flow_run = _context().flow_run
    if not flow_run.deployment_id:
        return None
    with get_client(sync_client=True) as client:
        deployment = client.read_deployment(flow_run.deployment_id)
    return Trigger(deployment.name, flow_run.auto_scheduled, deployment.parameters)


def add_tags(tags: Iterable[str]) -> None:
    """Add to the flow run's tags."""
    flow_run = _context().flow_run
    if new := [tag for tag in tags if tag not in flow_run.tags]:
        flow_run.tags = [*flow_run.tags, *new]
        with get_client(sync_client=True) as client:
            client.update_flow_run(flow_run.id, tags=flow_run.tags)


@contextmanager
def attached(run: RunFolder) -> Iterator[None]:
    """Tie the flow run to `run`. Enter before anything is queued, so that a retry finds all that this try starts."""
    flow_run = _context().flow_run
    load_inline_secrets(run)  # So that they are redacted from the logs.
    if attached_folder():
        close_open_tasks(flow_run, begun_before=start_time())
        artifacts.delete(flow_run.id)
        if not flow_run.labels.get(RECONNECT_LABEL):
            control.resume(run)
    with get_client(sync_client=True) as client:
        client.update_flow_run_labels(flow_run.id, {FOLDER_LABEL: str(run.root), RECONNECT_LABEL: False})
    pid_file = run.flow_pid_file(f"{flow_run.id}-{os.getpid()}")
    keep_pid_file(pid_file)
    run.starting_flow_pid_file(os.getpid()).unlink(missing_ok=True)
    # The first jobs need not wait for these.
    threads = [in_thread(lambda: _describe(flow_run, run)), in_thread(lambda: _close_lost_flow_runs(run))]
    try:
        with stopping_on_request(run):
            yield
    except Exception:
        if not run.is_gone:
            raise
        if run.facts.submits_slurm_jobs:
            SlurmScheduler(run).cancel_all()
        raise RunFolderGone(run.root) from None
    finally:
        for thread in threads:
            thread.join(_DESCRIBE_TIMEOUT_S)
        pid_file.unlink(missing_ok=True)


def _describe(flow_run: FlowRun, run: RunFolder) -> None:
    with artifacts.warn_on_error("The run's name and tags"), get_client(sync_client=True) as client:
        if _is_generated(flow_run.name):
            client.set_flow_run_name(flow_run.id, f"{run.facts.job_path} {run.facts.run_id}")
        add_tags(run.configs.shared_tags())
    artifacts.show_config(run)


def has_flow(flow_run_id: UUID, run: RunFolder) -> bool:
    """Whether a process still carries out that flow run."""
    return any(is_alive(path) for path in run.flow_pid_files() if str(flow_run_id) in path.name)


def _close_lost_flow_runs(run: RunFolder) -> None:
    """Mark as Crashed the run's killed flow runs, which have left their pid files and still show as running."""
    ids = {UUID(found[0]) for path in run.flow_pid_files() if (found := _FLOW_RUN_ID.search(path.name))}
    for each in (each for each in ids if not has_flow(each, run)):
        with suppress(ObjectNotFound, *SERVER_ERRORS), get_client(sync_client=True) as client:
            if (lost := client.read_flow_run(each)).state_type is StateType.RUNNING:
                close_open_tasks(lost)
                message = "Its flow was lost. The run goes on in a later flow run."
                client.set_flow_run_state(each, Crashed(message=message), force=True)


def _is_generated(name: str) -> bool:
    """True of names such as `brave-otter`, which Prefect draws from coolname's words when the user gives none."""
    lists: dict[str, Any] = load_config(Path(coolname.__file__).with_name("data"))
    words = {word for each in lists.values() for word in each.get("words", ())}
    return name.count("-") == 1 and words.issuperset(name.split("-"))


def close_open_tasks(flow_run: FlowRun, begun_before: float = math.inf) -> None:
    """Mark as Crashed the tasks of a flow that was killed, which would otherwise show as running for ever."""
    of_flow_run = FlowRunFilter.model_validate({"id": {"any_": [flow_run.id]}})
    are_open = TaskRunFilter.model_validate(
        {"state": {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}}}
    )
    message = "The flow was lost while this task ran. That does not stop the training."
    with suppress(*SERVER_ERRORS), get_client(sync_client=True) as client:
        for each in read_all(client.read_task_runs, flow_run_filter=of_flow_run, task_run_filter=are_open):
            if each.expected_start_time and each.expected_start_time.timestamp() < begun_before:
                client.set_task_run_state(each.id, Crashed(message=message), force=True)


def _on_cancellation(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    """Prefect kills the flow 30 s after Cancel. If the ranks were still saving, this hook finishes the cancel."""
    if not stop_request(flow_run.id) or artifacts.has_results(flow_run.id):
        return
    with get_client(sync_client=True) as client:
        folder = client.read_flow_run(flow_run.id).labels.get(FOLDER_LABEL)
    if folder:
        with suppress(RepriseError):
            finish_stop(RunFolder(Path(str(folder))), state, flow_run.id)
    close_open_tasks(flow_run)


FLOW_OPTIONS: dict[str, Any] = {
    "persist_result": False,
    "task_runner": ThreadPoolTaskRunner(max_workers=sys.maxsize),  # Each running element needs a thread.
    "on_cancellation": [_on_cancellation],
    "on_crashed": [lambda flow, flow_run, state: close_open_tasks(flow_run)],
}
