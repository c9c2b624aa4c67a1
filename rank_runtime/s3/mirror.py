"""Uploading a run folder to S3. A file that differs from its recorded digest is never sent."""

import json
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

from rank_runtime.config.elements import REDUCER
from rank_runtime.outputs import contents, digests
from rank_runtime.record.checkpoints import CheckpointFolder
from rank_runtime.record.files import (
    digest_of,
    files_under,
    only_grows,
    version_of,
    with_version,
    write_atomically,
    write_json,
)
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.notes import add_note
from rank_runtime.s3.content import BLOCK_BYTES, Content, being_written, holds_secret, is_user_file
from rank_runtime.s3.receipts import MANIFEST, remember, synced_digest, write_receipt
from rank_runtime.s3.store import Store
from rank_runtime.secrets import unmistakable_secrets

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


def content_of(run: RunFolder, path: Path) -> Content:
    """Return the file as it goes to S3. The user's code may have written a key into it, with its arguments."""
    return Content(path, unmistakable_secrets() if is_user_file(run, path) else ())


class Mirror:
    """Keeps a run's copy on S3 up to date with its folder."""

    def __init__(
        self,
        run: RunFolder,
        store: Store,
        check: UploadCheck = UploadCheck.RECEIPT,
        final: Mapping[str, str] | None = None,
    ) -> None:
        """`final` has the digests of files that will not be written again, beyond those of the launch."""
        assert run.facts.record is not None
        self.repaired: list[str] = []
        """Objects that had arrived once, and were found missing or damaged."""
        self.damaged: list[str] = []
        """Files that were not sent, since they differ from their recorded digests."""
        self._check, self._run, self._store, self._url = check, run, store, run.facts.record
        self._final = {**(final or {}), **run.facts.digests}
        self._uploads = run.receipts / "uploads"
        self._sending_shared = threading.Lock()

    def send(self, paths: Iterable[Path]) -> dict[str, str]:
        """Upload the files that have changed, and return the digests of all, by name. It stops at the first failure."""
        sent: dict[str, str] = {}
        files: list[Path] = []
        markers: list[Path] = []
        for path in paths:
            (markers if self._is_commit_marker(path) else files).append(path)
        pool = ThreadPoolExecutor(_NUM_THREADS)
        try:
            for batch in (files, markers):
                whole = [path for path in batch if batch is files or self._may_commit(path, sent)]
                results = zip(whole, pool.map(self._send_one, whole), strict=True)
                sent |= {self._name(path): digest for path, digest in results if digest}
        finally:
            pool.shutdown(cancel_futures=True)
        return sent

    def send_stable_files(self, paths: list[Path], quiet_s: float) -> dict[str, str]:
        """Like `send`, but skip files that the user's code is still writing. Half a file would replace a whole one."""
        changed = (path for path in paths if not synced_digest(self._run, path))
        skipped = being_written(self._run, changed, quiet_s)
        return self.send(path for path in paths if path not in skipped)

    def send_element(self, element: int, quiet_s: float) -> None:
        """Upload an element's files while it runs, and delete the checkpoints on S3 that the folder no longer has."""
        self.reopen()
        self._uploads = self._run.receipts / "uploads" / str(element)
        self._abort_uploads()
        self._delete(self._old_names(element, self.send_stable_files(self._files_of(element), quiet_s)))

    def _files_of(self, element: int) -> list[Path]:
        run = self._run
        # The launch files cost nothing once they have arrived, and without them no record can be resumed.
        results = contents.results(run) if self._sends_results(element) else []
        written = dict.fromkeys([*results, *contents.journaled_files(run, element)])
        written |= dict.fromkeys(run.evaluated(element).glob("step-*"))
        return [*contents.launch_files(run), *contents.element_files(run, element), *written]

    def _sends_results(self, element: int) -> bool:
        """False in a large array, where each element would otherwise scan the shared results of all the others."""
        return element == REDUCER or len(self._run.elements) <= MAX_ELEMENTS_THAT_SEND_RESULTS

    def mark_finished(self, element: int) -> None:
        """Upload the element's files, and then its finished marker.

        Only the supervisor calls it, after recording the element's success. A rank cannot know of that
        success.
        """
        if self._sends_results(element):
            sent = self.send(self._files_of(element))
            own = {
                name
                for path in contents.element_files(self._run, element)
                if (name := self._name(path)) in sent
            }
            listing = {"digests": {name: sent[name] for name in sorted(own) if not name.startswith("logs/")}}
            self._put_listing(self._name(self._run.finished_marker(element)), listing)

    def complete(self, summary: dict[str, Any]) -> None:
        """Upload all that is missing, and then the manifest. Call it when the run is over."""
        self.reopen()
        self._abort_uploads()
        sent = self.send(contents.all_files(self._run))
        dropped = {
            name for element in self._run.elements_and_reducer for name in self._old_names(element, sent)
        }
        # What the folder has lost stays in the record, from which `sync` brings it back.
        missing = {
            name: digest for name, digest in self._final.items() if name not in sent and name not in dropped
        }
        kept = {
            name: digest
            for name, digest in missing.items()
            if digests.object_name(name) == name and self._store.digest(self._address(name)) == digest
        }
        self._put_listing(MANIFEST, {**summary, "digests": sent | kept})
        write_json(self._run.receipts / MANIFEST, summary)
        self._delete(dropped)

    def reopen(self) -> None:
        """Delete the manifest. Call it before a resumed run changes the files that the manifest lists."""
        if (receipt := self._run.receipts / MANIFEST).exists():
            self._store.delete(self._address(MANIFEST))
            receipt.unlink(missing_ok=True)

    def _name(self, path: Path) -> str:
        return contents.name_in_record(self._run, path)

    def _address(self, name: str) -> str:
        return f"{self._url}/{digests.object_name(name)}"

    def _put_listing(self, name: str, listing: dict[str, Any]) -> None:
        self._store.put_bytes(self._address(name), json.dumps(with_version(listing), indent=1).encode())
        remember(self._run, name, listing)

    def _is_commit_marker(self, path: Path) -> bool:
        """True for a file whose presence says that others are complete, so it must be uploaded after them."""
        is_marker = path.name in (CheckpointFolder.MANIFEST, CheckpointFolder.PREEMPTION_POINTER)
        return path == self._run.facts_file or (is_marker and path.is_relative_to(self._run.all_checkpoints))

    def _may_commit(self, marker: Path, sent: dict[str, str]) -> bool:
        """False for the manifest of a checkpoint that has not arrived whole."""
        if not (folder := digests.CHECKPOINT.match(self._name(marker))):
            return True
        listed = digests.of_checkpoint(marker.parent) or {}
        return bool(listed) and all(
            sent.get(f"{folder[0]}/{name}") == digest for name, digest in listed.items()
        )

    def _expected_digest(self, name: str) -> str | None:
        if folder := digests.CHECKPOINT.match(name):
            listed = digests.of_checkpoint(self._run.root / folder[0])
            return "unknown" if listed is None else listed.get(name[folder.end() + 1 :])
        return self._final.get(name)

    def _is_on_s3(self, url: str, digest: str) -> bool:
        if self._check is UploadCheck.CONTENT:
            return self._store.holds(url, digest)
        return self._check is UploadCheck.RECEIPT or self._store.digest(url) == digest

    def _send_one(self, path: Path) -> str | None:
        if digests.object_name(name := self._name(path)) == name:
            return self._send_file(path)
        with self._sending_shared, suppress(FileNotFoundError):
            found, digest = path.stat(), self._expected_digest(name) or ""
            if not synced_digest(self._run, path) and self._store.has(
                self._address(name), digest, found.st_size
            ):
                write_receipt(self._run, path, version_of(found), digest)
            return self._send_file(path)
        return None

    def _send_file(self, path: Path) -> str | None:
        url = self._address(name := self._name(path))
        if (known := synced_digest(self._run, path)) and self._is_on_s3(url, known):
            return known
        try:
            version, content = version_of(path.stat()), content_of(self._run, path)
            if (known or self._expected_digest(name) or content.digest) != content.digest:
                self.damaged += [name] if path.exists() else []
                return None
            if self._withholds(path) or (version_of(path.stat()) != version and not only_grows(path)):
                return None
            with self._noting_upload(url, content.size):
                self._store.put_content(url, content)
            if content.size >= BLOCK_BYTES and version_of(path.stat()) != version and not only_grows(path):
                self._store.delete(url)  # It changed during the upload, and so holds neither version.
                return None
        except FileNotFoundError:  # An old checkpoint was deleted meanwhile.
            return None
        self.repaired += [name] if known else []
        write_receipt(self._run, path, version, content.digest)
        return content.digest

    def _withholds(self, path: Path) -> bool:
        """Stars would break a compressed file, and a checkpoint would no longer match its digests."""
        name, is_users = self._name(path), is_user_file(self._run, path)
        is_checked = is_users or path.is_relative_to(self._run.all_checkpoints)
        if not is_checked or not holds_secret(path, unmistakable_secrets(), may_be_masked=is_users):
            return False
        text = f"{name} holds a secret that cannot be masked, so it is not sent to S3. Keep keys out of what you save."
        add_note(self._run, "withheld", text)
        return True

    @contextmanager
    def _noting_upload(self, url: str, size: int) -> Iterator[None]:
        """The parts of an upload whose process is killed stay on S3, unlisted and billed, until it is aborted."""
        note = self._uploads / digest_of(url.encode(errors="surrogateescape"))
        if size >= BLOCK_BYTES:
            write_atomically(note, url)
        yield
        if size >= BLOCK_BYTES:
            note.unlink(missing_ok=True)

    def _abort_uploads(self) -> None:
        for note in files_under(self._uploads):
            self._store.abort_uploads(note.read_text(errors="surrogateescape"))
            note.unlink(missing_ok=True)

    def _old_names(self, element: int, sent: dict[str, str]) -> list[str]:
        """Return the objects of the checkpoints that the folder has given up, once a newer one has arrived whole."""
        checkpoints = self._run.checkpoints(element)
        steps = checkpoints.steps()
        if not steps or self._name(checkpoints.at(steps[-1]) / checkpoints.MANIFEST) not in sent:
            return []
        folder = self._name(checkpoints.root)
        stored = (name for name in self._store.list(self._address(folder)) if name.startswith("step-"))
        return [
            f"{folder}/{name}" for name in stored if is_given_up(self._run, element, name.partition("/")[0])
        ]

    def _delete(self, names: Iterable[str]) -> None:
        for name in sorted(names, key=lambda name: not name.endswith(CheckpointFolder.MANIFEST)):
            self._store.delete(self._address(name))


def is_given_up(run: RunFolder, element: int, folder: str) -> bool:
    """Whether a checkpoint's folder is gone on purpose: a newer one has replaced it, or its script has started over."""
    checkpoints = run.checkpoints(element)
    if (checkpoints.root / folder).exists() or not folder.startswith("step-"):
        return False
    is_older = any(checkpoints.at(step).name > folder for step in checkpoints.steps())
    return is_older or any(run.work(element).parent.glob(f"*/{folder}"))
