"""find the record → train again → compare → locate → report"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from prefect import flow
from prefect.states import Completed, Failed

from prefect_reprise.flows.attachment import attached, cancel_its_run, folder_of_earlier_try, obeying_cancel
from prefect_reprise.flows.elements import SNAPSHOT_STEP
from prefect_reprise.flows.step import call_step, step
from prefect_reprise.flows.steps import publish_record
from prefect_reprise.flows.train import carry_out, final_state
from prefect_reprise.flows.verdicts import announce_verdict, plot_verdict
from prefect_reprise.tasks import control
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.plan import draft_plan
from prefect_reprise.tasks.reruns.history import latest_success
from prefect_reprise.tasks.reruns.origin import Origin
from prefect_reprise.tasks.reruns.records import Record
from prefect_reprise.tasks.reruns.rerun import create_replay, create_rerun, original_of
from prefect_reprise.tasks.runs import find_run
from prefect_reprise.tasks.verify.compare import compare
from prefect_reprise.tasks.verify.locate import locate as read_traces
from prefect_reprise.tasks.verify.locate import no_module
from prefect_reprise.tasks.verify.verdict import Answer, Divergence, Verdict, describe, exit_code_of
from rank_runtime.errors import BadInput, RepriseError, Unverifiable
from rank_runtime.record.files import with_version, write_json
from rank_runtime.record.folder import REDUCER, RunFolder
from rank_runtime.record.ledger import Ledger, add_note


@flow(name="reproduce", on_cancellation=[cancel_its_run], persist_result=False)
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
) -> Any:
    """Train a run again from its record, and say whether it comes out the same.

    Args:
        run: A run folder, a run id or a record's s3:// address.
        config: In place of `run`: a config file, whose job's latest successful run is taken.
        overrides: Changes for the rerun, such as job.scheduler.slurm.partition=night.
        project_dir: The user's project. By default, the folder in which the flow starts.
        steps: Check only this many steps.
        from_step: Start from the stored checkpoint of this step.
        tolerance: For other hardware: the relative difference to allow. The verdict is then at best "close".
        locate: After a divergence, replay twice to find the first module that differs.
        run_folder: A rerun that `reprise rerun` has prepared. Leave it empty otherwise.
        interrupt_at: Kill the rerun after this step, to show whether the code resumes exactly.
    """
    earlier = folder_of_earlier_try()
    request = Request(config or "", overrides or [], project_dir)
    options = {
        "steps": steps,
        "from_step": from_step,
        "tolerance": tolerance,
        "locate": locate,
        "interrupt_at": interrupt_at,
    }
    try:
        rerun = call_step(
            SNAPSHOT_STEP,
            restore_record,
            run=run,
            request=request,
            options=options,
            known=earlier or run_folder,
        )
    except Unverifiable as error:
        verdict = Verdict(Answer.UNVERIFIABLE, str(error)).as_json()
        announce_verdict(verdict, run or request.config)
        return Failed(message=describe(verdict))
    except RepriseError as error:
        return Failed(message=str(error))
    if earlier:
        control.reattach(rerun)
    with attached(rerun):
        return _check(rerun)


def _check(rerun: RunFolder) -> Any:
    assert rerun.facts.rerun is not None
    rerun.verdict_file.unlink(missing_ok=True)
    last = carry_out(rerun)
    if Ledger(rerun).is_cancelled:
        call_step("publish", publish_record, after=last, run=rerun)
        return final_state(Ledger(rerun))
    verdict = call_step("compare", compare_with_original, after=last, rerun=rerun)
    if rerun.facts.rerun.locate and verdict.first_divergence:
        verdict = replace(verdict, located=_locate(rerun, verdict.first_divergence))
    result = call_step("report", report, after=["compare"], rerun=rerun, verdict=verdict.as_json())
    call_step("publish", publish_record, after=["report"], run=rerun)
    return (
        Failed(message=describe(result))
        if exit_code_of(result)
        else Completed(message=describe(result), data=result)
    )


def _locate(rerun: RunFolder, divergence: Divergence) -> dict[str, Any]:
    if divergence.step is None or divergence.element in (None, REDUCER):
        return no_module("the first difference is not in a step of an element, so there is nothing to replay")
    assert divergence.element is not None
    text = f"Replaying element {divergence.element} twice, up to step {divergence.step}, with hooks."
    add_note(rerun, "locate", text, is_warning=False)
    replays = []
    for number in (1, 2):
        replays.append(create_replay(rerun, number, divergence.element, divergence.step))
        with obeying_cancel(replays[-1], also_of=rerun):
            carry_out(replays[-1])
    return read_traces(*replays)


@step
def restore_record(
    run: str | None, request: Request, options: dict[str, Any], known: str | None
) -> RunFolder:
    if known:
        return find_run(known)
    if bool(run) == bool(request.config):
        raise BadInput(
            "Give either `run`, the run to check, or `config`, whose latest successful run is checked."
        )
    origin = Origin(run or "", request.overrides, None, request.project_dir)
    if not run:
        job = draft_plan(request, Site()).job
        here = f"job.run_dir={job.run_dir}"
        origin = Origin(
            latest_success(job), [here, *request.overrides], job.store.credentials, request.project_dir
        )
    return create_rerun(origin, **options)


@step
def compare_with_original(rerun: RunFolder) -> Verdict:
    assert rerun.facts.rerun is not None
    try:
        return compare(original_of(rerun), Record(rerun), rerun.facts.rerun.tolerance)
    except BadInput as error:  # The original has gone or changed while the rerun trained.
        return Verdict(Answer.UNVERIFIABLE, str(error))


@step
def report(rerun: RunFolder, verdict: dict[str, Any]) -> dict[str, Any]:
    assert rerun.facts.rerun is not None
    verdict = verdict | {
        "original": rerun.facts.rerun.original,
        "run_id": rerun.facts.run_id,
        "run_dir": str(rerun.root),
    }
    write_json(rerun.verdict_file, with_version(verdict))
    announce_verdict(verdict, rerun.facts.job_path)
    with suppress(BadInput):  # The verdict has said that the original is gone.
        plot_verdict(verdict, original_of(rerun).folder, rerun)
    return verdict
