"""Giving a new flow to flow runs that have lost theirs, as they do when the worker or the server stops."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Cancelled, Crashed, Scheduled

from prefect_reprise.flows.artifacts import describe_cancel
from prefect_reprise.flows.flow_run import FOLDER_LABEL, RECONNECT_LABEL, close_open_tasks, has_flow
from prefect_reprise.flows.server import SERVER_ERRORS, read_all
from prefect_reprise.flows.stopping import finish_stop
from prefect_reprise.services.deployments import PREFECT
from prefect_reprise.tasks.find import user_name
from rank_runtime.errors import BadInput, RepriseError
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger

_MESSAGE = "Its flow was lost, and `reprise up` has started a new one."


@contextmanager
def reconnecting_later() -> Iterator[list[str]]:
    """Stop the worker in this block. It yields the ids of the running runs.

    The worker may report the flows that end with it as Crashed, so those get a label by which `reconnect` knows them.
    """
    running = list(_own_flow_runs("RUNNING"))
    yield [run.facts.run_id for _, run in running]
    with suppress(*SERVER_ERRORS), get_client(sync_client=True) as client:
        for flow_run, run in running:
            if not has_flow(flow_run.id, run):
                client.update_flow_run_labels(flow_run.id, {RECONNECT_LABEL: True})


def reconnect(env: dict[str, str]) -> tuple[list[str], list[str]]:
    """Try again each flow run whose flow was lost. No element that has failed or was cancelled starts over.

    Returns the ids of the runs that get a new flow, and a hint for each that cannot get one from here.
    """
    reconnected, hints = [], []
    with get_client(sync_client=True) as client:
        for flow_run, run in _own_flow_runs("RUNNING", "CRASHED", "CANCELLING", "PAUSED"):
            state, run_id = flow_run.state, run.facts.run_id
            has_really_crashed = state and state.is_crashed() and not flow_run.labels.get(RECONNECT_LABEL)
            if not state or has_really_crashed or has_flow(flow_run.id, run):
                continue
            close_open_tasks(flow_run)
            if state.is_cancelling() or state.is_paused():  # That may have been asked while no flow listened.
                with suppress(RepriseError):
                    finish_stop(run, state, flow_run.id)
                if state.is_cancelling():
                    client.set_flow_run_state(
                        flow_run.id, Cancelled(message=describe_cancel(run)), force=True
                    )
            elif flow_run.deployment_id or _can_go_on_here(run):
                client.update_flow_run_labels(flow_run.id, {RECONNECT_LABEL: True})
                # A worker takes a deployment's. Prefect's command, for the others, retries only what has ended.
                next_state = Scheduled if flow_run.deployment_id else Crashed
                client.set_flow_run_state(flow_run.id, next_state(message=_MESSAGE), force=True)
                if not flow_run.deployment_id:
                    _retry_here(flow_run, run, env)
                reconnected.append(run_id)
            else:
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
        flow_runs = read_all(client.read_flow_runs, flow_run_filter=wanted, sort=FlowRunSort.ID_DESC)
    for flow_run in (each for each in flow_runs if FOLDER_LABEL in each.labels):
        run = RunFolder(Path(str(flow_run.labels[FOLDER_LABEL])))
        with suppress(OSError, BadInput):
            if run.facts.user == user_name():
                yield flow_run, run
