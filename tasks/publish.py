"""Publishing the parts of the S3 copy that no rank writes: the launch files, the manifest and the history."""

from collections.abc import Iterator
from contextlib import contextmanager

from yaml import YAMLError

from prefect_reprise.tasks.config.site_file import site_credentials
from prefect_reprise.tasks.status.summary import history_entry, summarize
from rank_runtime.errors import BadInput
from rank_runtime.outputs import contents
from rank_runtime.record import space
from rank_runtime.record.binding import current_job_config
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.notes import add_note
from rank_runtime.s3 import history
from rank_runtime.s3.content import MIN_UNCHANGED_S
from rank_runtime.s3.mirror import Mirror, UploadCheck
from rank_runtime.s3.receipts import final_digests
from rank_runtime.s3.store import Store, StoreError


def store_of(ledger: Ledger) -> Store:
    if not ledger.run.facts.record:
        raise BadInput(f"{ledger.run.facts.run_id} was launched without a store, so it has no S3 copy.")
    try:
        return Store(current_job_config(ledger).store.credentials)
    except (OSError, YAMLError, KeyError, TypeError):  # The config is among what `sync` has to bring back.
        return Store(site_credentials())


def begin_record(run: RunFolder) -> None:
    """Send the launch files and the history entry, if the run has a store. A failure leaves a warning."""
    if run.facts.record:
        with _warn_on_store_error(run):
            ledger = Ledger(run)
            store = store_of(ledger)
            mirror = Mirror(run, store)
            mirror.reopen()
            mirror.send(contents.launch_files(run))
            history.add_entry(store, history_entry(ledger))


def finish_record(run: RunFolder) -> None:
    """Complete the S3 copy. A failure leaves a warning."""
    space.release_reserve(run)
    if run.facts.record:
        with _warn_on_store_error(run):
            publish(run)


def publish(run: RunFolder, check: UploadCheck = UploadCheck.STORED_DIGEST) -> list[str]:
    """Send what the S3 copy lacks, and return the names of repaired objects. A run that is over gets its manifest."""
    ledger = Ledger(run)
    store = store_of(ledger)
    mirror = Mirror(run, store, check, final_digests(ledger))
    if ledger.run_state().is_final:
        mirror.complete(summarize(ledger).as_json())
    else:
        mirror.reopen()
        mirror.send_stable_files(contents.all_files(run), MIN_UNCHANGED_S if ledger.open_claims() else 0)
    history.add_entry(store, history_entry(ledger))
    if mirror.damaged and check is not UploadCheck.CONTENT:
        text = f"{mirror.damaged[0]} differs from what was recorded. `reprise sync {run.facts.run_id}` repairs it."
        add_note(run, "damaged", text)
    return sorted(mirror.repaired)


@contextmanager
def _warn_on_store_error(run: RunFolder) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        add_note(
            run, "store", f"The S3 copy is incomplete. `reprise sync {run.facts.run_id}` repairs it. {error}"
        )
