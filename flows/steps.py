"""The tasks of the `train` flow, each a thin shell around a function in `tasks`."""

from pathlib import Path
from typing import Any

from prefect import get_run_logger

from prefect_reprise.flows.artifacts import announce_run
from prefect_reprise.flows.elements import ElementLog, report_unreported, task_state_of
from prefect_reprise.flows.followers import Followers
from prefect_reprise.flows.step import step
from prefect_reprise.flows.waiting import Waiting
from prefect_reprise.tasks import publish
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.launch.arrays import plain_dispatcher
from prefect_reprise.tasks.launch.dispatcher import Dispatcher
from prefect_reprise.tasks.launch.launchers import plain_launcher
from prefect_reprise.tasks.outputs.outputs import record_outputs
from prefect_reprise.tasks.plan import Plan, make_plan
from prefect_reprise.tasks.runs import find_run
from prefect_reprise.tasks.snapshot.create import create_run
from rank_runtime.record import space
from rank_runtime.record.entries import Note
from rank_runtime.record.folder import REDUCER, RunFolder
from rank_runtime.record.ledger import Ledger, State


@step
def resolve_config(request: Request, known: str | None) -> Plan | Path:
    """A run that exists keeps the config that it was launched with."""
    return find_run(known).root if known else make_plan(request)


@step
def snapshot_code(plan: Plan | Path) -> RunFolder:
    run = create_run(plan) if isinstance(plan, Plan) else RunFolder(plan)
    get_run_logger().info("Run %s is in %s", run.facts.run_id, run.root)
    return run


def train_array(run: RunFolder) -> None:
    """Not a task itself: it runs one for each element, and returns when none can go on."""
    if run.facts.launcher != "dask" or not any(
        Ledger(run).tally()[state] for state in (State.PENDING, State.RUNNING)
    ):
        _dispatch(plain_dispatcher(run), None)
        return
    from prefect_reprise.tasks.launch.dask_cluster import dask_launcher

    with dask_launcher(run) as launcher:
        _dispatch(Dispatcher(run, launcher, for_reducer=False), launcher)


def _dispatch(dispatcher: Dispatcher, dask: Any) -> None:
    followers = Followers(dispatcher.ledger, dask)
    notes, waiting = NoteLog(), Waiting(dispatcher.ledger)
    try:
        for _ in dispatcher.ticks():
            waiting.show(dispatcher.jobs, as_of=dispatcher.refreshed_at)
            followers.look_after()
            notes.catch_up(dispatcher.ledger)
    finally:
        followers.stop()
    report_unreported(dispatcher.ledger, followers.finish())


@step
def reduce(run: RunFolder) -> Any:
    dispatcher = Dispatcher(run, plain_launcher(run), for_reducer=True)
    log = ElementLog(dispatcher.ledger, REDUCER)
    for _ in dispatcher.ticks():
        log.catch_up()
    return task_state_of(dispatcher.ledger, REDUCER)


@step
def open_record(run: RunFolder) -> None:
    with publish.warn_on_store_error(run):
        publish.open_record(run)


@step
def publish_record(run: RunFolder) -> str | None:
    space.spend_reserve(run)
    record_outputs(run)
    if run.facts.record:
        with publish.warn_on_store_error(run):
            publish.publish(run)
        if note := Ledger(run).get(Note, "store"):
            get_run_logger().warning("%s", note.text)
    get_run_logger().info("The record is in %s", run.facts.record or f"{run.root}, and stays local")
    announce_run(run)
    return run.facts.record


class NoteLog:
    def __init__(self) -> None:
        self._told: set[str] = set()

    def catch_up(self, ledger: Ledger) -> None:
        for note in ledger.all(Note):
            if note.topic not in self._told:
                self._told.add(note.topic)
                (get_run_logger().warning if note.is_warning else get_run_logger().info)("%s", note.text)
