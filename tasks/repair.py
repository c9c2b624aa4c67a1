"""`reprise sync`: making a run's folder and its copy on S3 whole again, each from the other."""

import json
import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from prefect_reprise.tasks.config.inline_secrets import load_inline_secrets
from prefect_reprise.tasks.models.verdict import Answer, verdict_of
from prefect_reprise.tasks.publish import publish, store_of
from prefect_reprise.tasks.records import Record
from rank_runtime.outputs import contents, digests
from rank_runtime.outputs.journal import place_of
from rank_runtime.outputs.written import sealed_times
from rank_runtime.record.checkpoints import CheckpointFolder
from rank_runtime.record.files import check_version, digest_of, digest_of_file, version_of
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.s3.mirror import UploadCheck, content_of, is_given_up
from rank_runtime.s3.receipts import MANIFEST, final_digests, remember, synced_digest, write_receipt
from rank_runtime.s3.store import NoSuchObject


@dataclass
class Repairs:
    """What a sync has found, by the names in the record. The field names are those of the JSON."""

    restored: list[str] = field(default_factory=list)
    """The files that came back from S3."""
    repaired: list[str] = field(default_factory=list)
    """The objects that were sent again."""
    lost: list[str] = field(default_factory=list)
    """The files of which neither side has the recorded content."""


def sync(run: RunFolder, check: UploadCheck) -> Repairs:
    """Restore the folder from S3, and then send what S3 lacks."""
    load_inline_secrets(run)
    restorer = _Restorer(Ledger(run), reads_all=check is UploadCheck.CONTENT)
    for name, digest in run.facts.digests.items():
        restorer.restore(name, digest)
    for name, digest in restorer.recorded_digests().items():
        restorer.restore(name, digest)
    if run.code_archive.name not in restorer.repairs.lost:
        Record(run).unpack_code(run.code)
    restorer.repairs.repaired = publish(RunFolder(run.root), check)
    return restorer.repairs


class _Restorer:
    """Brings files back from S3. What stood in their place is moved aside, since it may be somebody's edit."""

    def __init__(self, ledger: Ledger, *, reads_all: bool) -> None:
        self.repairs = Repairs()
        self._ledger, self._run, self._reads_all = ledger, ledger.run, reads_all
        self._store, self._url = store_of(ledger), str(ledger.run.facts.record)
        self._aside = self._run.replaced / time.strftime("%Y%m%d-%H%M%S")

    @cached_property
    def _sealed_times(self) -> dict[tuple[str, int], int]:
        with suppress(ValueError):  # A seal may be among what is damaged.
            return sealed_times(self._run)
        return {}

    def recorded_digests(self) -> dict[str, str]:
        """Return what the folder should have beside its launch files. A checkpoint's manifest follows its files."""
        names = set(self._store.list(self._url))
        for name in (name for name in names if name == MANIFEST or name.startswith("finished/")):
            if not (self._run.receipts / "final" / name).exists() and (listing := self._read(name)):
                remember(self._run, name, check_version(json.loads(listing), name))
        final = final_digests(self._ledger)
        recorded = {name: digest for name, digest in final.items() if not digests.CHECKPOINT.match(name)}
        verdict = verdict_of(self._run)
        for element in self._run.elements_and_reducer:
            checkpoints = self._run.checkpoints(element)
            is_cleaned = verdict and verdict.answer is Answer.IDENTICAL and not checkpoints.steps()
            if self._ledger.state(element) is not State.RUNNING and not is_cleaned:
                recorded |= self._checkpoints_of(element, names)
        return {name: digest for name, digest in recorded.items() if name not in self._run.facts.digests}

    def _checkpoints_of(self, element: int, names: set[str]) -> dict[str, str]:
        checkpoints, recorded = self._run.checkpoints(element), dict[str, str]()
        root = contents.name_in_record(self._run, checkpoints.root)
        stored = {
            match[0] for name in names if name.startswith(root) and (match := digests.CHECKPOINT.match(name))
        }
        for folder in sorted(
            stored | {f"{root}/{checkpoints.at(step).name}" for step in checkpoints.steps()}
        ):
            marker = f"{folder}/{CheckpointFolder.MANIFEST}"
            if listed := digests.of_checkpoint(self._run.root / folder):
                recorded |= {f"{folder}/{name}": digest for name, digest in listed.items()}
            elif not is_given_up(self._run, element, Path(folder).name) and (manifest := self._read(marker)):
                listed = digests.listed_in(json.loads(manifest)) or {}
                recorded |= {f"{folder}/{name}": digest for name, digest in listed.items()}
                recorded[marker] = digest_of(manifest)
        return recorded

    def _read(self, name: str) -> bytes | None:
        """Return a small object, or None if it is missing or damaged."""
        with suppress(NoSuchObject):
            content = self._store.get_bytes(url := f"{self._url}/{name}")
            return content if self._store.digest(url) == digest_of(content) else None
        return None

    def _holds(self, path: Path, digest: str) -> bool:
        if not self._reads_all and synced_digest(self._run, path) == digest:
            return True
        return path.is_file() and (
            content_of(self._run, path).digest == digest or digest_of_file(path) == digest
        )

    def restore(self, name: str, digest: str) -> None:
        if name.startswith("/") or ".." in Path(name).parts:
            return
        path = contents.path_in_folder(self._run, name)
        place = None if self._run.facts.is_fenced else place_of(name)
        if any(self._holds(Path(each), digest) for each in (place, path) if each):
            return
        with tempfile.TemporaryDirectory(dir=self._run.private) as scratch:
            with suppress(NoSuchObject):
                self._store.get_file(f"{self._url}/{digests.object_name(name)}", Path(scratch, "file"))
            if not (copy := Path(scratch, "file")).exists() or digest_of_file(copy) != digest:
                self.repairs.lost.append(name)
                return
            if any(_is_masked_copy(copy, Path(each)) for each in (place, path) if each):
                return
            # Another run may have written to that place since. The file then comes into the run's folder.
            path = Path(place) if place and not os.path.lexists(place) else path
            if os.path.lexists(path):
                (self._aside / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, self._aside / name)
            path.parent.mkdir(parents=True, exist_ok=True)
            copy.chmod(self._run.root.stat().st_mode & 0o666)
            shutil.move(copy, path)
        if time_ns := self._sealed_times.get((name, path.stat().st_size)):  # By that it is known again.
            os.utime(path, ns=(time_ns, time_ns))
        write_receipt(self._run, path, version_of(path.stat()), digest)
        self.repairs.restored.append(name)


def _is_masked_copy(copy: Path, path: Path) -> bool:
    """Whether `copy` is the file with stars for a secret, which this shell need not know."""
    if not path.is_file() or path.stat().st_size != copy.stat().st_size:
        return False
    with copy.open("rb") as masked, path.open("rb") as original:
        while (theirs := np.frombuffer(masked.read(1 << 20), np.uint8)).size:
            if (theirs[theirs != np.frombuffer(original.read(theirs.size), np.uint8)] != ord("*")).any():
                return False
    return True
