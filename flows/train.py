"""The `train` flow: resolve config → snapshot code → upload → train element 0..N-1 → reduce → check → publish.

An element is one training of a sweep, and an attempt is one start of its ranks. The reducer runs once, after
all elements have succeeded.

The flow makes the run's folder from a `RunPlan`, and takes it through the steps of `tasks.pipeline`, each as a
Prefect task (`steps`). It does not train: each job's batch script starts a supervisor (`rank_runtime.supervisor`),
which claims elements and records their outcomes in the run folder. So the run goes on without the flow.

The command line, `resume`, deployments and subflows call `train`. Reruns call `reproduce`, which has the same steps.
"""

from typing import Any

from prefect import flow, get_run_logger
from prefect.states import Cancelled, Completed, Failed

from prefect_reprise.flows import artifacts
from prefect_reprise.flows.decorators import entry_point, uncached_task
from prefect_reprise.flows.flow_run import FLOW_OPTIONS, attached, attached_folder, trigger
from prefect_reprise.flows.naming import identify_refused
from prefect_reprise.flows.steps import run_steps, state_of_check
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.find import find_run
from prefect_reprise.tasks.models.report import has_limits
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.launch import plan_run
from prefect_reprise.tasks.runs.plan import RunPlan
from prefect_reprise.tasks.status.hints import hint_for
from prefect_reprise.tasks.status.summary import describe_failure, summarize
from rank_runtime.errors import RepriseError
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State

_MAX_WARNINGS = 3
_RETRY_KEEPS_THE_CODE = (
    "A retry keeps the code and the config of the launch. If you have changed those, start a new run: "
    "Run, on the deployment's page, or `reprise run`."
)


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
    request = Request.from_parameters(locals(), project_dir=project_dir, trigger=trigger())
    try:
        # After `reprise run` and on a retry the run exists, and these two steps only find it.
        plan_or_run = resolve_config(request, existing_run=attached_folder() or run_folder)
        run = snapshot_code(plan_or_run)
    except RepriseError:
        identify_refused(request, attached_folder() or run_folder)
        raise
    with attached(run):
        run_steps(run)
    return final_state(Ledger(run))


@uncached_task("resolve config")
def resolve_config(request: Request, existing_run: str | None) -> RunPlan | RunFolder:
    """Compose and check the config. A run that exists keeps the one that it was launched with."""
    return find_run(existing_run) if existing_run else plan_run(request)


@uncached_task("snapshot code")
def snapshot_code(plan_or_run: RunPlan | RunFolder) -> RunFolder:
    """Make the run folder, with a copy of the code, unless the run exists."""
    run = create_run(plan_or_run) if isinstance(plan_or_run, RunPlan) else plan_or_run
    get_run_logger().info("Run %s is in %s", run.facts.run_id, run.root)
    if attached_folder() and not run.facts.is_live:
        get_run_logger().info("No new snapshot is taken. %s", _RETRY_KEEPS_THE_CODE)
    return run


def final_state(ledger: Ledger) -> Any:
    """The flow run's last state, which repeats what the run folder says."""
    run_id = ledger.run.facts.run_id
    if ledger.run_state() is State.SUCCEEDED and not (
        ledger.is_cancelled and (ledger.run.lacks_verdict or ledger.run.evaluations)
    ):
        checked = state_of_check(ledger.run) if has_limits(ledger.run) else Completed()
        if not checked.is_completed():
            return checked
        summary = summarize(ledger)
        warnings = "".join(f" Warning: {text}" for text in summary.warnings[-_MAX_WARNINGS:])
        judged = f" {checked.message}" if checked.message else ""
        return Completed(message=f"Run {run_id} succeeded.{judged}{warnings}", data=summary.as_json())
    if ledger.is_cancelled:
        return Cancelled(message=artifacts.describe_cancel(ledger.run))
    if ledger.run_state() is State.CANCELLED:
        return Cancelled(message=hint_for(ledger, None))
    headline, _, detail = (describe_failure(ledger) or f"Run {run_id} is {ledger.run_state()}.").partition(
        "\n"
    )
    advice = "" if ledger.run.facts.is_live or ledger.halt else _RETRY_KEEPS_THE_CODE
    return Failed(message="\n".join(filter(None, [headline, advice, detail])))
