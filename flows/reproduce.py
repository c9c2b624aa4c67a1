"""The `reproduce` flow: restore the record → train and reduce again → compare → locate → report → publish."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from prefect import flow
from prefect.states import Completed, Failed

from prefect_reprise.flows import artifacts
from prefect_reprise.flows.decorators import entry_point, uncached_task
from prefect_reprise.flows.flow_run import FLOW_OPTIONS, attached, attached_folder, trigger
from prefect_reprise.flows.stopping import stopping_on_request
from prefect_reprise.flows.train import final_state, publish, train_and_reduce
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.reruns.history import origin_of
from prefect_reprise.tasks.reruns.rerun import create_replay, create_rerun, original_of
from prefect_reprise.tasks.runs import find_run
from prefect_reprise.tasks.verify.locate import locate as read_traces
from prefect_reprise.tasks.verify.locate import not_located
from prefect_reprise.tasks.verify.report import compare_rerun, store_verdict
from prefect_reprise.tasks.verify.verdict import Answer, Verdict, describe, exit_code_of
from rank_runtime.errors import BadInput, Unverifiable
from rank_runtime.record.folder import REDUCER, RunFolder
from rank_runtime.record.ledger import Ledger, add_note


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
        config: In place of `run`: a config file, whose job's latest successful nightly run is taken.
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
    request = Request(config or "", overrides or [], project_dir, trigger=trigger())
    options = {
        "steps": steps,
        "from_step": from_step,
        "tolerance": tolerance,
        "locate": locate,
        "interrupt_at": interrupt_at,
        "rebuild": rebuild,
    }
    try:
        rerun = restore_record(run, request, baseline, options, existing_run=attached_folder() or run_folder)
    except Unverifiable as error:
        result = Verdict(Answer.UNVERIFIABLE, str(error)).as_json()
        artifacts.show_verdict(result, run or request.config)
        return _state_of(result)
    with attached(rerun):
        rerun.verdict_file.unlink(missing_ok=True)
        results = train_and_reduce(rerun)
        if Ledger(rerun).is_cancelled:
            publish(rerun, wait_for=results)
            return final_state(Ledger(rerun))
        verdict = compare_with_original(rerun, wait_for=results)
        result = report(rerun, verdict, located=_locate(rerun, verdict))
        publish(rerun, wait_for=[result])
    return _state_of(result)


@uncached_task("restore record")
def restore_record(
    run: str | None, request: Request, baseline: bool, options: dict[str, Any], existing_run: str | None
) -> RunFolder:
    """Make the rerun's folder from the original's record, unless the rerun exists."""
    if existing_run:
        return find_run(existing_run)
    return create_rerun(origin_of(run, request, baseline=baseline), **options)


@uncached_task("compare")
def compare_with_original(rerun: RunFolder) -> Verdict:
    """Compare metrics, fingerprints and files."""
    return compare_rerun(rerun)


def _locate(rerun: RunFolder, verdict: Verdict) -> dict[str, Any] | None:
    """If asked to, replay the diverging element twice with hooks, to find the first module that differs."""
    if not (rerun.facts.rerun and rerun.facts.rerun.locate and (divergence := verdict.first_divergence)):
        return None
    if divergence.step is None or divergence.element is None or divergence.element == REDUCER:
        return not_located(
            "the first difference is not in a step of an element, so there is nothing to replay"
        )
    text = f"Replaying element {divergence.element} twice, up to step {divergence.step}, with hooks."
    add_note(rerun, "locate", text, is_warning=False)
    replays, results = [], list[Any]()
    for number in (1, 2):
        replays.append(prepare_replay(rerun, verdict, number))
        with stopping_on_request(replays[-1], parent=rerun):
            results += train_and_reduce(replays[-1])
    return compare_traces(*replays, wait_for=results)


@uncached_task("prepare replay")
def prepare_replay(rerun: RunFolder, verdict: Verdict, number: int) -> RunFolder:
    """Make a run that plays the diverging element up to the first difference."""
    divergence = verdict.first_divergence
    assert divergence and divergence.element is not None and divergence.step is not None
    return create_replay(rerun, number, divergence.element, divergence.step)


@uncached_task("locate")
def compare_traces(first: RunFolder, second: RunFolder) -> dict[str, Any]:
    """Find the first module whose input or output differs between the two replays."""
    return read_traces(first, second)


@uncached_task("report")
def report(rerun: RunFolder, verdict: Verdict, located: dict[str, Any] | None) -> dict[str, Any]:
    """Store the verdict in the rerun's folder, and show it."""
    result = store_verdict(rerun, replace(verdict, located=located))
    artifacts.show_verdict(result, rerun.facts.job_path)
    with suppress(BadInput):  # The verdict has said that the original is gone.
        artifacts.show_verdict_plot(result, original_of(rerun).folder, rerun)
    return result


def _state_of(result: dict[str, Any]) -> Any:
    if not exit_code_of(result):
        return Completed(message=describe(result), data=result)
    return Failed(name="Diverged" if result["verdict"] == Answer.DIVERGED else None, message=describe(result))
