"""Giving a new flow to flow runs that have lost theirs, as they do when the worker or the server stops."""

import subprocess
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Crashed, Scheduled

from prefect_reprise.flows.flow_run import FOLDER_LABEL, RECONNECT_LABEL
from prefect_reprise.services.deployments import PREFECT
from prefect_reprise.tasks.runs import user_name
from rank_runtime.errors import BadInput
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.pid_files import is_alive

_PAGE = 200
_MESSAGE = "Its flow was lost, and `reprise up` has started a new one."


def mark_for_reconnect() -> list[str]:
    """Call before stopping the worker, which may report its flows as Crashed. Returns the ids of the running runs."""
    running = list(_own_flow_runs("RUNNING"))
    with get_client(sync_client=True) as client:
        for flow_run, _ in running:
            if flow_run.deployment_id:
                client.update_flow_run_labels(flow_run.id, {RECONNECT_LABEL: True})
    return [run.facts.run_id for _, run in running]


def reconnect(env: dict[str, str]) -> list[str]:
    """Try again each flow run whose flow was lost, and return the ids of their runs. No training starts over."""
    lost = [
        (flow_run, run)
        for flow_run, run in _own_flow_runs("RUNNING", "CRASHED")
        if (flow_run.state_type == "RUNNING" or flow_run.labels.get(RECONNECT_LABEL))
        and not any(is_alive(path) for path in run.flow_pid_files() if str(flow_run.id) in path.name)
    ]
    with get_client(sync_client=True) as client:
        for flow_run, run in lost:
            client.update_flow_run_labels(flow_run.id, {RECONNECT_LABEL: True})
            if flow_run.deployment_id:
                client.set_flow_run_state(flow_run.id, Scheduled(message=_MESSAGE), force=True)
            else:  # No worker takes it, and Prefect's command retries only what has ended.
                client.set_flow_run_state(flow_run.id, Crashed(message=_MESSAGE), force=True)
                _retry_here(flow_run, run, env)
    return [run.facts.run_id for _, run in lost]


def _retry_here(flow_run: FlowRun, run: RunFolder, env: dict[str, str]) -> None:
    entrypoint = f"prefect_reprise.{'reproduce' if run.facts.rerun else 'train'}"
    with run.flow_log.open("ab") as log:
        subprocess.Popen(
            [*PREFECT, "flow-run", "retry", str(flow_run.id), "--entrypoint", entrypoint],
            cwd=run.root,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _own_flow_runs(*state_types: str) -> Iterator[tuple[FlowRun, RunFolder]]:
    """This user's flow runs in those states, whose run folders can be seen from here. Subflows are left out."""
    wanted = FlowRunFilter.model_validate(
        {"state": {"type": {"any_": state_types}}, "parent_task_run_id": {"is_null_": True}}
    )
    with get_client(sync_client=True) as client:
        for offset in count(0, _PAGE):
            page = client.read_flow_runs(
                flow_run_filter=wanted, sort=FlowRunSort.ID_DESC, limit=_PAGE, offset=offset
            )
            for flow_run in (each for each in page if FOLDER_LABEL in each.labels):
                run = RunFolder(Path(str(flow_run.labels[FOLDER_LABEL])))
                with suppress(OSError, BadInput):
                    if run.facts.user == user_name():
                        yield flow_run, run
            if len(page) < _PAGE:
                return
