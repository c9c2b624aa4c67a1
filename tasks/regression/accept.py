"""Making a run the baseline of its job."""

import math
import time
from typing import Any

from prefect_reprise.tasks.config.site_file import site_credentials
from prefect_reprise.tasks.find import find_run, look_up_run, user_name
from prefect_reprise.tasks.models.summary import Summary
from prefect_reprise.tasks.publish import publish
from prefect_reprise.tasks.records import StoredRecord, is_address
from prefect_reprise.tasks.runs.history import note_baseline
from prefect_reprise.tasks.status.summary import summarize
from rank_runtime.errors import BadInput
from rank_runtime.record.binding import current_job_config
from rank_runtime.record.facts import RunFacts
from rank_runtime.record.files import with_version, write_json
from rank_runtime.record.ledger import Ledger
from rank_runtime.s3.history import read_history, set_accepted
from rank_runtime.s3.mirror import UploadCheck
from rank_runtime.s3.store import Store, job_url


def accept(name: str, credentials: str | None) -> dict[str, Any]:
    """Record that later runs of the job are judged against this one, and return that record."""
    if is_address(name) and not look_up_run(name):
        credentials = credentials or site_credentials()
        record, store = StoredRecord(name, credentials), Store(credentials)
        acceptance = _acceptance(record.facts, record.summary())
        if record.address not in (entry.reproduce_dir for entry in read_history(store, job_url(name))):
            raise BadInput(f"{name} is not in its job's history. Where its folder is, run `reprise sync`.")
        set_accepted(store, job_url(name), acceptance)
        return acceptance
    ledger = Ledger(run := find_run(name))
    acceptance = _acceptance(run.facts, summarize(ledger))
    if run.facts.record:  # Other machines judge by the S3 copy, so that must be whole.
        publish(run, UploadCheck.RECEIPT)
        store = Store(credentials or current_job_config(ledger).store.credentials)
        set_accepted(store, job_url(run.facts.record), acceptance)
    write_json(run.accepted_file, with_version(acceptance))
    note_baseline(current_job_config(ledger), run.facts.run_id, acceptance["time"])
    return acceptance


def _acceptance(facts: RunFacts, summary: Summary) -> dict[str, Any]:
    refusal = f"Run {facts.run_id} cannot be a baseline"
    if summary.state != "succeeded":
        raise BadInput(f"{refusal}: it is {summary.state}. Name one that has succeeded.")
    if facts.rerun and facts.part.leaves_out_steps:
        raise BadInput(f"{refusal}: it played only a part of {facts.rerun.original_id}. Accept that.")
    for row in summary.regression.metrics if summary.regression else ():
        if row.value is not None and not math.isfinite(float(row.value)):
            raise BadInput(f"{refusal}, since nothing could be judged by this: {row.text}.")
    return {"run_id": facts.run_id, "job_path": facts.job_path, "user": user_name(), "time": time.time()}
