"""A file as it goes to S3: not while it is in use, as long as it was at the start, and without its secrets."""

import lzma
import os
import time
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO

import psutil
import xxhash

from rank_runtime.outputs.contents import name_in_record
from rank_runtime.record.files import UNPACKERS, only_grows
from rank_runtime.record.folder import RunFolder
from rank_runtime.secrets import mask

MIN_UNCHANGED_S = 10
"""How long a file must be unchanged. A writer on another node shows only in the modification time."""


BLOCK_BYTES = 8 << 20
"""A file of this size or more is read, and uploaded, in parts."""


def holds_secret(path: Path, secrets: Sequence[bytes], *, may_be_masked: bool) -> bool:
    """Whether an upload would give a secret away: in a compressed part, or anywhere unless it `may_be_masked`."""
    if not secrets:
        return False
    with path.open("rb") as file:
        start = file.read(8)
        file.seek(0)
        with suppress(zipfile.BadZipFile, EOFError, OSError, RuntimeError, lzma.LZMAError, zlib.error):
            if any(_contains(part, secrets) for part in _compressed_parts(file, start)):
                return True
        file.seek(0)
        return not may_be_masked and _contains(file, secrets)


def _compressed_parts(file: IO[bytes], start: bytes) -> Iterator[IO[bytes]]:
    if start.startswith(b"PK"):
        archive = zipfile.ZipFile(file)
        yield from (
            archive.open(each) for each in archive.infolist() if each.compress_type != zipfile.ZIP_STORED
        )
    yield from (unpack(file) for magic, unpack in UNPACKERS.items() if start.startswith(magic))


def _contains(file: IO[bytes], secrets: Sequence[bytes]) -> bool:
    overlap, block = max(map(len, secrets)), b""
    while more := file.read(BLOCK_BYTES):
        block = block[-overlap:] + more
        if any(secret in block for secret in secrets):
            return True
    return False


class Content:
    """It is read twice, once for the digest and once for the upload, so that it need not fit in memory."""

    def __init__(self, path: Path, secrets: Sequence[bytes] = ()) -> None:
        self.path, self.size, self._secrets = path, path.stat().st_size, secrets
        self.was_masked = False
        """Whether it holds a secret. That is known once the digest is."""
        self._whole = b"".join(self._blocks()) if self.size < BLOCK_BYTES else None
        self._unread, self._left = self.blocks(), bytearray()

    def _blocks(self) -> Iterator[bytes]:
        overlap, held, left = max(map(len, self._secrets), default=0), b"", self.size
        with self.path.open("rb") as file:
            while block := file.read(min(left, BLOCK_BYTES)):
                left -= len(block)
                masked = mask(block := held + block, self._secrets)
                self.was_masked |= masked != block
                cut = max(0, len(masked) - overlap)  # A secret may go on in the next block.
                yield masked[:cut]
                held = masked[cut:]
        yield held

    def blocks(self) -> Iterator[bytes]:
        return self._blocks() if self._whole is None else iter([self._whole])

    @cached_property
    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for block in self.blocks():
            digest.update(block)
        return digest.hexdigest()

    def read(self, size: int = -1) -> bytes:
        """As a file's, for boto3."""
        while (size < 0 or len(self._left) < size) and (block := next(self._unread, None)) is not None:
            self._left += block
        part = bytes(self._left if size < 0 else self._left[:size])
        del self._left[: len(part)]
        return part


def being_written(run: RunFolder, paths: Iterable[Path], quiet_s: float) -> set[Path]:
    """Return the user's files in `paths` that are open for writing here, or changed in the last `quiet_s`."""
    user_files = {path for path in paths if is_user_file(run, path) and not only_grows(path)}
    open_files = _open_for_writing() if user_files else set()
    found = {path for path in user_files if os.path.realpath(path) in open_files}
    for path in user_files - found if quiet_s else ():
        with suppress(FileNotFoundError):
            if abs(time.time() - path.stat().st_mtime) < quiet_s:
                found.add(path)
    return found


def is_user_file(run: RunFolder, path: Path) -> bool:
    top, *below = name_in_record(run, path).removeprefix("evaluations/").split("/")
    return top in ("work", "results", "dump", "outside", "kept") or (top, *below[1:2]) == (
        "checkpoints",
        "runner",
    )


def _open_for_writing() -> set[str]:
    found: set[str] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.uids().real == os.getuid():
                found |= {file.path for file in process.open_files() if file.mode != "r"}
    return found
