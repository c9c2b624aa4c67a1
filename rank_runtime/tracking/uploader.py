"""The upload of a rank's files to S3 while it trains. A failed upload is a warning, and the training goes on."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rank_runtime.record.folder import RunFolder
from rank_runtime.record.notes import add_note
from rank_runtime.s3.content import MIN_UNCHANGED_S
from rank_runtime.s3.mirror import Mirror
from rank_runtime.s3.store import JobStore, StoreError

_POLL_EVERY_S = 1
_UPLOAD_EVERY_S = 30
_FINAL_UPLOAD_TIMEOUT_S = 5
UPLOAD_THREAD = "reprise-upload"


@contextmanager
def uploading(
    run: RunFolder,
    store: JobStore | None,
    element: int,
    rank: int,
    *,
    num_nodes: int,
    should_stop_waiting: Callable[[], bool],
) -> Iterator[None]:
    """Upload in the background during the block, and once more after it has succeeded.

    Each rank sends the description of its environment, and rank 0 all else that its element writes. The wait for
    the last upload is cut short once `should_stop_waiting` returns True.
    """
    if store is None or not run.facts.record:
        yield
        return
    mirror = Mirror(run, store.store)
    is_over = threading.Event()

    def upload_or_warn(upload: Callable[[], object]) -> None:
        try:
            upload()
        except (StoreError, OSError) as error:
            add_note(
                run, "store", f"An upload failed, and training goes on. `reprise sync` repairs it. {error}"
            )

    def upload_periodically() -> None:
        upload_or_warn(lambda: mirror.send([run.cluster_env(element, rank)]))
        sent_point, due = "", time.monotonic() + _UPLOAD_EVERY_S
        while rank == 0 and not is_over.wait(_POLL_EVERY_S):
            point = run.checkpoints(element).resume_point()
            if point != sent_point or time.monotonic() > due:
                began = time.monotonic()
                upload_or_warn(lambda: mirror.send_element(element, MIN_UNCHANGED_S))
                # Logs and metrics are sent whole, so the longer they take, the more rarely they go.
                pause_s = max(_UPLOAD_EVERY_S, 10 * (time.monotonic() - began))
                sent_point, due = point, time.monotonic() + pause_s
        if rank == 0:
            upload_or_warn(lambda: mirror.send_element(element, MIN_UNCHANGED_S if num_nodes > 1 else 0))

    thread = threading.Thread(target=upload_periodically, name=UPLOAD_THREAD, daemon=True)
    thread.start()
    yield
    is_over.set()
    while thread.is_alive() and not should_stop_waiting():  # The flow uploads whatever is left.
        thread.join(0.2)
    thread.join(_FINAL_UPLOAD_TIMEOUT_S)


def is_uploading() -> bool:
    """Return whether an upload to S3 or W&B is still running."""
    return any(thread.name == UPLOAD_THREAD for thread in threading.enumerate())
