"""The tie between a Prefect flow run and a run folder: it carries Retry and Cancel from one to the other."""

import contextvars
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from prefect import get_client
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.context import FlowRunContext
from prefect.exceptions import PrefectException

from prefect_reprise.tasks import control
from prefect_reprise.tasks.jobs import stop_all_jobs
from rank_runtime.errors import RepriseError
from rank_runtime.record.folder import RunFolder, RunFolderGone
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.pid_files import keep_pid_file

_LABEL = "reprise.run_folder"
_ASK_EVERY_S = 3


def _this_flow_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    return context.flow_run


def _folder_of(flow_run: FlowRun) -> str | None:
    with get_client(sync_client=True) as client:
        folder = client.read_flow_run(flow_run.id).labels.get(_LABEL)
    return str(folder) if folder else None


def folder_of_earlier_try() -> str | None:
    return _folder_of(_this_flow_run())


def _is_cancelling(flow_run: FlowRun) -> bool:
    with suppress(httpx.HTTPError, PrefectException), get_client(sync_client=True) as client:
        return client.read_flow_run(flow_run.id).state_type in (StateType.CANCELLING, StateType.CANCELLED)
    return False


@contextmanager
def attached(run: RunFolder) -> Iterator[None]:
    """Enter before anything is queued, so that a retry finds all that this try has started."""
    flow_run = _this_flow_run()
    with get_client(sync_client=True) as client:
        tags = {*flow_run.tags, *run.configs.shared_tags()}
        client.update_flow_run(
            flow_run.id, name=f"{run.facts.job_path} {run.facts.run_id}", tags=sorted(tags)
        )
        client.update_flow_run_labels(flow_run.id, {_LABEL: str(run.root)})
    presence = run.flow_pid_file(uuid.uuid4().hex)
    keep_pid_file(presence)
    run.starting_flow_pid_file(os.getpid()).unlink(missing_ok=True)
    try:
        with obeying_cancel(run):
            yield
    except Exception:
        if not run.is_gone:
            raise
        stop_all_jobs(run)
        raise RunFolderGone(run.root) from None
    finally:
        presence.unlink(missing_ok=True)


@contextmanager
def obeying_cancel(run: RunFolder, *, also_of: RunFolder | None = None) -> Iterator[None]:
    flow_run, is_over = _this_flow_run(), threading.Event()

    # A worker that has seen the server go down no longer delivers Cancel.
    def watch_for_cancel() -> None:
        while not is_over.wait(_ASK_EVERY_S):
            if _is_cancelling(flow_run) or (also_of and Ledger(also_of).is_cancelled):
                control.mark_cancelled(run)
                return

    threading.Thread(target=contextvars.copy_context().run, args=(watch_for_cancel,), daemon=True).start()
    try:
        yield
    except BaseException:
        # Cancel and a plain TERM raise the same exception, and only Cancel may stop the training.
        if _is_cancelling(flow_run):
            control.cancel(run)
        raise
    finally:
        is_over.set()


def cancel_its_run(flow: Any, flow_run: FlowRun, state: Any) -> None:
    """Prefect's `on_cancellation` hook, for a flow that was killed before it could act."""
    if _is_cancelling(flow_run) and (folder := _folder_of(flow_run)):
        with suppress(RepriseError):
            control.cancel(RunFolder(Path(folder)))
