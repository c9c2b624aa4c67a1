"""The `reproduce` flow: restore the record → train and reduce again → compare → locate → publish."""

from typing import Any

from prefect import flow
from prefect.states import Completed, Failed

from prefect_reprise.flows import artifacts
from prefect_reprise.flows.decorators import entry_point, uncached_task
from prefect_reprise.flows.flow_run import FLOW_OPTIONS, attached, attached_folder, trigger
from prefect_reprise.flows.naming import identify_refused
from prefect_reprise.flows.steps import run_steps
from prefect_reprise.flows.train import final_state
from prefect_reprise.tasks.config.overrides import split_boxes
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.find import find_run
from prefect_reprise.tasks.models.verdict import Answer, Verdict, verdict_of
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.history import origin_of
from prefect_reprise.tasks.runs.rerun import RerunOptions, plan_rerun
from rank_runtime.errors import RepriseError, Unverifiable
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger


@flow(name="reproduce", **FLOW_OPTIONS)
@entry_point
def reproduce(
    run: str | None = None,
    config: str | None = None,
    overrides: list[str] | None = None,
    project_dir: str | None = None,
    steps: int | None = None,
    from_step: int | None = None,
    tolerance: float | None = None,
    locate: bool = False,
    run_folder: str | None = None,
    interrupt_at: int | None = None,
    rebuild: bool = False,
    baseline: bool = False,
) -> Any:
    """Train a run again from its record, and say whether it comes out the same.

    Args:
        run: A run folder, a run id or a record's s3:// address.
        config: If there is no `run`: a config file, whose job's latest successful nightly run is taken.
        overrides: Changes for the rerun, such as job.scheduler.slurm.partition=night.
        project_dir: The user's project. By default, the folder in which the flow starts.
        steps: Check only this many steps.
        from_step: Start from the stored checkpoint of this step.
        tolerance: For other hardware: the relative difference to allow. The verdict is then at best "close".
        locate: After a divergence, replay twice to find the first module that differs.
        run_folder: A rerun that `reprise rerun` has prepared. Leave it empty otherwise.
        interrupt_at: Kill the rerun after this step, to show whether the code resumes exactly.
        rebuild: Build the recorded Python environment with uv, and rerun in that.
        baseline: With `config`: replay the job's baseline, which shows drift. `steps` keeps that short.
    """
    request = Request("" if run else config or "", split_boxes(overrides), project_dir, trigger=trigger())
    options = RerunOptions(steps, from_step, tolerance, interrupt_at, locate, rebuild)
    try:
        rerun = restore_record(run, request, baseline, options, existing_run=attached_folder() or run_folder)
    except RepriseError as error:
        identify_refused(request, run)
        if not isinstance(error, Unverifiable):
            raise
        artifacts.show_verdict(verdict := Verdict.unverifiable(error), run or request.config)
        return _state_of(verdict)
    with attached(rerun):
        run_steps(rerun)
    if Ledger(rerun).is_cancelled:
        return final_state(Ledger(rerun))
    return _state_of(verdict_of(rerun) or Verdict.unverifiable("the rerun was cut off before its verdict"))


@uncached_task("restore record")
def restore_record(
    run: str | None, request: Request, baseline: bool, options: RerunOptions, existing_run: str | None
) -> RunFolder:
    """Make the rerun's folder from the original's record, unless the rerun exists."""
    if existing_run:
        return find_run(existing_run)
    return create_run(plan_rerun(origin_of(run, request, baseline=baseline), options))


def _state_of(verdict: Verdict) -> Any:
    if not verdict.exit_code:
        return Completed(message=verdict.describe(), data=verdict.as_json())
    return Failed(name="Diverged" if verdict.answer is Answer.DIVERGED else None, message=verdict.describe())
