"""Reading a run's state from its folder, and correcting it by what Slurm says."""

import time
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime

from prefect_reprise.tasks.models.report import report_of
from prefect_reprise.tasks.models.summary import ElementRow, Evaluation, LiveJob, Restart, Status, Summary
from prefect_reprise.tasks.models.verdict import verdict_of
from prefect_reprise.tasks.schedulers.bad_nodes import blamed_in
from prefect_reprise.tasks.schedulers.slurm import scheduler_of
from prefect_reprise.tasks.status.hints import hint_for
from prefect_reprise.tasks.status.timing import time_summary
from prefect_reprise.tasks.status.values import label_of, latest_metrics
from rank_runtime.config.elements import REDUCER, element_label
from rank_runtime.errors import BadInput
from rank_runtime.record import space
from rank_runtime.record.entries import Action, Cause, Ending, Failure, Note, Outcome
from rank_runtime.record.evaluations import is_evaluating
from rank_runtime.record.files import read_json, read_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.heartbeat import Heartbeat, read_heartbeat
from rank_runtime.record.ledger import Ledger, State, read_entry
from rank_runtime.record.notes import read_check
from rank_runtime.record.pid_files import is_alive, local_process
from rank_runtime.s3 import receipts
from rank_runtime.s3.history import HistoryEntry, Progress
from rank_runtime.slurm.commands import JobStatus, SlurmError

_MAX_WARNINGS_IN_HISTORY = 3


def failure_of(ledger: Ledger, element: int) -> Failure | None:
    """Why the element has failed, if it has."""
    return ledger.outcomes(element)[-1].failure if ledger.state(element) is State.FAILED else None


def describe_failure(ledger: Ledger, *, with_detail: bool = True) -> str | None:
    """Why the run has failed. The first line names the element that failed first."""
    failed = [element for element in ledger.run.elements_and_reducer if ledger.state(element) is State.FAILED]
    if not failed:
        return ledger.halt.reason if ledger.halt else None
    first = min(failed, key=lambda element: ledger.outcomes(element)[-1].time)
    failure = failure_of(ledger, first)
    assert failure is not None
    others = f" ({len(failed) - 1} more failed)" if len(failed) > 1 else ""
    detail = f"\n{failure.detail}" if with_detail else ""
    return f"{element_label(first)} failed: {failure.headline}{others}{detail}".rstrip()


def exit_code(ledger: Ledger) -> int:
    """The exit code of a command that has followed the run to its end."""
    if ledger.run_state() is State.SUCCEEDED:
        return 0
    failed = (element for element in ledger.run.elements_and_reducer if ledger.state(element) is State.FAILED)
    if any(ledger.outcomes(element)[-1].ending is Ending.REFUSED for element in failed):
        return BadInput.exit_code
    return ledger.halt.exit_code if ledger.halt else 1


def latest_heartbeat(ledger: Ledger, element: int) -> Heartbeat:
    """Rank 0's heartbeat in the element's last attempt."""
    claim = ledger.last_claim(element)
    return (claim and read_heartbeat(ledger.run.attempt(element, claim.attempt).heartbeat(0))) or Heartbeat()


def _wandb_address(run: RunFolder) -> str | None:
    """The address of the W&B group that holds the elements' runs."""
    with suppress(FileNotFoundError):
        return (
            f"{run.wandb_url(run.elements[0]).read_text().rpartition('/runs/')[0]}/groups/{run.facts.run_id}"
        )
    return None


def describe_interruption(outcome: Outcome) -> str:
    """Why an attempt has ended that another will follow."""
    if outcome.failure:
        return outcome.failure.headline
    cause = "a signal" if outcome.cause is Cause.NONE else f"a {outcome.cause}"
    why = "it was preempted" if outcome.cause is Cause.PREEMPTION else f"it was interrupted by {cause}"
    return why if outcome.made_progress else f"{why}, and had saved nothing new"


def _fault_of(outcome: Outcome) -> str | None:
    if outcome.action is Action.REQUEUE and not outcome.failure:
        cause = "a signal" if outcome.cause is Cause.NONE else outcome.cause
        return f"attempt {outcome.attempt} was interrupted: {cause}"
    return outcome.failure.headline if outcome.failure else None


def restart_of(run: RunFolder, element: int, attempt: int) -> Restart | None:
    """Return None for a first attempt, and for one that has not reached the user's code."""
    heartbeat = read_heartbeat(run.attempt(element, attempt).heartbeat(0)) if attempt else None
    if not heartbeat or not heartbeat.work_began_at:
        return None
    if (
        element == REDUCER
        and (last := read_entry(run, Outcome, element, attempt - 1))
        and last.action is Action.FINISH
    ):
        return None  # It has run again, for added elements.
    step = heartbeat.first_step if heartbeat.loop_began_at else None
    if check := read_check(run, element, attempt):
        return Restart(attempt=attempt, step=check.step, proof=check.proof, detail=check.detail)
    if step == 0:
        return Restart(attempt=attempt, step=step, detail="it has started over")
    is_ours = run.checkpoints(element).steps()
    detail = (
        "its next steps have not been compared" if is_ours else "the code itself decides what it goes on from"
    )
    return Restart(attempt=attempt, step=step, detail=detail)


def _row_of(ledger: Ledger, element: int) -> ElementRow:
    claim, heartbeat = ledger.last_claim(element), latest_heartbeat(ledger, element)
    failure = failure_of(ledger, element)
    survived = ledger.outcomes(element)[: -1 if failure else None]
    return ElementRow(
        index=None if element == REDUCER else element,
        label=label_of(ledger.run, element),
        state=ledger.state(element),
        is_skipped=element in ledger.skipped,
        attempts=ledger.num_attempts(element),
        error=failure,
        survived=list(filter(None, map(_fault_of, survived))),
        restarts=list(
            filter(
                None,
                (restart_of(ledger.run, element, each) for each in range(1, ledger.num_attempts(element))),
            )
        ),
        step=heartbeat.step,
        num_steps=heartbeat.num_steps,
        steps_per_s=heartbeat.steps_per_s,
        metrics=latest_metrics(ledger.run, element) if claim else {},
        job_id=ledger.job_id(claim.allocation) if claim and ledger.run.facts.submits_slurm_jobs else None,
    )


def summarize(ledger: Ledger, gone: Collection[int] = ()) -> Summary:
    """The run's state, from its folder alone. `gone` are allocations that have ended without the ledger knowing."""
    run, state, verdict = ledger.run, ledger.run_state(), verdict_of(ledger.run)
    summary = Summary(
        run_id=run.facts.run_id,
        run_dir=str(run.root),
        job_path=run.facts.job_path,
        state=state,
        record=run.facts.record,
        parent=run.facts.parent,
        rerun_of=run.facts.rerun.original_id if run.facts.rerun else None,
        verdict=verdict.answer if verdict else None,
        regression=report_of(run),
        reason=describe_failure(ledger, with_detail=False) if state is State.FAILED else None,
        elements=[_row_of(ledger, element) for element in run.elements],
        reducer=_row_of(ledger, REDUCER) if run.facts.has_reducer else None,
        time=time_summary(ledger, time.time(), gone),
        wandb=_wandb_address(run),
        bad_nodes=blamed_in(ledger),
        warnings=[note.text for note in ledger.all(Note) if note.is_warning],
    )
    if run.evaluations:
        _add_evaluations(summary, Ledger(run.evaluations))
    _close_unfinished_rows(summary)
    return summary


def _add_evaluations(summary: Summary, ledger: Ledger) -> None:
    """What goes wrong with them is only a warning to the run."""
    for index, (element, step) in ledger.run.additions.read("origins").items():
        state, attempts, failure = ledger.state(index), ledger.num_attempts(index), failure_of(ledger, index)
        summary.evaluations.append(
            Evaluation(index=index, element=element, step=step, state=state, attempts=attempts, error=failure)
        )
        if failure:
            summary.warnings.append(
                f"The evaluation of element {element} at step {step} failed: {failure.headline}. "
                f"See `reprise logs {ledger.run.facts.run_id} -e {index}`. "
                f"`reprise resume {summary.run_id}` tries again."
            )
    summary.warnings += (f"Evaluator: {note.text}" for note in ledger.all(Note) if note.is_warning)
    summary.warnings += [f"The evaluator gets no jobs: {ledger.halt.reason}"] if ledger.halt else []
    if summary.state is State.SUCCEEDED and not summary.evaluations:
        summary.warnings.append(
            "Nothing was evaluated: Reprise took no checkpoint at a multiple of evaluator.every_steps."
        )


def _close_unfinished_rows(summary: Summary) -> None:
    """In a run that is over, show unfinished elements as failed or cancelled, since none of them will run."""
    for row in summary.rows:
        if summary.state is State.CANCELLED and row.state is State.PENDING:
            row.state = State.CANCELLED
        if summary.state is State.FAILED and not row.state.is_final:
            row.state = State.FAILED if row.attempts else State.CANCELLED


def has_live_flow(run: RunFolder, *, only_on_this_host: bool = False) -> bool:
    """Whether a flow is watching the run."""
    is_live = local_process if only_on_this_host else is_alive
    # Look twice: a starting flow swaps its pid file for another, perhaps between the listing and the reading.
    return any(is_live(path) for _ in range(2) for path in run.flow_pid_files())


def status(run: RunFolder) -> Status:
    """The summary, corrected by what Slurm says. It writes nothing."""
    ledger = Ledger(run)
    asked_about = ledger.unended_allocations()
    jobs, has_answered = dict[int, JobStatus](), False
    with suppress(SlurmError):
        jobs = {
            number: job for number, job in scheduler_of(run).describe(asked_about).items() if not job.is_final
        }
        has_answered = True
    ledger.refresh()
    lost = {each.number for each in asked_about} - jobs.keys() if has_answered else set()
    queued = {number for number, job in jobs.items() if job.state == "PENDING"}
    result = Status(
        **dict(summarize(ledger, lost)),
        jobs=[LiveJob(job_id=job.job_id, state=job.state, reason=job.reason) for job in jobs.values()],
        has_flow=has_live_flow(run),
        unsynced=receipts.unsynced(run) if run.facts.record else [],
    )
    not_live = lost | queued
    not_running = State.CANCELLED if ledger.is_cancelled else State.PENDING
    cut_off = {claim.element for claim in ledger.open_claims() if claim.allocation in not_live}
    for row in (row for row in result.rows if row.element in cut_off):
        row.state = not_running

    if run.evaluations:
        result.jobs += _live_jobs_of(run.evaluations)
    awaits_evaluation = (
        any(each.state is State.CANCELLED for each in result.evaluations) and ledger.is_cancelled
    )
    is_being_judged = ledger.run_state() is State.SUCCEEDED and (
        run.lacks_verdict or awaits_evaluation or is_evaluating(run)
    )
    if is_being_judged:
        result.state = State.CANCELLED if ledger.is_cancelled else State.RUNNING
    is_over = ledger.run_state().is_final and not is_being_judged
    result.needs_resume = not is_over and not result.has_flow and has_answered and not result.jobs
    if result.needs_resume and not ledger.is_cancelled and (ledger.halt or space.looks_full(run)):
        result.state = State.FAILED
        result.reason = ledger.halt.reason if ledger.halt else space.describe_no_space(run)
    elif result.needs_resume or (not is_over and jobs and queued == jobs.keys()):
        result.state = not_running
    if result.needs_resume or result.state in (State.FAILED, State.CANCELLED):
        result.hint = hint_for(ledger, result.reason)
    _close_unfinished_rows(result)
    return result


def _live_jobs_of(run: RunFolder) -> list[LiveJob]:
    with suppress(SlurmError):
        jobs = scheduler_of(run).describe(Ledger(run).unended_allocations()).values()
        return [
            LiveJob(job_id=job.job_id, state=job.state, reason=job.reason) for job in jobs if not job.is_final
        ]
    return []


def history_entry(ledger: Ledger) -> HistoryEntry:
    """The run's entry in its job's history."""
    run, verdict, report = ledger.run, verdict_of(ledger.run), report_of(ledger.run)
    heartbeat = latest_heartbeat(ledger, run.elements[0]) if len(run.elements) == 1 else Heartbeat()
    return HistoryEntry(
        **read_yaml(run.launch_info_file),
        run_id=run.facts.run_id,
        job_path=run.facts.job_path,
        timestamp=datetime.fromtimestamp(run.facts.created, UTC).isoformat(timespec="microseconds"),
        reproduce_dir=run.facts.record or str(run.root),
        state=str(ledger.run_state()),
        parent=run.facts.parent,
        rerun_of=run.facts.rerun.original_id if run.facts.rerun else None,
        verdict=str(verdict.answer) if verdict else None,
        project_dir=run.facts.live_root,
        tags=run.configs.all_tags(),
        progress=Progress(
            num_succeeded=ledger.tally()[State.SUCCEEDED],
            num_elements=len(run.elements),
            step=heartbeat.step,
            num_steps=heartbeat.num_steps,
        ),
        commit=run.facts.commit,
        regression=report.verdict if report else None,
        baseline=report.baseline if report else None,
        metrics=report.means if report else {},
        became_baseline_at=report.became_baseline_at if report else None,
        accepted_at=read_json(run.accepted_file)["time"] if run.accepted_file.exists() else None,
        warnings=[note.text for note in ledger.all(Note) if note.is_warning][-_MAX_WARNINGS_IN_HISTORY:],
    )
