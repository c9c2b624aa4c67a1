"""Finding the runs of a job: on S3 where it has a store, else in its `run_dir`."""

from contextlib import suppress
from pathlib import Path

from prefect_reprise.tasks.reruns.records import StoredRecord, is_address
from prefect_reprise.tasks.runs import known_runs, runs_in
from prefect_reprise.tasks.status.summary import status
from rank_runtime.config.schema import Job
from rank_runtime.errors import BadInput, Unverifiable
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.s3.history import HistoryEntry, entry_of, read_history
from rank_runtime.s3.store import Store


def local_history(job_path: str | None) -> list[HistoryEntry]:
    """Of every run in ./runs or launched by this user. A part of a job's path selects all jobs below it."""
    wanted = (job_path or "").strip("/").split("/") if job_path else []
    runs = (run for run in known_runs(Path("runs")) if run.facts.job_path.split("/")[: len(wanted)] == wanted)
    return [_current_entry(run) for run in runs if not (run.facts.rerun and run.facts.rerun.replay)]


def _current_entry(run: RunFolder) -> HistoryEntry:
    """The ledger alone would say `running` of a run whose jobs have all gone."""
    entry = entry_of(Ledger(run))
    return entry if State(entry["state"]).is_final else entry | {"state": status(run)["state"]}


def history_of(job: Job) -> list[HistoryEntry]:
    if job.store.url and (store := Store(job.store.credentials)).has_credentials:
        return read_history(store, f"{job.store.url}/{job.path}")
    return [entry_of(Ledger(run)) for run in runs_in(Path(job.run_dir)) if run.facts.job_path == job.path]


def latest_success(job: Job) -> str:
    """Its folder or address. A rerun is never chosen, or each night would check the night before."""
    for entry in reversed(history_of(job)):
        if "run_id" in entry and not entry["rerun_of"] and _has_succeeded(entry, job):
            return str(entry["reproduce_dir"])
    raise Unverifiable(f"{job.path} has no successful run in {job.store.url or job.run_dir}.")


def _has_succeeded(entry: HistoryEntry, job: Job) -> bool:
    if entry["state"] in ("pending", "running") and is_address(entry["reproduce_dir"]):
        with suppress(BadInput):  # It may have finished after losing its flow, which keeps the history.
            entry = StoredRecord(entry["reproduce_dir"], job.store.credentials).summary()
    return bool(entry["state"] == "succeeded")
