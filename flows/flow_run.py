"""The tie between a Prefect flow run and a run folder. A label on the flow run lets a retry find the folder."""

import math
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, ObjectNotFound
from prefect.states import Cancelled, Crashed
from prefect.task_runners import ThreadPoolTaskRunner

from prefect_reprise.flows import artifacts, markdown, results
from prefect_reprise.flows.naming import identify
from prefect_reprise.flows.server import SERVER_ERRORS, in_thread, read_all
from prefect_reprise.flows.stopping import finish_stop, stop_request, stopping_on_request
from prefect_reprise.tasks import control
from prefect_reprise.tasks.bisection.folder import BisectionFolder
from prefect_reprise.tasks.config.inline_secrets import load_inline_secrets
from prefect_reprise.tasks.config.request import Trigger
from prefect_reprise.tasks.find import process_files
from prefect_reprise.tasks.schedulers.slurm import SlurmScheduler
from rank_runtime.errors import RepriseError
from rank_runtime.record.folder import RunFolder, RunFolderGone
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.pid_files import is_alive, is_alive_now, keep_pid_file

FOLDER_LABEL = "reprise.run_folder"
RECONNECT_LABEL = "reprise.reconnect"
"""True if the next try is to watch the run as it stands, and not to resume what has failed or was cancelled."""
BISECTION_LABEL = "reprise.bisection"
_DESCRIBE_TIMEOUT_S = 5
_MAX_TAGS = 50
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
    folder: str | None = _context().flow_run.labels.get(BISECTION_LABEL)
    return folder


def attach_bisection(folder: BisectionFolder, bad: RunFolder) -> None:
    """Tie the flow run to the bisection."""
    flow_run = _context().flow_run
    if attached_bisection():
        close_open_tasks(flow_run, begun_before=start_time())
        artifacts.delete(flow_run.id)
        if not flow_run.labels.get(RECONNECT_LABEL):
            folder.reopen()
    with get_client(sync_client=True) as client:
        client.update_flow_run_labels(
            flow_run.id, {BISECTION_LABEL: str(folder.root), RECONNECT_LABEL: False}
        )
    identify(f"{bad.facts.job_path} {folder.root.name} of {bad.facts.run_id}", bad.configs.shared_tags())
    plan = folder.plan
    lines = [
        f"Good: {plan['good']['name']}",
        f"Bad: {plan['bad']['name']}",
        f"Looking for {plan['goal']['text']}",
    ]
    with artifacts.warn_on_error("The two runs"):
        artifacts.put(
            artifacts.CONFIG_KEY, "The two runs.", markdown.paragraphs([*lines, f"Folder: {folder.root}"])
        )


@contextmanager
def serving_alone() -> Iterator[None]:
    """Show that this process serves the flow run. It leaves at once if another does, and is not on its way out.

    That happens after a Pause and a Resume so quick that the first process has seen neither.
    """
    own_file, folder = process_files() / str(_context().flow_run.id), attached_folder()
    while is_alive_now(own_file):
        ledger = Ledger(RunFolder(Path(folder))) if folder else None
        if ledger and not ledger.is_cancelled and not ledger.run_state().is_final:
            raise Abort("Another process serves this flow run.")
        time.sleep(1)
    keep_pid_file(own_file)
    try:
        yield
    finally:
        own_file.unlink(missing_ok=True)


def was_missed() -> bool:
    """Whether a schedule has started this flow run so late that its next is due too."""
    own = _context().flow_run
    if not (own.auto_scheduled and own.run_count == 1 and own.expected_start_time):
        return False
    later = {
        "deployment_id": {"any_": [own.deployment_id]},
        "expected_start_time": {
            "after_": own.expected_start_time + timedelta(seconds=1),
            "before_": datetime.now(UTC),
        },
        "state": {"type": {"not_any_": ["CANCELLED", "CANCELLING"]}},
    }
    with get_client(sync_client=True) as client:
        others = read_all(client.read_flow_runs, flow_run_filter=FlowRunFilter.model_validate(later))
    return any(each.auto_scheduled and each.created_by == own.created_by for each in others)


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
    threads = [in_thread(lambda: _describe(run)), in_thread(lambda: _close_earlier_flow_runs(run))]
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


def _describe(run: RunFolder) -> None:
    artifacts.show_config(run)
    identify(
        f"{run.facts.job_path} {run.facts.run_id}",
        [*run.configs.shared_tags(), *run.configs.all_tags()[:_MAX_TAGS]],
    )


def has_flow(flow_run_id: UUID, folder: RunFolder | BisectionFolder) -> bool:
    """Whether a process still serves that flow run. One with another REPRISE_HOME shows only in the run's folder."""
    in_run = folder.flow_pid_files() if isinstance(folder, RunFolder) else []
    return any(
        is_alive(path)
        for path in [process_files() / str(flow_run_id), *in_run]
        if str(flow_run_id) in path.name
    )


def _close_earlier_flow_runs(run: RunFolder) -> None:
    """End those that were paused or have lost their process, so that the run has one flow run that goes on."""
    ids = {UUID(found[0]) for path in run.flow_pid_files() if (found := _FLOW_RUN_ID.search(path.name))}
    own_id, are_paused = (
        _context().flow_run.id,
        FlowRunFilter.model_validate({"state": {"type": {"any_": ["PAUSED"]}}}),
    )
    with suppress(*SERVER_ERRORS), get_client(sync_client=True) as client:
        earlier = (
            read_all(client.read_flow_runs, flow_run_filter=are_paused) if Ledger(run).generation else []
        )
        for each in (each for each in ids - {own_id} if not has_flow(each, run)):
            with suppress(ObjectNotFound):
                earlier.append(client.read_flow_run(each))
        for old in (
            each for each in earlier if each.labels.get(FOLDER_LABEL) == str(run.root) and each.id != own_id
        ):
            client.update_flow_run_labels(old.id, {RECONNECT_LABEL: False})
            if old.state_type in (StateType.RUNNING, StateType.PAUSED):
                close_open_tasks(old)
                end, what = (
                    (Crashed, "was lost")
                    if old.state_type is StateType.RUNNING
                    else (Cancelled, "was paused")
                )
                state: State[Any] = end(message=f"Its flow {what}. The run goes on in the flow run {own_id}.")
                client.set_flow_run_state(old.id, state, force=True)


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
    if not stop_request(flow_run.id) or results.has_results(flow_run.id):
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
