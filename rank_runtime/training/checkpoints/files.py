"""The files of one checkpoint.

Rank 0's file holds its whole state. Another rank's holds only the tensors that differ from rank 0's, so a
replicated model is stored once, and whatever a rank has of its own is still exact.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from rank_runtime.record.files import digest_of_file, files_under, read_json, stamped, unstamped, write_json
from rank_runtime.record.folder import CheckpointFolder
from rank_runtime.training.checkpoints import sharded
from rank_runtime.training.checkpoints.staging import Staged
from rank_runtime.training.checkpoints.trees import (
    MARK,
    from_storable,
    is_marked,
    leaves,
    map_leaves,
    tensor_digest,
)
from rank_runtime.training.exchange import Exchange

_SHARDED = "sharded"


def _rank_file(rank: int) -> str:
    return f"rank-{rank:06}.pt"


def without_what_rank_0_has(state: Any, exchange: Exchange) -> Any:
    if exchange.world_size == 1:
        return state
    tensors = {path: leaf for path, leaf in leaves(state).items() if isinstance(leaf, torch.Tensor)}
    digests = {path: tensor_digest(tensor) for path, tensor in tensors.items()}
    first = exchange.broadcast(digests)
    if exchange.rank == 0:
        return state
    shared = {path for path, digest in digests.items() if first.get(path) == digest}
    return map_leaves(
        lambda path, leaf: {MARK: "rank 0"} if path in shared and leaf is tensors[path] else leaf, state
    )


def write(staged: Staged, folder: Path, exchange: Exchange) -> dict[str, str]:
    """Write this rank's part and return its digests. Every collective comes before anything that can fail."""
    state = without_what_rank_0_has(staged.state, exchange)
    written = [folder / _rank_file(exchange.rank)]
    if staged.sharded:
        sharded.save(staged.sharded, folder / _SHARDED, exchange.group)
        written += (folder / _SHARDED).glob(f"__{exchange.rank}_*")
        written += [folder / _SHARDED / ".metadata"] if exchange.rank == 0 else []
    folder.mkdir(parents=True, exist_ok=True)
    with written[0].open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # Torch's own words for a full disk say nothing of it.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        file.flush()
        os.fsync(file.fileno())
    return {str(path.relative_to(folder)): digest_of_file(path) for path in written}


def write_manifest(folder: Path, step: int, digests: list[dict[str, str]]) -> None:
    write_json(folder / CheckpointFolder.MANIFEST, stamped({"step": step, "digests_by_rank": digests}))


def find_damage(folder: Path, exchange: Exchange) -> str | None:
    """In the files that this rank wrote. Together the ranks check them all."""
    manifest = folder / CheckpointFolder.MANIFEST
    try:
        digests = unstamped(read_json(manifest), manifest)["digests_by_rank"]
    except (FileNotFoundError, ValueError, KeyError, AttributeError):
        return f"{manifest.name} cannot be read"
    if len(digests) != exchange.world_size:
        raise RuntimeError(
            f"{folder} was saved by {len(digests)} ranks, and there are {exchange.world_size} now"
        )
    present = {str(path.relative_to(folder)) for path in files_under(folder)}
    for name, digest in digests[exchange.rank].items():
        if name not in present or digest_of_file(folder / name) != digest:
            return f"{name} is missing or differs from what was saved"
    return None


def read(folder: Path, live: Iterable[Any], exchange: Exchange) -> Any:
    state = torch.load(folder / _rank_file(exchange.rank), weights_only=True)
    own = leaves(state)
    first, spread = {}, {}
    if any(is_marked(leaf, "rank 0") for leaf in own.values()):
        first = leaves(torch.load(folder / _rank_file(0), weights_only=True))
    if markers := {path: leaf for path, leaf in own.items() if is_marked(leaf, "sharded")}:
        spread = sharded.load(markers, live, folder / _SHARDED, exchange.group)

    def fill_in(path: str, leaf: Any) -> Any:
        if is_marked(leaf, "rank 0"):
            return first[path]
        return spread[path] if is_marked(leaf, "sharded") else from_storable(path, leaf)

    return map_leaves(fill_in, state)
