"""Steps as Prefect tasks.

A step's task run is identified by its name within the flow run. So any process can report on it or depend
on it, and a retry goes on in the same node of the graph.
"""

import logging
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from uuid import UUID, uuid5

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, StateDetails
from prefect.exceptions import CancelledRun, FailedRun
from prefect.runtime import flow_run
from prefect.states import Completed, Failed
from prefect.task_engine import run_task_sync

from rank_runtime.errors import RepriseError

P = ParamSpec("P")
R = TypeVar("R")


def _is_news(record: logging.LogRecord) -> bool:
    """Prefect repeats a state that we chose on purpose as an "unexpected exception", with a traceback of its own."""
    error = record.exc_info[1] if record.exc_info else None
    is_repeat = record.getMessage().startswith("Task run failed with state")
    return not is_repeat and not isinstance(error, FailedRun | CancelledRun)


for _logger in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_logger).addFilter(_is_news)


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


def run_step(name: str, task: Task[..., R], *, after: Iterable[str] = (), **parameters: Any) -> State[R]:
    upstream: list[Any] = [
        Completed(data=each, state_details=StateDetails(task_run_id=step_id(each))) for each in after
    ]
    state = run_task_sync(
        task.with_options(task_run_name=name),
        task_run_id=step_id(name),
        parameters=parameters,
        wait_for=upstream,
        return_type="state",
    )
    assert isinstance(state, State)
    return state


def call_step(name: str, task: Task[..., R], *, after: Iterable[str] = (), **parameters: Any) -> R:
    return run_step(name, task, after=after, **parameters).result()
