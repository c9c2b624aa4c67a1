"""Running the flow's Prefect tasks in the run's Slurm jobs, through prefect-dask and the run's `SLURMCluster`."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

import dask
from prefect import Task, get_client
from prefect.client.schemas.objects import State, TaskRunResult
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.settings import (
    PREFECT_API_SSL_CERT_FILE,
    PREFECT_API_URL,
    get_current_settings,
    temporary_settings,
)
from prefect.states import Pending, Running
from prefect_dask import DaskTaskRunner

from prefect_reprise.flows import artifacts
from prefect_reprise.flows.server import SERVER_ERRORS, in_thread
from prefect_reprise.tasks.relay import open_relay
from prefect_reprise.tasks.schedulers.dask_cluster import DaskScheduler, open_cluster
from rank_runtime.record.folder import RunFolder
from rank_runtime.slurm.cluster import LOOPBACK, is_loopback

_END_TIMEOUT_S = 15
_SERVER_TIMEOUT_S = 5


@contextmanager
def open_nodes(run: RunFolder) -> Iterator["Nodes"]:
    """Start the run's cluster, and invite its workers. Closing it leaves the jobs running."""
    with ExitStack() as stack:
        scheduler = stack.enter_context(open_cluster(run))
        address, keys = scheduler.address, scheduler.keys
        api = get_current_settings().api
        url, certificate, parts = api.url, api.ssl_cert_file, urlsplit(api.url or "")
        if is_loopback(parts.hostname or LOOPBACK):
            url = None
            # A server without a password must not be opened to the whole cluster.
            if api.auth_string and parts.scheme == "http":
                port = stack.enter_context(open_relay(address, parts.port or 80, keys / "prefect.pem"))
                url, certificate = f"https://{address}:{port}{parts.path}", str(keys / "prefect.pem")
        scheduler.invite_workers(url, certificate)
        # A runner that is given to `@flow` gets duplicated, and would lose its cluster on the way.
        runner = stack.enter_context(DaskTaskRunner(cluster=scheduler.cluster))
        runner.logger.setLevel(logging.WARNING)  # It would name a dashboard that is not there.
        yield Nodes(scheduler, runner, url, certificate)


@dataclass(frozen=True)
class Nodes:
    """The run's cluster, and the way from its workers back to Prefect, if there is one."""

    scheduler: DaskScheduler
    runner: DaskTaskRunner
    prefect_url: str | None
    certificate: str | None

    def submit(
        self, task: Task[..., Any], parameters: dict[str, Any], worker: str, wait_for: Sequence[Any]
    ) -> "NodeTask":
        """`wait_for` holds states. A future whose job has gone would hang the task."""
        # The task takes this process's settings along.
        on_the_node: dict[Any, Any] = {
            PREFECT_API_URL: self.prefect_url,
            PREFECT_API_SSL_CERT_FILE: self.certificate,
        }
        with temporary_settings(on_the_node), dask.annotate(workers=[worker]):
            future = self.runner.submit(task, parameters, wait_for=list(wait_for))
        return NodeTask(task, future, wait_for, partial(self.scheduler.has_worker, worker))


class NodeTask:
    """A task on a worker. If its job dies, nobody ends it in Prefect but the flow, through `end`."""

    def __init__(
        self, task: Task[..., Any], future: Any, wait_for: Sequence[Any], has_worker: Callable[[], bool]
    ) -> None:
        self.state: State[Any] = Pending()
        self._task, self._wait_for, self._has_worker = task, wait_for, has_worker
        self._id, self._future = future.task_run_id, future.wrapped_future
        self._is_over = threading.Event()
        self._ending: threading.Thread | None = None
        self._future.add_done_callback(self._take_state)

    def _take_state(self, future: Any) -> None:
        with suppress(Exception):
            self.state = future.result(timeout=_SERVER_TIMEOUT_S)
        future.release()  # The worker waits for this before it leaves.
        self._is_over.set()

    def wait_while_it_runs(self, timeout_s: float = math.inf) -> bool:
        """Returns whether it has reached its end."""
        deadline = time.monotonic() + timeout_s
        while not self._is_over.wait(0.1) and self._has_worker() and time.monotonic() < deadline:
            pass
        return self.state.is_final()

    def end(self, name: str, state: State[Any], *, at_once: bool = False) -> None:
        """In the background, give the task that state, unless it soon ends by itself."""
        if not self.state.is_final():

            def end_it() -> None:
                if at_once or not self.wait_while_it_runs(_END_TIMEOUT_S):
                    self._force(name, state)

            self._ending = in_thread(end_it)

    def wait(self) -> None:
        if self._ending:
            self._ending.join(_END_TIMEOUT_S + _SERVER_TIMEOUT_S)

    def _force(self, name: str, state: State[Any]) -> None:
        self._future.release()
        with suppress(*SERVER_ERRORS), get_client(sync_client=True) as client:
            try:
                shown = client.read_task_run(self._id).state
            except (
                ObjectNotFound
            ):  # The job has gone before the task began, or before its first report was out.
                upstream = [
                    TaskRunResult(id=each.unwrap().state_details.task_run_id) for each in self._wait_for
                ]
                shown = client.create_task_run(
                    self._task,
                    UUID(flow_run.id),
                    str(self._id),
                    id=self._id,
                    name=name,
                    state=Running(),
                    task_inputs={"wait_for": list(upstream)},
                ).state
            if not (shown and shown.is_final()):
                client.set_task_run_state(self._id, state.model_copy(update={"data": None}), force=True)
            artifacts.delete_progress_bar(self._id)
            state.state_details.task_run_id = self._id
            # A later task that waits for this one reads its result, and Prefect takes None for a lost one.
            self.state = state.model_copy(update={"data": state.data or state.message})
