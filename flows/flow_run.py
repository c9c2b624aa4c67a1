"""The tie between a Prefect flow run and a run folder. It carries Retry, Cancel and Pause from one to the other."""

import contextvars
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import coolname
from coolname.loader import load_config
from prefect import get_client, get_run_logger
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun, State, TaskRun
from prefect.context import FlowRunContext
from prefect.exceptions import Pause
from prefect.states import Crashed, Suspended
from prefect.task_runners import ThreadPoolTaskRunner

from prefect_reprise.flows import artifacts
from prefect_reprise.flows.artifacts import SERVER_ERRORS
from prefect_reprise.tasks import control
from prefect_reprise.tasks.config.inline_secrets import load_inline_secrets
from prefect_reprise.tasks.jobs import stop_all_jobs
from rank_runtime.errors import RepriseError
from rank_runtime.record.folder import RunFolder, RunFolderGone
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.pid_files import keep_pid_file

FOLDER_LABEL = "reprise.run_folder"
RECONNECT_LABEL = "reprise.reconnect"
"""True if the next try is to watch the run as it stands, and not to resume what has failed or was cancelled."""
_POLL_EVERY_S = 3
_STATE_TIMEOUT_S = 5


def _context() -> Any:
    return FlowRunContext.get()


def start_time() -> float:
    """When this try of the flow run began."""
    return float(_context().start_time.timestamp())


def attached_folder() -> str | None:
    """The run folder of an earlier try of this flow run, if there was one."""
    folder: str | None = _context().flow_run.labels.get(FOLDER_LABEL)
    return folder


def scheduled_defaults() -> dict[str, Any]:
    """The deployment's parameters, if a schedule has started this flow run.

    The UI's schedule form stores null for each optional parameter, and Prefect lets that null win.
    """
    context = _context()
    if not (context and context.flow_run.auto_scheduled and context.flow_run.deployment_id):
        return {}
    with get_client(sync_client=True) as client:
        return client.read_deployment(context.flow_run.deployment_id).parameters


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
        _close_open_tasks(flow_run, begun_before=start_time())
        artifacts.delete_all(flow_run.id)
        if not flow_run.labels.get(RECONNECT_LABEL):
            control.reattach(run)
    with get_client(sync_client=True) as client:
        client.update_flow_run_labels(flow_run.id, {FOLDER_LABEL: str(run.root), RECONNECT_LABEL: False})
    pid_file = run.flow_pid_file(f"{flow_run.id}-{os.getpid()}")
    keep_pid_file(pid_file)
    run.starting_flow_pid_file(os.getpid()).unlink(missing_ok=True)
    described = _in_thread(lambda: _describe(flow_run, run))  # The first jobs need not wait for it.
    try:
        with stopping_on_request(run):
            yield
    except Exception:
        if not run.is_gone:
            raise
        stop_all_jobs(run)
        raise RunFolderGone(run.root) from None
    finally:
        described.join(_STATE_TIMEOUT_S)
        pid_file.unlink(missing_ok=True)


def _describe(flow_run: FlowRun, run: RunFolder) -> None:
    with artifacts.warn_on_error("The run's name and tags"), get_client(sync_client=True) as client:
        if _is_generated(flow_run.name):
            client.set_flow_run_name(flow_run.id, f"{run.facts.job_path} {run.facts.run_id}")
        add_tags(run.configs.shared_tags())
    artifacts.show_config(run)


def _is_generated(name: str) -> bool:
    """True of names such as `brave-otter`, which Prefect draws from coolname's words when the user gives none."""
    lists: dict[str, Any] = load_config(Path(coolname.__file__).with_name("data"))
    nouns = (
        word for key, each in lists.items() if key.startswith("animal") for word in each.get("words", ())
    )
    return name.count("-") == 1 and name.partition("-")[2] in nouns


@contextmanager
def stopping_on_request(run: RunFolder, *, parent: RunFolder | None = None) -> Iterator[None]:
    """While the block runs, Cancel and Pause in Prefect cancel `run`, and so does a cancel of `parent`.

    The ranks then save and leave, and the flow goes on to its usual end. A plain SIGTERM ends only the flow.
    """
    flow_run, is_over = _context().flow_run, threading.Event()
    requests: list[State[Any]] = []

    def check() -> None:
        if not requests and (state := _stop_request(flow_run)):
            control.mark_cancelled(run)
            requests.append(state)
            get_run_logger().info("%s: the ranks save, and the run's jobs leave the queue.", state.name)
            if state.is_paused():
                _remove_pause_timeout(flow_run, run)

    # A Prefect worker that has seen the server go down no longer delivers Cancel, and none delivers Pause.
    def poll() -> None:
        while not is_over.wait(_POLL_EVERY_S):
            check()
            if parent and Ledger(parent).is_cancelled:
                control.mark_cancelled(run)

    def is_requested() -> bool:
        _in_thread(check).join(_STATE_TIMEOUT_S)  # With the server down, the call would take a minute.
        return bool(requests)

    _in_thread(poll)
    try:
        with _ignoring_sigterm_if(is_requested):  # The worker delivers Cancel as a SIGTERM.
            yield
    except BaseException:
        if is_requested():
            control.cancel(run)
        raise
    finally:
        is_over.set()
    if requests and requests[0].is_paused():
        raise Pause(state=requests[0])  # Prefect's way to exit and stay Suspended. Resume starts a new try.


def _stop_request(flow_run: FlowRun) -> State[Any] | None:
    """The flow run's state on the server, if that asks the training to stop."""
    with suppress(*SERVER_ERRORS), get_client(sync_client=True) as client:
        state = client.read_flow_run(flow_run.id).state
        if state and (state.is_cancelling() or state.is_cancelled() or state.state_details.pause_reschedule):
            return state
    return None


def _remove_pause_timeout(flow_run: FlowRun, run: RunFolder) -> None:
    """The UI insists on one, five minutes by default, after which the server would fail the flow run."""
    message = f"Run {run.facts.run_id} saves and frees its nodes. It stays so until Resume."
    with suppress(*SERVER_ERRORS), get_client(sync_client=True) as client:
        client.set_flow_run_state(flow_run.id, Suspended(message=message), force=True)


@contextmanager
def _ignoring_sigterm_if(condition: Callable[[], bool]) -> Iterator[None]:
    usual = signal.getsignal(signal.SIGTERM)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGTERM, lambda *arguments: condition() or usual(*arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)


def _in_thread(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=contextvars.copy_context().run, args=(function,), daemon=True)
    thread.start()
    return thread


def _close_open_tasks(flow_run: FlowRun, begun_before: float = math.inf) -> None:
    """Mark as Crashed the tasks of a flow that was killed, which would otherwise show as running for ever."""
    of_flow_run = FlowRunFilter.model_validate({"id": {"any_": [flow_run.id]}})
    are_open = TaskRunFilter.model_validate(
        {"state": {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}}}
    )
    message = "The flow was lost while this task ran. That does not stop the training."
    tasks: list[TaskRun] = []
    with suppress(*SERVER_ERRORS), get_client(sync_client=True) as client:
        while page := client.read_task_runs(
            flow_run_filter=of_flow_run, task_run_filter=are_open, offset=len(tasks)
        ):
            tasks += page
        for each in tasks:
            if each.expected_start_time and each.expected_start_time.timestamp() < begun_before:
                client.set_task_run_state(each.id, Crashed(message=message), force=True)


def _on_cancellation(flow: Any, flow_run: FlowRun, state: Any) -> None:
    """Finishes a cancel for a flow that was killed first, as it is if the ranks take more than 30 s to save."""
    if not _stop_request(flow_run):
        return
    with get_client(sync_client=True) as client:
        folder = client.read_flow_run(flow_run.id).labels.get(FOLDER_LABEL)
    if folder and not artifacts.has_results(flow_run.id):
        with suppress(RepriseError):
            control.cancel(run := RunFolder(Path(str(folder))))
            artifacts.show_results(run, flow_run.id)
        _close_open_tasks(flow_run)


FLOW_OPTIONS: dict[str, Any] = {
    "persist_result": False,
    "task_runner": ThreadPoolTaskRunner(max_workers=sys.maxsize),  # Each running element needs a thread.
    "on_cancellation": [_on_cancellation],
    "on_crashed": [lambda flow, flow_run, state: _close_open_tasks(flow_run)],
}
