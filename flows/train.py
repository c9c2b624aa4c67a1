"""The `train` flow: resolve config → snapshot code → train element 0..N-1 → reduce → check regression → publish.

An element is one training of a sweep, and an attempt is one start of its ranks. The reducer runs once, after
all elements have succeeded.

The flow queues Slurm jobs and watches them. It does not train: each job's batch script starts a supervisor
(`rank_runtime.supervisor`), which claims elements and records their outcomes in the run folder. So jobs that are
queued go on without the flow, and if it is gone they queue the next ones themselves (`tasks.batch_job`).

The command line, `resume`, deployments and subflows call `train`. Reruns call `reproduce`, which shares its steps.
"""

from collections.abc import Sequence
from typing import Any

from prefect import flow, get_run_logger
from prefect.states import Cancelled, Completed, Failed

from prefect_reprise.flows import artifacts, regression
from prefect_reprise.flows.attempts import AttemptWatcher
from prefect_reprise.flows.decorators import entry_point, uncached_task
from prefect_reprise.flows.elements import completed, run_elements
from prefect_reprise.flows.flow_run import FLOW_OPTIONS, add_tags, attached, attached_folder, trigger
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.launch.factory import open_launcher
from prefect_reprise.tasks.plan import Plan, make_plan
from prefect_reprise.tasks.publish import begin_record, finish_record
from prefect_reprise.tasks.regression import check, report
from prefect_reprise.tasks.runs import find_run
from prefect_reprise.tasks.snapshot.create import create_run
from prefect_reprise.tasks.status.hints import next_step
from prefect_reprise.tasks.status.summary import describe_failure, summarize
from rank_runtime.errors import RepriseError
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State, read_note

_MAX_WARNINGS = 3


@flow(name="train", **FLOW_OPTIONS)
@entry_point
def train(
    config: str,
    overrides: list[str] | None = None,
    project_dir: str | None = None,
    config_files: list[str] | None = None,
    array: str | None = None,
    subset: list[int] | None = None,
    tags: list[str] | None = None,
    run_folder: str | None = None,
    script_args: list[str] | None = None,
    multirun: bool = False,
) -> Any:
    """Train every element of a config, then reduce. A retry goes on with the same run.

    Args:
        config: The YAML file or a Python script, relative to the project.
        overrides: Changes to it, such as job.seed=1.
        project_dir: The user's project. By default, the folder in which the flow starts.
        config_files: Further files, merged over the config in this order.
        array: A sweep file, which sets the elements.
        subset: Only these elements, counted from 0.
        tags: Added to job.tags.
        run_folder: A run that `reprise run` or `reprise resume` has prepared. Leave it empty to start a new one.
        script_args: Further arguments for the script, which it gets as they are.
        multirun: Sweep over overrides such as runner.lr=1,2 or job.seed=range(3).
    """
    add_tags(tags or [])
    request = Request(
        config,
        overrides or [],
        project_dir,
        tags or [],
        config_files or [],
        array,
        subset or [],
        script_args=script_args or [],
        trigger=trigger(),
        multirun=multirun,
    )
    # After `reprise run` and on a retry the run exists, and these two steps only find it.
    plan_or_run = resolve_config(request, existing_run=attached_folder() or run_folder)
    run = snapshot_code(plan_or_run)
    with attached(run):
        results = train_and_reduce(run)
        if report.has_limits(run) and Ledger(run).run_state() is State.SUCCEEDED:
            checked = check_regression.submit(run, wait_for=results, return_state=False)
            results = [*results, *completed([checked])]
        publish(run, wait_for=results)
    return final_state(Ledger(run))


def train_and_reduce(run: RunFolder) -> Sequence[Any]:
    """Train the array, then reduce it. Returns the tasks that the next step should wait for."""
    uploads = [upload_snapshot.submit(run)] if run.facts.record else []
    with open_launcher(run) as launcher:  # On Slurm, by default, a dask-jobqueue SLURMCluster.
        results = run_elements(train_element, launcher)
    if run.facts.has_reducer and Ledger(run).array_has_succeeded:
        with open_launcher(run, for_reducer=True) as launcher:
            results = run_elements(reduce, launcher, wait_for=results)
    return [*completed(uploads), *results]


@uncached_task("resolve config")
def resolve_config(request: Request, existing_run: str | None) -> Plan | RunFolder:
    """Compose and check the config. A run that exists keeps the one that it was launched with."""
    return find_run(existing_run) if existing_run else make_plan(request)


@uncached_task("snapshot code")
def snapshot_code(plan_or_run: Plan | RunFolder) -> RunFolder:
    """Make the run folder, with a copy of the code, unless the run exists."""
    run = create_run(plan_or_run) if isinstance(plan_or_run, Plan) else plan_or_run
    get_run_logger().info("Run %s is in %s", run.facts.run_id, run.root)
    return run


@uncached_task("upload snapshot")
def upload_snapshot(run: RunFolder) -> None:
    """Send the config and the code to S3 while the jobs queue."""
    begin_record(run)


@uncached_task("train element", run_name=lambda parameters: parameters["attempt"].name)
def train_element(run: RunFolder, attempt: AttemptWatcher) -> Any:
    """Watches one attempt of one element, from the flow's process, and ends in the attempt's outcome."""
    return attempt.follow(run)


@uncached_task("reduce", run_name=lambda parameters: parameters["attempt"].name)
def reduce(run: RunFolder, attempt: AttemptWatcher) -> Any:
    """Watches one attempt of the reducer, which has a job of its own."""
    return attempt.follow(run)


@uncached_task("check regression")
def check_regression(run: RunFolder) -> Any:
    """Judge the run against its job's baseline, and show the report and the job's trend."""
    result = check.check_regression(run)
    assert result is not None
    regression.show_report(run, result)
    return _state_of_check(run)


@uncached_task("publish")
def publish(run: RunFolder) -> None:
    """Complete the record, and show the results. Failed and cancelled runs are published too."""
    finish_record(run)
    if problem := read_note(run, "store"):
        get_run_logger().warning("%s", problem)
    get_run_logger().info("The record is in %s", run.facts.record or f"{run.root}, and stays local")
    artifacts.show_results(run)


def final_state(ledger: Ledger) -> Any:
    """The flow run's last state, which repeats what the run folder says."""
    run_id = ledger.run.facts.run_id
    if ledger.run_state() is State.SUCCEEDED:
        checked = _state_of_check(ledger.run) if report.has_limits(ledger.run) else Completed()
        if not checked.is_completed():
            return checked
        summary = summarize(ledger)
        warnings = "".join(f" Warning: {text}" for text in summary["warnings"][-_MAX_WARNINGS:])
        judged = f" {checked.message}" if checked.message else ""
        return Completed(message=f"Run {run_id} succeeded.{judged}{warnings}", data=summary)
    if ledger.is_cancelled:
        return Cancelled(message=artifacts.describe_cancel(ledger.run))
    if ledger.run_state() is State.CANCELLED:
        return Cancelled(message=next_step(ledger, None))
    return Failed(message=describe_failure(ledger) or f"Run {run_id} is {ledger.run_state()}.")


def _state_of_check(run: RunFolder) -> Any:
    if not (result := report.stored_report(run)):
        return Failed(message=f"Run {run.facts.run_id} has trained, but its regression check has failed.")
    if not report.exit_code_of(result):
        return Completed(message=report.headline(result))
    message = report.describe(result, run.facts.run_id)
    name = "Regressed" if result["verdict"] == "regressed" else None
    return Failed(name=name, message=message, data=RepriseError(message))
