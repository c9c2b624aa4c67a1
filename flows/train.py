"""resolve config → snapshot code → train element 0..N-1 → reduce → publish"""

from typing import Any

from prefect import flow
from prefect.states import Cancelled, Completed, Failed

from prefect_reprise.flows import steps
from prefect_reprise.flows.attachment import attached, cancel_its_run, folder_of_earlier_try
from prefect_reprise.flows.elements import SNAPSHOT_STEP, element_step
from prefect_reprise.flows.step import call_step, run_step
from prefect_reprise.tasks import control
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.status.summary import describe_failure, summarize
from rank_runtime.errors import RepriseError
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State

_MAX_WARNINGS = 3


@flow(name="train", on_cancellation=[cancel_its_run], persist_result=False)
def train(
    config: str,
    overrides: list[str] | None = None,
    project_dir: str | None = None,
    config_files: list[str] | None = None,
    array: str | None = None,
    subset: list[int] | None = None,
    tags: list[str] | None = None,
    run_folder: str | None = None,
) -> Any:
    """Train every element of a config, then reduce. A retry goes on with the same run.

    Args:
        config: The YAML file, relative to the project.
        overrides: Changes to it, such as job.seed=1.
        project_dir: The user's project. By default, the folder in which the flow starts.
        config_files: Further files, laid over the config in this order.
        array: A sweep file, which sets the elements.
        subset: Only these elements, counted from 0.
        tags: Added to job.tags.
        run_folder: A run that `reprise run` or `reprise resume` has prepared. Leave it empty to start a new one.
    """
    earlier = folder_of_earlier_try()
    try:
        request = Request(
            config, overrides or [], project_dir, tags or [], config_files or [], array, subset or []
        )
        plan = call_step("resolve config", steps.resolve_config, request=request, known=earlier or run_folder)
        run = call_step(SNAPSHOT_STEP, steps.snapshot_code, after=["resolve config"], plan=plan)
    except RepriseError as error:
        return Failed(message=str(error))
    if earlier:
        control.reattach(run)
    with attached(run):
        call_step("publish", steps.publish_record, after=carry_out(run), run=run)
    return final_state(Ledger(run))


def carry_out(run: RunFolder) -> list[str]:
    """Returns the names of its last steps."""
    opening = steps.open_record.submit(run) if run.facts.record else None
    steps.train_array(run)
    ledger = Ledger(run)
    last = [element_step(run, element) for element in run.elements]
    if ledger.array_has_succeeded and run.facts.has_reducer:
        run_step("reduce", steps.reduce, after=last, run=run)
        last = ["reduce"]
    if opening:
        opening.wait()
    return last


def final_state(ledger: Ledger) -> Any:
    run_id = ledger.run.facts.run_id
    if ledger.run_state() is State.SUCCEEDED:
        summary = summarize(ledger)
        warnings = "".join(f" Warning: {text}" for text in summary["warnings"][-_MAX_WARNINGS:])
        return Completed(message=f"Run {run_id} succeeded.{warnings}", data=summary)
    if ledger.is_cancelled:
        return Cancelled(
            message=f"Run {run_id} was cancelled. Retry, or `reprise resume {run_id}`, goes on with it."
        )
    return Failed(message=describe_failure(ledger) or f"Run {run_id} is {ledger.run_state()}.")
