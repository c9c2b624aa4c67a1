"""The parts of the S3 copy that no rank writes: the launch files, the manifest and the history."""

from collections.abc import Iterator
from contextlib import contextmanager

from rank_runtime.errors import BadInput
from rank_runtime.record import contents, history
from rank_runtime.record.binding import current_job
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, leave_note
from rank_runtime.record.mirror import Mirror
from rank_runtime.record.store import Store, StoreError
from tasks.report.status import summarize


def _store_of(ledger: Ledger) -> Store:
    if not ledger.run.facts.record:
        raise BadInput(f"{ledger.run.facts.run_id} was launched without a store, so it has no S3 copy.")
    return Store(current_job(ledger).store.credentials)


def open_record(run: RunFolder) -> None:
    ledger = Ledger(run)
    store = _store_of(ledger)
    mirror = Mirror(run, store)
    mirror.reopen()
    mirror.send(contents.launch_files(run))
    history.add_entry(store, history.entry_of(ledger))


def publish(run: RunFolder) -> None:
    """Bring the S3 copy level with the folder. A run that is over gets its manifest."""
    ledger = Ledger(run)
    store = _store_of(ledger)
    mirror = Mirror(run, store)
    if ledger.run_state().is_final:
        mirror.complete(summarize(ledger))
    else:
        mirror.reopen()
        mirror.send(contents.all_files(run), trust_receipts=False)
    history.add_entry(store, history.entry_of(ledger))


@contextmanager
def store_may_fail(run: RunFolder) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        leave_note(
            run, "store", f"The S3 copy is incomplete. `reprise sync {run.facts.run_id}` repairs it. {error}"
        )
