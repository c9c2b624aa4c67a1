"""Cancel and resume, from the run folder and Slurm alone."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from prefect_reprise.tasks.config.inline_secrets import (
    InlineSecrets,
    load_inline_secrets,
    save_inline_secrets,
)
from prefect_reprise.tasks.config.overrides import apply_overrides, parse_override
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.config.validation import validate_job
from prefect_reprise.tasks.environments.slots import prepare_slots
from prefect_reprise.tasks.find import runs_in
from prefect_reprise.tasks.inputs import changed_inputs
from prefect_reprise.tasks.models.report import report_of
from prefect_reprise.tasks.schedulers.batch_script import check_options
from prefect_reprise.tasks.schedulers.reaper import reap
from prefect_reprise.tasks.schedulers.slurm import may_be_saving, scheduler_of
from rank_runtime.backoff import Backoff
from rank_runtime.config.trees import dotted, merged
from rank_runtime.errors import BadInput, RepriseError
from rank_runtime.record import space
from rank_runtime.record.binding import current_job_config
from rank_runtime.record.entries import Cancel, Resume, Skip
from rank_runtime.record.evaluations import is_evaluating
from rank_runtime.record.files import digest_of
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.record.notes import add_note
from rank_runtime.secrets import redact
from rank_runtime.slurm.commands import SlurmError

CHANGEABLE = (
    "job.scheduler.slurm.",
    "job.scheduler.reducer.slurm.",
    "job.scheduler.evaluator.slurm.",
    "job.recovery.",
)
_CANCEL_TIMEOUT_S = 180


def mark_cancelled(run: RunFolder) -> Ledger:
    """Record the cancel in the ledger. Supervisors and flows act on it when they see it."""
    ledger = Ledger(run)
    if ledger.run_state() is not State.SUCCEEDED or run.lacks_verdict or is_evaluating(run):
        ledger.add(Cancel(generation=ledger.generation))
        for inner in _runs_within(run):
            mark_cancelled(inner)
    return ledger


def _runs_within(run: RunFolder) -> list[RunFolder]:
    return [*runs_in(run.replays), *filter(None, [run.evaluations])]


def refuse_evaluations(run: RunFolder) -> None:
    if run.facts.evaluates:
        raise BadInput(f"These are the evaluations of {run.facts.evaluates}. Name that run.")


def cancel(run: RunFolder) -> None:
    """Mark the run as cancelled and stop its jobs. Returns once none is left, or somebody has resumed the run."""
    ledger = mark_cancelled(run)
    for inner in _runs_within(run) if ledger.is_cancelled else ():
        cancel(inner)
    deadline, problem = time.monotonic() + _CANCEL_TIMEOUT_S, "some are still ending"
    backoff = Backoff(1 if run.facts.submits_slurm_jobs else 0.2, 15, share=0.1)
    scheduler = scheduler_of(run)
    while time.monotonic() < deadline:
        try:
            jobs = reap(ledger)
            if not jobs or not ledger.is_cancelled:
                return
            scheduler.cancel(jobs)
            if may_be_saving(ledger, jobs):
                deadline = time.monotonic() + _CANCEL_TIMEOUT_S
        except SlurmError as error:
            problem = str(error)
        backoff.sleep()
    raise RepriseError(f"The run is marked as cancelled, and its jobs stop when they see that; {problem}.")


def describe_elements(run: RunFolder) -> str:
    return str(run.elements) if run.facts.subset else f"0 to {run.elements[-1]}" if run.elements else "none"


def check_elements(run: RunFolder, elements: Sequence[int]) -> None:
    """Refuse a value of `--element` that the run does not have."""
    for element in (each for each in elements if each not in run.elements):
        raise BadInput(f"--element {element}: this run has {describe_elements(run)}.")


def cancel_elements(run: RunFolder, elements: Sequence[int]) -> None:
    """Cancel these elements and no others. Returns once their ranks have saved and stopped."""
    check_elements(run, elements)
    ledger = Ledger(run)
    for element in (each for each in elements if ledger.state(each) is not State.SUCCEEDED):
        ledger.add(Skip(element=element, generation=ledger.generation))
    deadline, backoff = time.monotonic() + _CANCEL_TIMEOUT_S, Backoff(0.5, 15, share=0.1)
    while any(ledger.state(each) is State.RUNNING and each in ledger.skipped for each in elements):
        if time.monotonic() > deadline:
            raise RepriseError("The elements are marked as cancelled, and some are still ending.")
        backoff.sleep()
        with suppress(SlurmError):
            reap(ledger)


def resume(run: RunFolder, overrides: Sequence[str] = (), revived: Sequence[int] = ()) -> None:
    """Let failed and cancelled elements wait for an attempt again. Finished and running ones are left as they are.

    So is an element that was cancelled by itself, unless it is among the `revived`.
    """
    check_elements(run, revived)
    ledger = Ledger(run)
    changes = _checked_changes(ledger, overrides)
    if run.evaluations:
        _resume_evaluations(run.evaluations, changes.get("job", {}).get("scheduler", {}))
    if ledger.run_state() is State.SUCCEEDED and not ledger.is_cancelled:
        return
    recovery = merged(current_job_config(ledger).model_dump(), changes.get("job", {}))["recovery"]
    space.require_space(run)
    with suppress(SlurmError):
        reap(ledger)  # What happened while nobody watched belongs to the generation that ends here.
    if recovery["check_inputs"] and not ledger.open_claims() and not ledger.array_has_succeeded:
        refuse_changed_inputs(run.facts.run_id, changed_inputs(run))
    prepare_slots(run)
    run.verdict_file.unlink(missing_ok=True)
    run.verdict_draft.unlink(missing_ok=True)
    while not ledger.add(Resume(generation=ledger.generation + 1, overrides=changes, revived=list(revived))):
        ledger.refresh()


def _resume_evaluations(evaluations: RunFolder, scheduler: dict[str, Any]) -> None:
    """Those that have failed or were cancelled get another try, and then the run is judged again."""
    ledger, run = Ledger(evaluations), RunFolder(evaluations.root.parent)
    with suppress(SlurmError):
        reap(ledger)
    if ledger.tally()[State.FAILED] or ledger.halt:
        run.verdict_file.unlink(missing_ok=True)
        if not ((report := report_of(run)) and report.became_baseline_at):
            run.regression_file.unlink(missing_ok=True)
    job = merged(current_job_config(Ledger(run)).model_dump(), {"scheduler": scheduler})
    slurm = validate_job(job).scheduler.for_evaluator().slurm.model_dump()
    overrides = {"job": {"scheduler": {"slurm": slurm}}} if scheduler else {}
    while not ledger.add(Resume(generation=ledger.generation + 1, overrides=overrides)):
        ledger.refresh()


def refuse_changed_inputs(run_name: str, changed: list[str]) -> None:
    if changed:
        raise BadInput(
            f"The input {', '.join(changed)} has changed since the launch, so this would not be the same run. Put it "
            f"back, or go on with the new data in a new run: `reprise fork {run_name}`. If the change does not "
            f"matter, use `reprise resume {run_name} job.recovery.check_inputs=false`."
        )


def _take_secrets_out(run: RunFolder, changes: dict[str, Any]) -> None:
    """Move or refuse the secrets in `changes`, which are stored in the ledger and reach the batch script."""
    typed = InlineSecrets()
    load_inline_secrets(run)
    typed.move_from_setup(changes["job"].get("scheduler", {}))
    for key, value in dotted(changes):
        if isinstance(value, str) and redact(value) != value:
            raise BadInput(
                f"{key}={value} holds a secret, and would be stored. Export the secret in your shell: jobs inherit "
                "it, and a setup line can read it as $NAME."
            )
    save_inline_secrets(run, changes)
    for warning in typed.warnings.values():
        add_note(run, f"secret-{digest_of(warning.encode())}", warning)


def _checked_changes(ledger: Ledger, texts: Sequence[str]) -> dict[str, Any]:
    overrides = [parse_override(text) for text in texts]
    for override in overrides:
        if not override.key.startswith(CHANGEABLE) or override.prefix == "~" or "${" in override.text:
            raise BadInput(
                f"{override.text}: a resumed run keeps its config. Only job.scheduler.slurm.* and "
                "job.recovery.* can be given new, plain values. For anything else, start a new run."
            )
    changes = apply_overrides({}, overrides)
    if overrides:
        _take_secrets_out(ledger.run, changes)
        job = validate_job(merged(current_job_config(ledger).model_dump(), changes["job"]))
        check_options(job)
        if ledger.run.facts.launcher != "external":
            Site().check(job, has_reducer=ledger.run.facts.has_reducer)
    return changes
