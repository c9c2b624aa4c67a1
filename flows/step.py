"""Steps as Prefect tasks.

A step's task run is identified by its name within the flow run. So any process can report on it or depend
on it, and a retry goes on in the same node of the graph.
"""

import contextvars
import logging
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from uuid import UUID, uuid5

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, StateDetails, TaskRun, TaskRunResult
from prefect.context import TaskRunContext
from prefect.exceptions import CancelledRun, FailedRun
from prefect.runtime import flow_run
from prefect.states import Completed, Failed
from prefect.task_engine import run_task_sync
from prefect.utilities.engine import emit_task_run_state_change_event

from rank_runtime.errors import RepriseError
from rank_runtime.secrets import redact

P = ParamSpec("P")
R = TypeVar("R")


def _is_news(record: logging.LogRecord) -> bool:
    """Prefect repeats a state that we chose on purpose as an "unexpected exception", with a traceback of its own."""
    error = record.exc_info[1] if record.exc_info else None
    is_repeat = record.getMessage().startswith("Task run failed with state")
    return not is_repeat and not isinstance(error, FailedRun | CancelledRun)


def _redacted(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    if record.exc_info and record.exc_info[0]:
        record.exc_text = redact(logging.Formatter().formatException(record.exc_info))
    return True


for _logger in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_logger).addFilter(_is_news)
    logging.getLogger(_logger).addFilter(_redacted)


def step(function: Callable[P, R]) -> Task[P, R]:
    """Never cached, since the run folder decides what is done. Our own errors fail it without a traceback."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            return function(*args, **kwargs)
        except RepriseError as error:
            return Failed(message=str(error), data=error)

    return task(cache_policy=NO_CACHE, persist_result=False)(guarded)


def step_id(name: str) -> UUID:
    return uuid5(UUID(flow_run.id), name)


def run_step(
    name: str, task: Task[..., R], *, after: Iterable[str] = (), title: str | None = None, **parameters: Any
) -> State[R]:
    upstream: list[Any] = [
        Completed(data=each, state_details=StateDetails(task_run_id=step_id(each))) for each in after
    ]
    context = contextvars.copy_context()
    context.run(TaskRunContext.__var__.set, None)  # type: ignore[arg-type]  # Or the graph would fold it into its caller.
    state = context.run(
        run_task_sync,
        task.with_options(task_run_name=lambda: title or name),
        task_run_id=step_id(name),
        parameters=parameters,
        wait_for=upstream,
        return_type="state",
    )
    assert isinstance(state, State)
    return state


def set_step_state(
    name: str, task: Task[..., Any], state: State[Any], *, title: str, after: Iterable[str]
) -> None:
    """For a step that is not running. The server learns of task runs from such events alone."""
    state.state_details = StateDetails(task_run_id=step_id(name), flow_run_id=UUID(flow_run.id))
    task_run = TaskRun(
        id=step_id(name),
        name=title,
        flow_run_id=UUID(flow_run.id),
        task_key=task.task_key,
        dynamic_key=str(step_id(name)),
        task_inputs={"wait_for": [TaskRunResult(id=step_id(each)) for each in after]},
        state=state,
    )
    emit_task_run_state_change_event(task_run, None, state)


def backdate_step(began: float, ended: float | None) -> None:
    """For a task that reports on work which ran before it did."""
    context = TaskRunContext.get()
    assert context is not None
    task_run: Any = context.task_run
    task_run.start_time = task_run.expected_start_time = datetime.fromtimestamp(began, UTC)
    if ended is not None:
        task_run.end_time = datetime.fromtimestamp(ended, UTC)
        task_run.total_run_time = timedelta(seconds=max(0, ended - began))


def call_step(name: str, task: Task[..., R], *, after: Iterable[str] = (), **parameters: Any) -> R:
    return run_step(name, task, after=after, **parameters).result()
