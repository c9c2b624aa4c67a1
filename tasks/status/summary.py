"""A run's state as plain data: what `--json` prints."""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from prefect_reprise.tasks.bad_nodes import blamed_in
from prefect_reprise.tasks.jobs import job_statuses
from prefect_reprise.tasks.status.hints import next_step
from prefect_reprise.tasks.status.timing import time_summary
from prefect_reprise.tasks.status.values import label_of, latest_metrics
from rank_runtime.errors import BadInput
from rank_runtime.record import space
from rank_runtime.record.entries import Action, Cause, Ending, Failure, Note, Outcome
from rank_runtime.record.files import read_json
from rank_runtime.record.folder import REDUCER, RunFolder, element_label
from rank_runtime.record.heartbeat import Heartbeat, read_heartbeat
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.record.pid_files import is_alive, local_process
from rank_runtime.s3 import receipts
from rank_runtime.slurm.commands import JobStatus, SlurmError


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


def _restarts(ledger: Ledger, element: int) -> list[dict[str, int | None]]:
    """Each attempt after the first, with the step at which its loop began.

    That is None if the code has its own loop.
    """
    attempts = range(1, ledger.num_attempts(element))
    heartbeats = {
        attempt: read_heartbeat(ledger.run.attempt(element, attempt).heartbeat(0)) for attempt in attempts
    }
    return [
        {"attempt": attempt, "step": heartbeat.first_step if heartbeat.loop_began_at else None}
        for attempt, heartbeat in heartbeats.items()
        if heartbeat and heartbeat.work_began_at
    ]


def element_summary(ledger: Ledger, element: int) -> dict[str, Any]:
    """One row of the summary."""
    claim, heartbeat = ledger.last_claim(element), latest_heartbeat(ledger, element)
    failure = failure_of(ledger, element)
    survived = ledger.outcomes(element)[: -1 if failure else None]
    return {
        "index": None if element == REDUCER else element,
        "label": label_of(ledger.run, element),
        "state": str(ledger.state(element)),
        "is_skipped": element in ledger.skipped,
        "attempts": ledger.num_attempts(element),
        "error": failure and asdict(failure),
        "survived": list(filter(None, map(_fault_of, survived))),
        "restarts": _restarts(ledger, element),
        "step": heartbeat.step,
        "num_steps": heartbeat.num_steps,
        "steps_per_s": heartbeat.steps_per_s,
        "metrics": latest_metrics(ledger.run, element) if claim else {},
        "job_id": ledger.job_id(claim.allocation) if claim and ledger.run.facts.submits_slurm_jobs else None,
    }


def summarize(ledger: Ledger, gone: Collection[int] = ()) -> dict[str, Any]:
    """The run's state, from its folder alone. `gone` are allocations that have ended without the ledger knowing."""
    run, state = ledger.run, ledger.run_state()
    summary = {
        "run_id": run.facts.run_id,
        "run_dir": str(run.root),
        "job_path": run.facts.job_path,
        "state": str(state),
        "record": run.facts.record,
        "parent": run.facts.parent,
        "rerun_of": run.facts.rerun and run.facts.rerun.original_id,
        "verdict": read_json(run.verdict_file)["verdict"] if run.verdict_file.exists() else None,
        "regression": read_json(run.regression_file) if run.regression_file.exists() else None,
        "reason": describe_failure(ledger, with_detail=False) if state is State.FAILED else None,
        "elements": [element_summary(ledger, element) for element in run.elements],
        "reducer": element_summary(ledger, REDUCER) if run.facts.has_reducer else None,
        "time": time_summary(ledger, time.time(), gone),
        "wandb": _wandb_address(run),
        "bad_nodes": list(map(asdict, blamed_in(ledger))),
        "warnings": [note.text for note in ledger.all(Note) if note.is_warning],
    }
    return _with_unfinished_closed(summary)


def _with_unfinished_closed(summary: dict[str, Any]) -> dict[str, Any]:
    """In a run that is over, show unfinished elements as failed or cancelled, since none of them will run."""
    for row in filter(None, [*summary["elements"], summary["reducer"]]):
        if summary["state"] == State.CANCELLED and row["state"] == State.PENDING:
            row["state"] = str(State.CANCELLED)
        if summary["state"] == State.FAILED and not State(row["state"]).is_final:
            row["state"] = str(State.FAILED if row["attempts"] else State.CANCELLED)
    return summary


def has_live_flow(run: RunFolder, *, only_on_this_host: bool = False) -> bool:
    """Whether a flow is watching the run."""
    is_live = local_process if only_on_this_host else is_alive
    # Look twice: a starting flow swaps its pid file for another, perhaps between the listing and the reading.
    return any(is_live(path) for _ in range(2) for path in run.flow_pid_files())


def status(run: RunFolder) -> dict[str, Any]:
    """The summary, corrected by what Slurm says. It writes nothing."""
    ledger = Ledger(run)
    asked_about = ledger.unended_allocations()
    jobs: dict[int, JobStatus] | None = None
    with suppress(SlurmError):
        jobs = {number: job for number, job in job_statuses(run, asked_about).items() if not job.is_final}
    ledger.refresh()
    lost = {each.number for each in asked_about} - jobs.keys() if jobs is not None else set()
    summary = summarize(ledger, lost)
    for claim in ledger.open_claims():
        job = (jobs or {}).get(claim.allocation)
        if claim.allocation in lost or (job and job.state == "PENDING"):
            row = (
                summary["reducer"]
                if claim.element == REDUCER
                else summary["elements"][run.elements.index(claim.element)]
            )
            row["state"] = str(State.CANCELLED if ledger.is_cancelled else State.PENDING)
    is_over, has_flow = ledger.run_state().is_final, has_live_flow(run)
    needs_resume = not is_over and not has_flow and jobs == {}
    is_queued = not is_over and jobs and all(job.state == "PENDING" for job in jobs.values())
    if needs_resume and not ledger.is_cancelled and (ledger.halt or space.looks_full(run)):
        reason = ledger.halt.reason if ledger.halt else space.describe_no_space(run)
        summary |= {"state": str(State.FAILED), "reason": reason}
    elif needs_resume or is_queued:
        summary["state"] = str(State.CANCELLED if ledger.is_cancelled else State.PENDING)
    is_stuck = needs_resume or summary["state"] in (State.FAILED, State.CANCELLED)
    return _with_unfinished_closed(summary) | {
        "hint": next_step(ledger, summary["reason"]) if is_stuck else None,
        "jobs": [
            {"job_id": job.job_id, "state": job.state, "reason": job.reason} for job in (jobs or {}).values()
        ],
        "has_flow": has_flow,
        "needs_resume": needs_resume,
        "unsynced": receipts.unsynced(run) if run.facts.record else [],
    }
