"""Uploading a run folder to S3. Each uploaded file gets a receipt in the folder, so that it is sent only once."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

from rank_runtime.record import contents
from rank_runtime.record.files import digest_of, only_grows, read_json, with_version, write_json
from rank_runtime.record.folder import REDUCER, CheckpointFolder, RunFolder
from rank_runtime.s3.open_files import being_written
from rank_runtime.s3.store import Store

MANIFEST = "manifest.json"
MAX_ELEMENTS_THAT_SEND_RESULTS = 500
_NUM_THREADS = 8


class UploadCheck(Enum):
    """How to check that a file which has a receipt is still on S3."""

    RECEIPT = auto()
    """Trust the receipt."""
    STORED_DIGEST = auto()
    """Compare the digest in the object's metadata."""
    CONTENT = auto()
    """Download the object and hash it."""


def _receipt_path(run: RunFolder, path: Path) -> Path:
    return (
        run.receipts
        / f"{digest_of(bytes(path.relative_to(run.root) if path.is_relative_to(run.root) else path))}.json"
    )


def _version(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns]


def synced_digest(run: RunFolder, path: Path) -> str | None:
    """Return the file's digest if its current version has been uploaded, and otherwise None."""
    with suppress(FileNotFoundError):
        receipt = read_json(_receipt_path(run, path))
        if receipt["version"] == _version(path):
            return str(receipt["digest"])
    return None


def unsynced(run: RunFolder) -> list[str]:
    """Return the names of the files that have yet to be uploaded."""
    names = [
        contents.name_in_record(run, path) for path in contents.all_files(run) if not synced_digest(run, path)
    ]
    return names or ([] if (run.receipts / MANIFEST).exists() else [MANIFEST])


class Mirror:
    """Keeps a run's copy on S3 up to date with its folder."""

    def __init__(self, run: RunFolder, store: Store, check: UploadCheck = UploadCheck.RECEIPT) -> None:
        assert run.facts.record is not None
        self.repaired: list[str] = []
        """Objects that had arrived once, and were found missing or damaged."""
        self._check = check
        self._run = run
        self._store = store
        self._url = run.facts.record

    def send(self, paths: Iterable[Path]) -> dict[str, str]:
        """Upload the files that have changed, and return the digests of all, by name. It stops at the first failure."""
        digests: dict[str, str] = {}
        files: list[Path] = []
        markers: list[Path] = []
        for path in paths:
            (markers if self._is_commit_marker(path) else files).append(path)
        pool = ThreadPoolExecutor(_NUM_THREADS)
        try:
            for batch in (files, markers):
                sent = pool.map(self._send_one, batch)
                digests |= {
                    self._name(path): digest for path, digest in zip(batch, sent, strict=True) if digest
                }
        finally:
            pool.shutdown(cancel_futures=True)
        return digests

    def send_stable_files(self, paths: list[Path], quiet_s: float) -> dict[str, str]:
        """Like `send`, but skip files that the user's code is still writing. Half a file would replace a whole one."""
        changed = (path for path in paths if not synced_digest(self._run, path))
        skipped = being_written(self._run, changed, quiet_s)
        return self.send(path for path in paths if path not in skipped)

    def send_element(self, element: int, quiet_s: float) -> None:
        """Upload an element's files while it runs, and delete the checkpoints on S3 that the folder no longer has."""
        self.reopen()
        self._delete_old_checkpoints(element, self.send_stable_files(self._files_of(element), quiet_s))

    def _files_of(self, element: int) -> list[Path]:
        run = self._run
        # The launch files cost nothing once they have arrived, and without them no record can be resumed.
        results = contents.results(run) if self._sends_results(element) else []
        written = dict.fromkeys([*results, *contents.journaled_files(run, element)])
        return [*contents.launch_files(run), *contents.element_files(run, element), *written]

    def _sends_results(self, element: int) -> bool:
        """False in a large array, where each element would otherwise scan the shared results of all the others."""
        return element == REDUCER or len(self._run.elements) <= MAX_ELEMENTS_THAT_SEND_RESULTS

    def mark_finished(self, element: int) -> None:
        """Upload the element's files, and then its finished marker.

        Only the supervisor calls it, after recording the element's success. A rank cannot know of that
        success.
        """
        if not self._sends_results(element):
            return
        digests = self.send(self._files_of(element))
        own = {
            name: digest
            for name, digest in digests.items()
            if not name.startswith(("results/", "dump/", "logs/", "outside/"))
        }
        self._put_json(self._name(self._run.finished_marker(element)), {"digests": own})

    def complete(self, summary: dict[str, Any]) -> None:
        """Upload all that is missing, and then the manifest. Call it when the run is over."""
        self.reopen()
        digests = self.send(contents.all_files(self._run))
        self._put_json(MANIFEST, {**summary, "digests": digests})
        write_json(self._run.receipts / MANIFEST, summary)
        for element in self._run.elements_and_reducer:
            self._delete_old_checkpoints(element, digests)

    def reopen(self) -> None:
        """Delete the manifest. Call it before a resumed run changes the files that the manifest lists."""
        if (receipt := self._run.receipts / MANIFEST).exists():
            self._store.delete(f"{self._url}/{MANIFEST}")
            receipt.unlink(missing_ok=True)

    def _name(self, path: Path) -> str:
        return contents.name_in_record(self._run, path)

    def _put_json(self, name: str, data: dict[str, Any]) -> None:
        self._store.put_bytes(f"{self._url}/{name}", json.dumps(with_version(data), indent=1).encode())

    def _is_commit_marker(self, path: Path) -> bool:
        """True for a file whose presence says that others are complete, so it must be uploaded after them."""
        is_marker = path.name in (CheckpointFolder.MANIFEST, CheckpointFolder.PREEMPTION_POINTER)
        return path == self._run.facts_file or (is_marker and path.is_relative_to(self._run.all_checkpoints))

    def _is_on_s3(self, url: str, digest: str) -> bool:
        if self._check is UploadCheck.CONTENT:
            return self._store.holds(url, digest)
        return self._check is UploadCheck.RECEIPT or self._store.digest(url) == digest

    def _send_one(self, path: Path) -> str | None:
        url = f"{self._url}/{self._name(path)}"
        if digest := synced_digest(self._run, path):
            if self._is_on_s3(url, digest):
                return digest
            self.repaired.append(self._name(path))
        try:
            version = _version(path)
            digest = self._store.put_file(url, path)
            if _version(path) != version and not only_grows(path):  # It changed during the upload.
                self._store.delete(url)
                return None
        except FileNotFoundError:  # An old checkpoint was deleted meanwhile.
            return None
        write_json(_receipt_path(self._run, path), {"version": version, "digest": digest})
        return digest

    def _delete_old_checkpoints(self, element: int, sent: dict[str, str]) -> None:
        checkpoints = self._run.checkpoints(element)
        steps = checkpoints.steps()
        if not steps or self._name(checkpoints.at(steps[-1]) / checkpoints.MANIFEST) not in sent:
            return  # Until a newer one has arrived, the old ones are all that the store has.
        folder = self._name(checkpoints.root)
        stored = (name for name in self._store.list(f"{self._url}/{folder}") if name.startswith("step-"))
        stale = [name for name in stored if not (checkpoints.root / name).exists()]
        for name in sorted(stale, key=lambda name: not name.endswith(checkpoints.MANIFEST)):
            self._store.delete(f"{self._url}/{folder}/{name}")
