"""Opening a run's record, either in its folder or fetched from S3, and checking it for damage."""

import json
import math
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from prefect_reprise.tasks.find import find_run
from prefect_reprise.tasks.models.summary import ElementRow, Summary
from prefect_reprise.tasks.snapshot.private import reveal_secrets
from prefect_reprise.tasks.status.summary import summarize
from rank_runtime.config.elements import REDUCER
from rank_runtime.config.paths import nearest_folder
from rank_runtime.errors import BadInput
from rank_runtime.outputs import contents, digests
from rank_runtime.record.entries import Outcome
from rank_runtime.record.facts import RunFacts
from rank_runtime.record.files import (
    check_version,
    digest_of,
    digest_of_file,
    link_or_copy,
    read_json,
    read_yaml,
    write_json,
)
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.s3.receipts import MANIFEST
from rank_runtime.s3.store import NoSuchObject, Store

_SUMMARY = "summary.json"


@dataclass(frozen=True)
class Record:
    """The files of a run, laid out as a run folder whether or not it ran here."""

    folder: RunFolder
    damaged_checkpoints: dict[Path, str] = field(default_factory=dict)
    """The checkpoints that were left out of a fetched record, each with what is wrong with it."""
    scratch: tempfile.TemporaryDirectory[str] | None = None
    """Holds a fetched record's folder, which so lasts as long as this object."""

    @cached_property
    def summary(self) -> Summary:
        fetched = self.folder.root / _SUMMARY
        return (
            Summary.model_validate(read_json(fetched)) if fetched.exists() else summarize(Ledger(self.folder))
        )

    @property
    def end(self) -> float:
        """A time at or after the run's end, or infinity if that is not known."""
        if not self.folder.ledger.exists():
            return read_json(self.folder.root / _SUMMARY).get("end") or math.inf
        ledger = Ledger(self.folder)
        return (
            math.inf if ledger.open_claims() else max((each.time for each in ledger.all(Outcome)), default=0)
        )

    @cached_property
    def inputs(self) -> dict[str, dict[str, Any]]:
        """What was recorded of each input, by its name."""
        return dict(read_yaml(self.folder.job_env_file)["inputs"])

    def check(self) -> None:
        """Raise BadInput if a file that was written at launch is missing or has changed."""
        for name, digest in self.folder.facts.digests.items():
            path = contents.path_in_folder(self.folder, name)
            if not path.is_file() or digest_of_file(path) != digest:
                raise _damaged(self.folder.facts.run_id, name, "is missing or differs from what was recorded")

    def unpack_code(self, into: Path) -> None:
        """Extract what `into` lacks of the snapshot. Raise BadInput if the archive is damaged, or leads out."""
        try:
            with tarfile.open(self.folder.code_archive) as archive:
                for member in archive:
                    if member.name.startswith("/"):  # The filter would quietly make it relative.
                        raise tarfile.AbsolutePathError(member)
                missing = [member for member in archive if not os.path.lexists(into / member.name)]
                archive.extractall(into, missing, filter="data")
            if self.folder.facts.secret_variables:
                reveal_secrets(into / member.name for member in missing)
        except (tarfile.TarError, EOFError, zlib.error) as error:
            raise _damaged(
                self.folder.facts.run_id, self.folder.code_archive.name, f"is refused: {error}"
            ) from None


def _damaged(record: str, name: str, problem: str) -> BadInput:
    return BadInput(f"The record of {record} is damaged: {name} {problem}.")


def is_address(name: str) -> bool:
    return name.startswith("s3://")


def is_needed_to_compare(name: str) -> bool:
    """True for the files of a record that a verdict reads: all but logs and Reprise's own checkpoints."""
    return not name.startswith(("checkpoints/", "evaluations/", "logs/")) or name.split("/")[2:3] == [
        "runner"
    ]


def is_needed_to_compare_training(name: str) -> bool:
    """True for the launch files, and for what the ranks have recorded. That leaves out all weights."""
    return "/" not in name or name.startswith(
        ("added/", "cluster_env/", "evaluated/", "metrics/", "fingerprints/")
    )


class StoredRecord:
    """A run's record on S3. Creating one lists its objects, and `fetch` downloads them."""

    def __init__(self, address: str, credentials: str | None) -> None:
        self.address = address.rstrip("/")
        self._store = Store(credentials)
        if not self._store.has_credentials:
            raise BadInput(
                f"There are no credentials for {address}. Pass --credentials FILE, or set AWS_ACCESS_KEY_ID, "
                "AWS_SECRET_ACCESS_KEY and, for a store of your own, AWS_ENDPOINT_URL."
            )
        self.names = set(self._store.list(self.address))
        if "run.json" not in self.names and MANIFEST not in self.names:
            raise BadInput(f"There is no record at {address}. An address ends in job_runs/<run id>.")
        self._manifest = self._read_json(MANIFEST) if MANIFEST in self.names else None
        self.facts = RunFacts.from_json(self._read_json("run.json"))

    def summary(self) -> Summary:
        """Return the summary in the manifest. Without a manifest, it is estimated from the names of the objects."""
        if self._manifest:
            return Summary.model_validate(self._manifest)
        summary = Summary(
            run_id=self.facts.run_id,
            job_path=self.facts.job_path,
            state=State.RUNNING,
            record=self.address,
            elements=list(map(self._estimate_row, [*self.facts.elements, *self._added_elements()])),
            reducer=self._estimate_row(REDUCER) if self.facts.has_reducer else None,
            warnings=[
                "The record has no manifest: the run is still going, or has lost its flow or its machine."
            ],
        )
        if all(row.state is State.SUCCEEDED for row in summary.rows):
            summary.state = State.SUCCEEDED
        return summary

    def _added_elements(self) -> range:
        with tempfile.TemporaryDirectory() as scratch:
            layout = RunFolder(Path(scratch))
            for name in (name for name in self.names if name.startswith("added/")):
                self._fetch_one(layout, name, None)
            return layout.additions.elements

    def _estimate_row(self, element: int) -> ElementRow:
        layout = RunFolder(Path())
        logs = (name for name in self.names if name.startswith(f"{layout.element_logs(element)}/"))
        attempts = max((int(name.split("/")[2].rpartition("-")[2]) + 1 for name in logs), default=0)
        is_finished = str(layout.finished_marker(element)) in self.names
        state = State.SUCCEEDED if is_finished else State.RUNNING if attempts else State.PENDING
        return ElementRow(index=None if element == REDUCER else element, state=state, attempts=attempts)

    def fetch(self, into: Path, wanted: Callable[[str], bool]) -> Record:
        """Download the files whose names pass `wanted`, and check their digests.

        A damaged checkpoint is left out. Any other damage raises BadInput.
        """
        folder, expected = RunFolder(into), self._expected_digests()
        # Beside the manifest's files there may be objects that the user's code put here.
        names = sorted(filter(wanted, expected if self._manifest else expected.keys() | self.names))
        names = [name for name in names if not digests.object_name(name).startswith(digests.SHARED_FOLDER)]
        damaged: dict[Path, str] = {}

        def fetch_one(name: str) -> None:
            if not (problem := self._fetch_one(folder, name, expected.get(name))):
                return
            if not (checkpoint := digests.CHECKPOINT.match(name)):
                raise _damaged(self.address, name, problem)
            damaged[into / checkpoint[0]] = f"{name} {problem}"

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(fetch_one, names))
        first_copies: dict[str, Path] = {}
        for name, digest in _shared_files(into, names).items():
            if first := wanted(name) and first_copies.get(digest):
                link_or_copy(first, into / name)
            elif wanted(name):
                expected[name] = digest
                fetch_one(name)
                first_copies |= {} if (into / name).parent in damaged else {digest: into / name}
        for checkpoint in damaged:
            shutil.rmtree(checkpoint, ignore_errors=True)
        # S3 gives times in whole seconds, so this rounds up.
        end = self._store.time_of(f"{self.address}/{MANIFEST}") + 1 if self._manifest else None
        write_json(into / _SUMMARY, self.summary().as_json() | {"end": end})
        return Record(folder, damaged)

    def _expected_digests(self) -> dict[str, str]:
        if self._manifest:
            return dict(self._manifest["digests"])
        markers = (self._read_json(name) for name in sorted(self.names) if name.startswith("finished/"))
        return self.facts.digests | {
            name: digest for marker in markers for name, digest in marker["digests"].items()
        }

    def _fetch_one(self, folder: RunFolder, name: str, expected: str | None) -> str | None:
        """Download one object. Return what is wrong with it, or None."""
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise _damaged(self.address, name, "would land outside the run's folder")
        url, path = f"{self.address}/{digests.object_name(name)}", contents.path_in_folder(folder, name)
        if name.endswith("/"):
            return None
        try:
            stored = self._store.get_file(url, path)
        except NoSuchObject:
            # If no digest is expected, the run is still going, and has deleted an old checkpoint since the listing.
            return "is missing" if expected else None
        return None if digest_of_file(path) == (expected or stored) else "differs from its digest"

    def _read_json(self, name: str) -> dict[str, Any]:
        url = f"{self.address}/{name}"
        try:
            content = self._store.get_bytes(url)
            # A copy made by another tool has lost the digest that came with the object.
            if self._store.digest(url) not in ("", digest_of(content)):
                raise ValueError
            return check_version(json.loads(content), url)
        except NoSuchObject:
            raise _damaged(self.address, name, "is missing") from None
        except (ValueError, AttributeError):
            raise _damaged(self.address, name, "cannot be read") from None


def _shared_files(root: Path, names: list[str]) -> dict[str, str]:
    """Return the digests of the files that the fetched checkpoints share, which only their manifests name."""
    folders = sorted({match[0] for name in names if (match := digests.CHECKPOINT.match(name))})
    listed = {
        f"{folder}/{name}": digest
        for folder in folders
        for name, digest in (digests.of_checkpoint(root / folder) or {}).items()
    }
    return {name: digest for name, digest in listed.items() if digests.object_name(name) != name}


def open_record(
    name: str, near: Path, credentials: str | None, wanted: Callable[[str], bool] = is_needed_to_compare
) -> Record:
    """Return the checked record of a run folder, a run id or an address.

    An address is always fetched, even if the run's folder is on this machine. A record can be far larger than /tmp,
    so it goes to the file system of `near`, which need not exist.
    """
    if is_address(name):
        stored = StoredRecord(name, credentials)
        scratch = tempfile.TemporaryDirectory(prefix=".fetching-", dir=nearest_folder(near))
        record = replace(stored.fetch(Path(scratch.name, "record"), wanted), scratch=scratch)
    else:
        record = Record(find_run(name))
    record.check()
    return record
