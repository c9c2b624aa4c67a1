"""What all of Reprise's flows and tasks have in common: no caching, and logs without secrets or needless noise."""

import inspect
import logging
import os
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import CancelledRun, FailedRun
from prefect.runtime import flow_run
from prefect.states import Cancelled, Failed

from prefect_reprise.flows.flow_run import scheduled_defaults, serving_alone, was_missed
from prefect_reprise.flows.naming import record_parameters
from prefect_reprise.flows.stopping import stop_request
from prefect_reprise.tasks.schedulers.dask_worker import WORKER_PLACE
from rank_runtime.errors import RepriseError
from rank_runtime.secrets import redact

P = ParamSpec("P")
R = TypeVar("R")


def uncached_task(name: str, run_name: Any = None) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Prefect's `@task`. It is never cached, since only the run folder knows what is done."""
    return task(name=name, task_run_name=run_name or name, cache_policy=NO_CACHE, persist_result=False)


def say_if_on_a_node() -> None:
    """Log the job and the node of a task that runs on a Dask worker."""
    if place := os.environ.get(WORKER_PLACE):
        get_run_logger().info("This task runs in %s.", place)


def entry_point(function: Callable[P, Any]) -> Callable[P, Any]:
    """Goes below `@flow`. It fills in the parameters that a schedule has lost, and fails plainly on our errors."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        parameters = inspect.signature(function).bind(*args, **kwargs).arguments
        given = {name: value for name, value in parameters.items() if value is not None}
        used = parameters | scheduled_defaults() | given
        if used != parameters:
            record_parameters(used)
        if was_missed():
            return Cancelled(
                name="Skipped", message="It was missed, and its schedule's next run is due already."
            )
        try:
            with serving_alone():
                state = function(**used)  # type: ignore[call-arg]
        except RepriseError as error:
            state = Failed(message=str(error))
        # From Cancelling, Prefect accepts no other end, and would show that state for ever.
        if (
            not state.is_cancelled()
            and (request := stop_request(UUID(flow_run.id)))
            and request.is_cancelling()
        ):
            return Cancelled(message=f"Cancel came too late to stop anything. {state.message}")
        return state

    return wrapper


def _drop_repeats(record: logging.LogRecord) -> bool:
    """Prefect logs a failure that we have put into words once more, with a traceback. The state says it all."""
    error = record.exc_info[1] if record.exc_info else None
    is_repeat = record.getMessage().startswith("Task run failed with state")
    return not is_repeat and not isinstance(error, RepriseError | FailedRun | CancelledRun)


def _redact(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    if record.exc_info and record.exc_info[0]:
        record.exc_text = redact(logging.Formatter().formatException(record.exc_info))
    return True


for _logger in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_logger).addFilter(_drop_repeats)
    logging.getLogger(_logger).addFilter(_redact)
