"""Finding the past runs of a job: on S3 if it has a store, else in its `run_dir`."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.find import known_runs, reprise_home, runs_in
from prefect_reprise.tasks.models.report import PASSED
from prefect_reprise.tasks.records import StoredRecord, is_address
from prefect_reprise.tasks.runs.launch import draft_plan
from prefect_reprise.tasks.runs.origin import Origin
from prefect_reprise.tasks.status.summary import history_entry, status
from rank_runtime.config.schema import Job
from rank_runtime.errors import BadInput, Unverifiable
from rank_runtime.record.files import digest_of, read_json, write_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.s3.history import HistoryEntry, baseline_among, read_history
from rank_runtime.s3.store import Store


def local_history(job_path: str | None) -> list[HistoryEntry]:
    """Return the runs in ./runs and those that this user has launched.

    `job_path` selects one job, or all jobs of a project or a group.
    """
    wanted = (job_path or "").strip("/").split("/") if job_path else []
    runs = (run for run in known_runs(Path("runs")) if run.facts.job_path.split("/")[: len(wanted)] == wanted)
    return [_current_entry(run) for run in runs if not run.facts.is_replay]


def baselines_among(entries: list[HistoryEntry]) -> set[str]:
    """Return the ids of the baselines. A job has a history of its own in each store and each `run_dir`."""
    histories = defaultdict(list)
    for entry in entries:
        histories[entry.job_path, os.path.dirname(entry.reproduce_dir)].append(entry)
    return {baseline.run_id for each in histories.values() if (baseline := baseline_among(each))}


def _current_entry(run: RunFolder) -> HistoryEntry:
    """Return a run's entry with its true state. The ledger alone says `running` even if all its jobs are gone."""
    entry = history_entry(Ledger(run))
    if not State(entry.state).is_final:
        entry.state = str(status(run).state)
    return entry


def history_of(job: Job) -> list[HistoryEntry]:
    """Return the runs of one job, oldest first."""
    if job.store.url and (store := Store(job.store.credentials)).has_credentials:
        return read_history(store, f"{job.store.url}/{job.path}")
    return history_in_run_dir(job)


def history_in_run_dir(job: Job) -> list[HistoryEntry]:
    """Return the runs of one job whose folders are in its `run_dir`, oldest first."""
    return [
        history_entry(Ledger(run)) for run in runs_in(Path(job.run_dir)) if run.facts.job_path == job.path
    ]


def _baseline_note(job: Job) -> Path:
    return (
        reprise_home()
        / "baselines"
        / f"{digest_of(os.fsencode(Path(job.run_dir).resolve() / job.path))}.json"
    )


def note_baseline(job: Job, run_id: str, since: float) -> None:
    """A local history is only its folders. This note outlasts them, so that the loss of a baseline is noticed."""
    with suppress(OSError):
        write_json(_baseline_note(job), {"run_id": run_id, "time": since})


def lost_baseline(job: Job, history: list[HistoryEntry], found: HistoryEntry | None) -> str | None:
    """Return the id of a baseline that is newer than the one that was `found`, and no longer in the history."""
    since = (found.accepted_at or found.became_baseline_at or 0) if found else 0
    if (
        not job.store.url
        and (path := _baseline_note(job)).exists()
        and (note := read_json(path))["time"] > since
    ):
        return None if found and found.run_id == note["run_id"] else str(note["run_id"])
    return None if found else next((entry.baseline for entry in reversed(history) if entry.baseline), None)


def last_passed(earlier: list[HistoryEntry], baseline: HistoryEntry) -> HistoryEntry:
    """Return the newest run that has passed against the baseline and was no experiment, or else the baseline."""
    passed = (each for each in reversed(earlier) if each.regression == PASSED and not each.is_experiment)
    return next((each for each in passed if each.baseline == baseline.run_id), baseline)


def origin_of(run: str | None, request: Request, *, baseline: bool = False) -> Origin:
    """Return what the `reproduce` flow is to repeat: `run`, or else the nightly run or the baseline of a job."""
    if bool(run) == bool(request.config) or (run and baseline):
        raise BadInput(
            "Give either `run`, the run to check, or `config`, whose job's nightly run or `baseline` is checked."
        )
    if run:
        return Origin(run, request.overrides, None, request.project_dir)
    job = draft_plan(request, Site()).job
    is_scheduled = bool(request.trigger and request.trigger.is_scheduled)
    name = baseline_of(job) if baseline else latest_success(job, prefers_scheduled=is_scheduled)
    return Origin(
        name, [f"job.run_dir={job.run_dir}", *request.overrides], job.store.credentials, request.project_dir
    )


def baseline_of(job: Job) -> str:
    """Return the folder or address of the job's baseline, or raise Unverifiable."""
    if entry := baseline_among(history_of(job)) or baseline_among(history_in_run_dir(job)):
        return entry.reproduce_dir
    raise Unverifiable(
        f"{job.path} has no baseline in {job.store.url or job.run_dir}. `reprise accept RUN` sets one."
    )


def latest_success(job: Job, *, prefers_scheduled: bool = False) -> str:
    """Return the folder or address of the job's newest successful nightly run, or raise Unverifiable.

    A run of a deployment comes before any from the command line, and an experiment after any other. A rerun is never
    chosen, or a nightly check would compare each night only with the night before.
    """

    def priority(entry: HistoryEntry) -> tuple[bool, ...]:
        is_scheduled = prefers_scheduled and entry.is_scheduled
        return is_scheduled, bool(entry.deployment), not entry.is_experiment

    newest_first = history_of(job)[::-1]
    for entry in sorted(newest_first, key=priority, reverse=True):
        if entry.run_id and not entry.rerun_of and _has_succeeded(entry, job):
            return entry.reproduce_dir
    raise Unverifiable(f"{job.path} has no successful run in {job.store.url or job.run_dir}.")


def _has_succeeded(entry: HistoryEntry, job: Job) -> bool:
    if entry.state in ("pending", "running") and is_address(entry.reproduce_dir):
        # Only the flow updates the history, and the run may have finished after losing its flow.
        with suppress(BadInput):
            return StoredRecord(entry.reproduce_dir, job.store.credentials).summary().state is State.SUCCEEDED
    return entry.state == State.SUCCEEDED
