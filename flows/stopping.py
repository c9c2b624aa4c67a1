"""Cancel, Pause and Delete in Prefect. Each makes the ranks save and the jobs leave the queue; a lost flow does not."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.client.schemas.objects import State
from prefect.exceptions import Abort, ObjectNotFound, Pause
from prefect.runtime import flow_run
from prefect.states import Cancelled, Suspended

from prefect_reprise.flows import artifacts, results
from prefect_reprise.flows.server import SERVER_ERRORS, in_thread
from prefect_reprise.tasks import control
from prefect_reprise.tasks.pipeline import finish
from rank_runtime.backoff import Backoff
from rank_runtime.record.entries import Resume
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.notes import add_note

_MIN_POLL_S, _MAX_POLL_S = 3, 15  # Prefect Cloud limits the rate of calls.
_STATE_TIMEOUT_S = 5
_DELETED = "Deleted"


@contextmanager
def stopping_on_request(run: RunFolder) -> Iterator[None]:
    """While the block runs, Cancel and Pause in Prefect cancel `run`.

    After Cancel the flow goes on to its usual end. After Pause it exits, and Resume starts a new try.
    """
    own_id, is_over = UUID(flow_run.id), threading.Event()
    # In the UI, a subflow is paused or cancelled through the flow run at the top.
    watched = {own_id, *([UUID(flow_run.root_flow_run_id)] if flow_run.parent_flow_run_id else [])}
    requests: dict[UUID, State[Any]] = {}

    def check() -> None:
        for each in watched:
            if not requests and (state := stop_request(each)):
                if state.name == _DELETED and not Ledger(run).run_state().is_final:
                    add_note(
                        run,
                        f"deleted-{each}",
                        "Its flow run was deleted in Prefect, which has cancelled the run.",
                    )
                control.mark_cancelled(run)
                requests[each] = state
                get_run_logger().info("%s: the ranks save, and the run's jobs leave the queue.", state.name)
                if state.is_paused():
                    _remove_pause_timeout(each, run)

    # Prefect's workers never deliver Pause, and they stop delivering Cancel after an outage of the server.
    def poll() -> None:
        backoff = Backoff(_MIN_POLL_S, _MAX_POLL_S)
        while not is_over.wait(backoff.pause_s):
            check()

    def check_now() -> dict[UUID, State[Any]]:
        in_thread(check).join(_STATE_TIMEOUT_S)  # With the server down, the call would take a minute.
        return requests

    in_thread(poll)
    try:
        with _ignoring_sigterm_if(lambda: own_id in check_now()):  # A worker delivers Cancel as a SIGTERM.
            yield
    except BaseException:  # Prefect raises Pause from the next task that the flow starts.
        for state in list(check_now().values()):
            finish_stop(run, state, own_id)
        raise
    finally:
        is_over.set()
    for state in (state for state in list(requests.values()) if state.is_paused()):
        raise Pause(state=state)
    if own_id in requests and requests[own_id].name == _DELETED:
        raise Abort("The flow run was deleted.")


def stop_request(flow_run_id: UUID) -> State[Any] | None:
    """The flow run's state on the server, if that asks the training to stop."""
    with suppress(*SERVER_ERRORS), get_client(sync_client=True) as client:
        try:
            state = client.read_flow_run(flow_run_id).state
        except ObjectNotFound:
            # A flow run's artifacts outlast it. A server that has lost its database has lost those too.
            return Cancelled(name=_DELETED) if artifacts.find(artifacts.CONFIG_KEY, flow_run_id) else None
        if state and (state.is_cancelling() or state.is_cancelled() or state.state_details.pause_reschedule):
            return state
    return None


def finish_stop(run: RunFolder, request: State[Any], flow_run_id: UUID) -> None:
    """Stop the run and publish it, in place of a flow that cannot. A run that was resumed since is left alone."""

    def was_resumed() -> bool:
        return any(each.time > request.timestamp.timestamp() for each in Ledger(run).all(Resume))

    if not was_resumed():
        control.cancel(run)
    if not was_resumed() and not results.has_results(flow_run_id):
        finish(run)
        artifacts.delete(flow_run_id, only_progress_bars=True)
        results.show_results(run, flow_run_id)


def _remove_pause_timeout(flow_run_id: UUID, run: RunFolder) -> None:
    """The UI insists on a timeout, five minutes by default, after which the server would fail the flow run."""
    message = f"Run {run.facts.run_id} saves and frees its nodes. It stays so until Resume."
    with suppress(*SERVER_ERRORS), get_client(sync_client=True) as client:
        client.set_flow_run_state(flow_run_id, Suspended(message=message), force=True)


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
