"""The files of one checkpoint, and how they are written, checked and read.

Rank 0's file holds its whole state. Another rank's holds only what no lower rank has, so a replicated model is
stored once, and whatever a rank has of its own is still exact.
"""

import json
import os
import re
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash
from torch.utils import serialization

from rank_runtime.capture.checkpoints import sharded
from rank_runtime.capture.checkpoints.flat import Division
from rank_runtime.capture.checkpoints.replicas import owner_of
from rank_runtime.capture.trees import from_storable, is_marked, leaves, map_leaves
from rank_runtime.distributed.exchange import Exchange
from rank_runtime.errors import BadInput
from rank_runtime.record.checkpoints import CheckpointFolder
from rank_runtime.record.files import (
    check_version,
    digest_of_file,
    files_under,
    read_json,
    with_version,
    write_json,
)

UNCHANGED = "unchanged"
_SHARDED = "sharded"
_FLUSH_EVERY_BYTES, _HASH_APART_BYTES = 64 << 20, 4 << 20
_this_thread = threading.local()

# Tensors that are saved straight from a GPU are recorded as CPU tensors, so that the file loads on any machine.
torch.serialization.register_package(
    7, lambda _storage: "cpu" if getattr(_this_thread, "is_saving", False) else None, lambda *_: None
)


def _rank_file(rank: int) -> str:
    return f"rank-{rank:06}.pt"


def write(state: Any, folder: Path, rank: int) -> dict[str, str]:
    """Write this rank's file, and return its digest by its name."""
    folder.mkdir(parents=True, exist_ok=True)
    return {_rank_file(rank): save(state, folder / _rank_file(rank))}


def save(state: Any, path: Path) -> str:
    """Save `state` to `path` durably, and return the file's digest."""
    with path.open("wb") as file:
        output = _HashingWriter(file)
        _this_thread.is_saving = True
        try:
            # The zip's checksums would take longer than a fast disk, and our digest covers all.
            with serialization.config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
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
            self._write_and_hash(data[start : start + _FLUSH_EVERY_BYTES])
            if self._num_unflushed >= _FLUSH_EVERY_BYTES:
                # This starts the write-back, and drops the pages that are done, which count against the job.
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                self._num_unflushed = 0
        return len(data)

    def _write_and_hash(self, part: memoryview) -> None:
        hashing = threading.Thread(target=self.digest.update, args=(part,))
        is_large = len(part) >= _HASH_APART_BYTES
        hashing.start() if is_large else hashing.run()
        try:
            self._num_unflushed += self._file.write(part)
        finally:
            if is_large:
                hashing.join()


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


class Reader:
    """Its tensors are memory-mapped, so the ranks of a node share one copy in the page cache."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Any] = {}
        self._leaves: dict[int, dict[str, Any]] = {}
        self._layouts: dict[int, dict[str, sharded.Layout]] = {}

    def _file(self, name: str) -> Any:
        if name not in self._files:
            self._files[name] = torch.load(self._folder / Path(name).name, weights_only=True, mmap=True)
        return self._files[name]

    def stored(self, rank: int) -> dict[str, Any]:
        """Return the leaves of a rank's file, by path."""
        if rank not in self._leaves:
            self._leaves[rank] = leaves(self._file(_rank_file(rank)))
        return self._leaves[rank]

    def layouts(self, rank: int) -> dict[str, sharded.Layout]:
        if rank not in self._layouts:
            self._layouts[rank] = json.loads(self.stored(rank).get(sharded.LAYOUTS, "{}"))
        return self._layouts[rank]

    def _value(self, path: str, leaf: Any) -> Any:
        if (owner := owner_of(leaf)) is not None:
            leaf = self.stored(owner)[path]
        return (
            self._file(leaf["file"])[leaf["key"]] if is_marked(leaf, UNCHANGED) else from_storable(path, leaf)
        )

    def pieces(self, path: str) -> list[tuple[sharded.Layout, torch.Tensor]]:
        ranks = (
            rank
            for rank in range(world_size_of(self._folder))
            if path in self.layouts(rank) and path in self.stored(rank)
        )
        return [(self.layouts(rank)[path], self._value(path, self.stored(rank)[path])) for rank in ranks]

    def tensors_of_its_own(self, rank: int) -> list[str]:
        """Return the paths of the tracked tensors in which a rank differs from rank 0, sharded ones aside."""
        # A count of steps lies beside each piece of an optimizer's state.
        beside_pieces = {f"{path.rpartition('/')[0]}/step" for path in self.layouts(rank)}
        return [
            path.replace("values/", "rt.state/", path.startswith("values/"))
            for path, leaf in self.stored(rank).items()
            if path.startswith(("tracked/", "values/"))
            and path not in self.layouts(rank)
            and path not in beside_pieces
            if isinstance(leaf, torch.Tensor) or owner_of(leaf) or is_marked(leaf, UNCHANGED)
        ]

    def _with_all_optimizer_state(self, state: Any) -> Any:
        """With FSDP's `use_orig_params`, a rank has state only for the parameters of which it has a piece."""
        for rank in range(1, world_size_of(self._folder)):
            for path in self.layouts(rank).keys() - self.layouts(0).keys():
                if match := re.fullmatch(r"tracked/([^/]+)/state/(\d+)/\w+", path):
                    own = self._file(_rank_file(rank))["tracked"][match[1]]["state"][int(match[2])]
                    state["tracked"][match[1]]["state"].setdefault(int(match[2]), own)
                    self.layouts(0)[path] = self.layouts(rank)[path]
        return state

    def state(
        self,
        rank: int,
        live: Iterable[Any] = (),
        *,
        only: str | None = None,
        division: Division | None = None,
    ) -> Any:
        """Return a rank's state, or `only` one tracked object's. With a new `division`, its shards follow that."""
        state, spread, meshes = self._file(_rank_file(rank)), {}, sharded.Meshes(self.pieces)
        if division:
            state = self._with_all_optimizer_state(state)
        if only:
            state = {"tracked": {name: each for name, each in state["tracked"].items() if name == only}}
        if markers := {path: leaf for path, leaf in leaves(state).items() if is_marked(leaf, "sharded")}:
            spread = sharded.load_older_format(markers, live, self._folder / _SHARDED)

        def fill_in(path: str, leaf: Any) -> Any:
            value = spread[path] if path in spread else self._value(path, leaf)
            if not (layout := self.layouts(rank).get(path)):
                return value
            if "like" in layout:
                return division.piece(path, layout["like"], self.pieces) if division else value
            return meshes.tensor(path, layout, None if division else value)

        return map_leaves(fill_in, state)

    def whole(self, names: Collection[str] = ()) -> dict[str, Any]:
        """Return rank 0's tracked state, or that of the named objects, with each DTensor in one piece."""

        def fill_in(path: str, leaf: Any) -> Any:
            if shape := self.layouts(0).get(path, {}).get("shape"):
                return sharded.assembled(self.pieces(path), [0] * len(shape), shape)
            return self._value(path, leaf)

        tracked = self._file(_rank_file(0))["tracked"]
        found: dict[str, Any] = map_leaves(
            fill_in, {name: tracked[name] for name in names or tracked}, "tracked"
        )
        return found
