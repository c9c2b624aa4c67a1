"""The files of one checkpoint, and how they are written, checked and read.

Rank 0's file holds its whole state. Another rank's holds only what no lower rank has, so a replicated model is
stored once, and whatever a rank has of its own is still exact.
"""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash

from rank_runtime.capture.checkpoints import sharded
from rank_runtime.capture.checkpoints.replicas import owner_of
from rank_runtime.capture.checkpoints.staging import StateSnapshot
from rank_runtime.capture.trees import from_storable, is_marked, leaves, map_leaves
from rank_runtime.distributed.exchange import Exchange
from rank_runtime.errors import BadInput
from rank_runtime.record.files import (
    check_version,
    digest_of_file,
    files_under,
    read_json,
    with_version,
    write_json,
)
from rank_runtime.record.folder import CheckpointFolder

_SHARDED = "sharded"
_FLUSH_EVERY_BYTES = 64 << 20
_this_thread = threading.local()

# Tensors that are saved straight from a GPU are recorded as CPU tensors, so that the file loads on any machine.
torch.serialization.register_package(
    7, lambda _storage: "cpu" if getattr(_this_thread, "is_saving", False) else None, lambda *_: None
)


def _rank_file(rank: int) -> str:
    return f"rank-{rank:06}.pt"


def write(snapshot: StateSnapshot, folder: Path, exchange: Exchange) -> dict[str, str]:
    """Write this rank's files and return their digests. All ranks call it.

    The collectives come before anything that can fail on one rank alone, so that no peer is left waiting.
    """
    of_shards: list[Path] = []
    if snapshot.shards is not None:
        sharded.save(snapshot.shards, folder / _SHARDED, exchange, are_staged=snapshot.is_staged)
        of_shards += (folder / _SHARDED).glob(f"__{exchange.rank}_*")
        of_shards += [folder / _SHARDED / sharded.METADATA] if exchange.rank == 0 else []
    folder.mkdir(parents=True, exist_ok=True)
    name = _rank_file(exchange.rank)
    digests = {name: _save(snapshot.state, folder / name)}
    return digests | {str(path.relative_to(folder)): digest_of_file(path) for path in of_shards}


def _save(state: Any, path: Path) -> str:
    """Save `state` to `path` durably, and return the file's digest."""
    with path.open("wb") as file:
        output = _HashingWriter(file)
        _this_thread.is_saving = True
        try:
            torch.save(state, output)  # type: ignore[arg-type]
        except RuntimeError as error:  # Torch hides a full disk behind a message that does not mention it.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        finally:
            _this_thread.is_saving = False
        file.flush()
        os.fsync(file.fileno())
    return output.digest.hexdigest()


class _HashingWriter:
    """A file wrapper that hashes what is written, and has the kernel write it to disk meanwhile."""

    def __init__(self, file: BinaryIO) -> None:
        self.digest = xxhash.xxh3_128()
        self.flush = file.flush
        self._file = file
        self._num_unflushed = 0

    def write(self, data: memoryview) -> int:
        for start in range(0, len(data), _FLUSH_EVERY_BYTES):
            self.digest.update(part := data[start : start + _FLUSH_EVERY_BYTES])
            self._num_unflushed += self._file.write(part)
            if self._num_unflushed >= _FLUSH_EVERY_BYTES:
                # This starts the write-back, and drops the pages that are done, which count against the job.
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                self._num_unflushed = 0
        return len(data)


def write_manifest(folder: Path, step: int, digests: list[dict[str, str]], *, is_finite: bool) -> None:
    manifest = {"step": step, "is_finite": is_finite, "digests_by_rank": digests}
    write_json(folder / CheckpointFolder.MANIFEST, with_version(manifest))


def is_finite(folder: Path) -> bool:
    """Return whether the checkpoint was saved with no NaN in the weights, and while the loss was finite."""
    with suppress(OSError, ValueError, AttributeError):
        return bool(read_json(folder / CheckpointFolder.MANIFEST).get("is_finite", True))
    return False


def world_size_of(folder: Path) -> int:
    """Return how many ranks have saved the checkpoint."""
    return len(read_json(folder / CheckpointFolder.MANIFEST)["digests_by_rank"])


def find_damage(folder: Path, exchange: Exchange, *, any_world_size: bool = False) -> str | None:
    """Describe what is wrong with this rank's share of the files, or return None."""
    manifest = folder / CheckpointFolder.MANIFEST
    try:
        digests = check_version(read_json(manifest), manifest)["digests_by_rank"]
    except (FileNotFoundError, ValueError, KeyError, AttributeError):
        return f"{manifest.name} cannot be read"
    if len(digests) != exchange.world_size and not any_world_size:
        raise BadInput(
            f"{folder} was saved by {len(digests)} ranks, and there are {exchange.world_size} now. "
            "Only `reprise fork` loads a checkpoint on another number of ranks."
        )
    present = {str(path.relative_to(folder)) for path in files_under(folder)}
    for of_a_rank in digests[exchange.rank :: exchange.world_size]:
        for name, digest in of_a_rank.items():
            if name not in present or digest_of_file(folder / name) != digest:
                return f"{name} is missing or differs from what was saved"
    return None


def _load(folder: Path, rank: int) -> Any:
    return torch.load(folder / _rank_file(rank), weights_only=True, mmap=True)


def tensors_of_its_own(folder: Path, rank: int) -> list[str]:
    """Return the paths of the tracked tensors in which a rank differs from rank 0, sharded ones aside."""
    state = _load(folder, rank)
    found = leaves({"tracked": state["tracked"], "rt.state": state["values"]})
    return [path for path, leaf in found.items() if isinstance(leaf, torch.Tensor) or owner_of(leaf)]


def read(folder: Path, live: Iterable[Any], rank: int) -> Any:
    """Return a rank's saved state. All ranks call it, with the `live` tensors that show how to shard.

    The tensors are memory-mapped, so the ranks of a node share one copy in the page cache.
    """
    leaves_of = cache(lambda owner: leaves(_load(folder, owner)))
    state, spread = _load(folder, rank), {}
    if markers := {path: leaf for path, leaf in leaves(state).items() if is_marked(leaf, "sharded")}:
        spread = sharded.load(markers, live, folder / _SHARDED)

    def fill_in(path: str, leaf: Any) -> Any:
        if (owner := owner_of(leaf)) is not None:
            leaf = leaves_of(owner)[path]
        return spread[path] if is_marked(leaf, "sharded") else from_storable(path, leaf)

    return map_leaves(fill_in, state)
