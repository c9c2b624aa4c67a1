"""Giving a new flow to flow runs that have lost theirs, as they do when the worker or the server stops."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed, Scheduled

from prefect_reprise.flows.artifacts import describe_cancel
from prefect_reprise.flows.flow_run import (
    BISECTION_LABEL,
    FOLDER_LABEL,
    RECONNECT_LABEL,
    close_open_tasks,
    has_flow,
)
from prefect_reprise.flows.server import SERVER_ERRORS, read_all
from prefect_reprise.flows.stopping import finish_stop
from prefect_reprise.services.connection import connected, has_user_configured_server
from prefect_reprise.services.daemons import Daemon
from prefect_reprise.services.deployments import PREFECT
from prefect_reprise.tasks.bisection.folder import BisectionFolder
from prefect_reprise.tasks.bisection.trials import cancel_bisection
from prefect_reprise.tasks.find import lost_process_files, process_files, user_name
from rank_runtime.errors import BadInput, RepriseError
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger

_LOST = "Its process was killed, which does not stop the training. `reprise up` gives it a new one."
_MESSAGE = "Its flow was lost, and `reprise up` has started a new one."


@contextmanager
def reconnecting_later() -> Iterator[list[str]]:
    """Stop the worker in this block. It yields the ids of the runs that go on training.

    The worker may report the flows that end with it as Crashed, so those get a label by which `reconnect` knows them.
    """
    own = [each for each in _own_flow_runs("RUNNING", "CRASHED") if not _has_really_crashed(each[0])]
    runs = (run for _, run in own if isinstance(run, RunFolder))
    yield [run.facts.run_id for run in runs if not Ledger(run).run_state().is_final]
    with suppress(*SERVER_ERRORS), get_client(sync_client=True) as client:
        for flow_run, folder in own:
            if not has_flow(flow_run.id, folder):
                client.update_flow_run_labels(flow_run.id, {RECONNECT_LABEL: True})


def _has_really_crashed(flow_run: FlowRun) -> bool:
    return flow_run.state_type is StateType.CRASHED and not flow_run.labels.get(RECONNECT_LABEL)


def mark_lost_flow_runs() -> None:
    """End the flow runs whose process was killed, which Prefect would show as running for ever."""
    with Daemon("reconnect").locked(), get_client(sync_client=True) as client:
        for path in lost_process_files():
            with suppress(ObjectNotFound):
                if (flow_run := client.read_flow_run(UUID(path.name))).state_type is StateType.RUNNING:
                    close_open_tasks(flow_run)
                    client.update_flow_run_labels(flow_run.id, {RECONNECT_LABEL: True})
                    client.set_flow_run_state(flow_run.id, Crashed(message=_LOST), force=True)
            path.unlink(missing_ok=True)


def reconnect(env: dict[str, str]) -> tuple[list[str], list[str]]:
    """Try again each flow run whose flow was lost. No element that has failed or was cancelled starts over.

    Returns the ids of the runs that get a new flow, and a hint for each that cannot get one from here.
    """
    reconnected, hints = [], []
    with Daemon("reconnect").locked(), get_client(sync_client=True) as client:
        for flow_run, folder in _own_flow_runs("RUNNING", "CRASHED", "CANCELLING", "PAUSED"):
            state, run = flow_run.state, folder if isinstance(folder, RunFolder) else None
            if not state or _has_really_crashed(flow_run) or has_flow(flow_run.id, folder):
                continue
            close_open_tasks(flow_run)
            (process_files() / str(flow_run.id)).unlink(missing_ok=True)
            if state.is_cancelling() or state.is_paused():  # That may have been asked while no flow listened.
                with suppress(RepriseError):
                    if isinstance(folder, RunFolder):
                        finish_stop(folder, state, flow_run.id)
                    else:
                        cancel_bisection(folder)
                if state.is_cancelling():
                    client.set_flow_run_state(
                        flow_run.id, Cancelled(message=run and describe_cancel(run)), force=True
                    )
            elif flow_run.deployment_id or not run or _can_go_on_here(run):
                client.update_flow_run_labels(flow_run.id, {RECONNECT_LABEL: True})
                # A worker takes a deployment's. Prefect's command, for the others, retries only what has ended.
                next_state = Scheduled if flow_run.deployment_id else Crashed
                client.set_flow_run_state(flow_run.id, next_state(message=_MESSAGE), force=True)
                if not flow_run.deployment_id:
                    _retry_here(flow_run, folder, env)
                reconnected.append(folder.root.name)
            else:
                run_id = run.facts.run_id
                hints.append(
                    f"Run {run_id} has lost its flow. Where it was launched, run `reprise resume {run_id}`."
                )
                client.update_flow_run_labels(flow_run.id, {RECONNECT_LABEL: False})
                client.set_flow_run_state(flow_run.id, Crashed(message=hints[-1]), force=True)
    return reconnected, hints


def _can_go_on_here(run: RunFolder) -> bool:
    """A new flow starts jobs with this Python, and local ranks on this host. Neither need be the run's own."""
    is_same_python = (
        Path(read_yaml(run.job_env_file)["python"]["executable"]).parent == Path(sys.executable).parent
    )
    return Ledger(run).run_state().is_final or (run.facts.submits_slurm_jobs and is_same_python)


def _retry_here(flow_run: FlowRun, run: RunFolder | BisectionFolder, env: dict[str, str]) -> None:
    flow = "bisect" if isinstance(run, BisectionFolder) else "reproduce" if run.facts.rerun else "train"
    with run.flow_log.open("ab") as log:
        subprocess.Popen(
            [*PREFECT, "flow-run", "retry", str(flow_run.id), "--entrypoint", f"prefect_reprise.{flow}"],
            cwd=run.root,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _own_flow_runs(*state_types: str) -> Iterator[tuple[FlowRun, RunFolder | BisectionFolder]]:
    """This user's flow runs in those states, whose run folders can be seen from here. Subflows are left out."""
    wanted = FlowRunFilter.model_validate(
        {"state": {"type": {"any_": state_types}}, "parent_task_run_id": {"is_null_": True}}
    )
    with get_client(sync_client=True) as client:
        flow_runs = read_all(client.read_flow_runs, flow_run_filter=wanted, sort=FlowRunSort.ID_DESC)
    for flow_run in flow_runs:
        with suppress(OSError, BadInput):
            if path := flow_run.labels.get(BISECTION_LABEL):
                if (bisection := BisectionFolder(Path(str(path)))).plan_file.stat().st_uid == os.getuid():
                    yield flow_run, bisection
            elif (path := flow_run.labels.get(FOLDER_LABEL)) and (
                run := RunFolder(Path(str(path)))
            ).facts.user == user_name():
                yield flow_run, run


if __name__ == "__main__":
    # A server that is down stays so.
    if has_user_configured_server() or Daemon("server").is_running:
        with connected():
            mark_lost_flow_runs()
