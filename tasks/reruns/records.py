"""Opening a run's record, either in its folder or fetched from S3, and checking it for damage."""

import json
import math
import os
import shutil
import tarfile
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from prefect_reprise.tasks.runs import find_run
from prefect_reprise.tasks.snapshot.private import reveal_secrets
from prefect_reprise.tasks.status.summary import summarize
from rank_runtime.errors import BadInput
from rank_runtime.record import contents
from rank_runtime.record.digests import CHECKPOINT
from rank_runtime.record.entries import Outcome
from rank_runtime.record.facts import RunFacts
from rank_runtime.record.files import (
    check_version,
    digest_of,
    digest_of_file,
    read_json,
    read_yaml,
    write_json,
)
from rank_runtime.record.folder import REDUCER, RunFolder
from rank_runtime.record.ledger import Ledger
from rank_runtime.s3.receipts import MANIFEST
from rank_runtime.s3.store import NoSuchObject, Store

_SUMMARY = "summary.json"


@dataclass(frozen=True)
class Record:
    """The files of a run, laid out as a run folder whether or not it ran here."""

    folder: RunFolder
    damaged_checkpoints: dict[Path, str] = field(default_factory=dict)
    """The checkpoints that were left out of a fetched record, each with what is wrong with it."""

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The state of the run and of its elements, in the form of `reprise status --json`."""
        fetched = self.folder.root / _SUMMARY
        return read_json(fetched) if fetched.exists() else summarize(Ledger(self.folder))

    @property
    def end(self) -> float:
        """A time at or after the run's end, or infinity if that is not known."""
        if not self.folder.ledger.exists():
            return self.summary.get("end") or math.inf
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
    return not name.startswith(("checkpoints/", "logs/")) or name.split("/")[2:3] == ["runner"]


def is_needed_to_compare_training(name: str) -> bool:
    """True for the launch files, and for what the ranks have recorded. That leaves out all weights."""
    return "/" not in name or name.startswith(("cluster_env/", "metrics/", "fingerprints/"))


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

    def summary(self) -> dict[str, Any]:
        """Return the summary in the manifest. Without a manifest, it is estimated from the names of the objects."""
        if self._manifest:
            return {key: value for key, value in self._manifest.items() if key != "digests"}
        layout = RunFolder(Path())

        def row(element: int) -> dict[str, Any]:
            is_finished = str(layout.finished_marker(element)) in self.names
            unknown: dict[str, Any] = {
                **dict.fromkeys(["error", "step", "num_steps", "job_id"]),
                "label": "",
                "metrics": {},
            }
            attempts = {
                name.split("/")[2]
                for name in self.names
                if name.startswith(f"{layout.element_logs(element)}/")
            }
            state = "succeeded" if is_finished else "running" if attempts else "pending"
            return {
                "index": None if element == REDUCER else element,
                "state": state,
                "attempts": max((int(name.rpartition("-")[2]) + 1 for name in attempts), default=0),
                **unknown,
            }

        elements = [row(element) for element in self.facts.elements]
        reducer = row(REDUCER) if self.facts.has_reducer else None
        is_done = all(each["state"] == "succeeded" for each in filter(None, [*elements, reducer]))
        return {
            "run_id": self.facts.run_id,
            "run_dir": None,
            "job_path": self.facts.job_path,
            "state": "succeeded" if is_done else "running",
            "record": self.address,
            **dict.fromkeys(["reason", "time", "wandb"]),
            "elements": elements,
            "reducer": reducer,
            "warnings": [
                "The record has no manifest: the run is still going, or has lost its flow or its machine."
            ],
        }

    def fetch(self, into: Path, wanted: Callable[[str], bool]) -> Record:
        """Download the files whose names pass `wanted`, and check their digests.

        A damaged checkpoint is left out. Any other damage raises BadInput.
        """
        folder, expected = RunFolder(into), self._expected_digests()
        # Beside the manifest's files there may be objects that the user's code put here.
        names = sorted(filter(wanted, expected if self._manifest else expected.keys() | self.names))
        damaged: dict[Path, str] = {}

        def fetch_one(name: str) -> None:
            if not (problem := self._fetch_one(folder, name, expected.get(name))):
                return
            if not (checkpoint := CHECKPOINT.match(name)):
                raise _damaged(self.address, name, problem)
            damaged[into / checkpoint[0]] = f"{name} {problem}"

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(fetch_one, names))
        for checkpoint in damaged:
            shutil.rmtree(checkpoint, ignore_errors=True)
        # S3 gives times in whole seconds, so this rounds up.
        end = self._store.time_of(f"{self.address}/{MANIFEST}") + 1 if self._manifest else None
        write_json(into / _SUMMARY, self.summary() | {"end": end})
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
        url, path = f"{self.address}/{name}", contents.path_in_folder(folder, name)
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


def open_record(
    name: str, scratch: Path, credentials: str | None, wanted: Callable[[str], bool] = is_needed_to_compare
) -> Record:
    """Return the checked record of a run folder, a run id or an address.

    An address is always fetched from S3, into `scratch`, even if the run's folder is on this machine.
    """
    record = (
        StoredRecord(name, credentials).fetch(scratch, wanted) if is_address(name) else Record(find_run(name))
    )
    record.check()
    return record
