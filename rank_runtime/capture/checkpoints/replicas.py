"""The search for state that ranks have in common, so that only the lowest of them copies and writes it."""

from typing import Any

import numpy as np
import torch

from rank_runtime.capture.fingerprints.tensors import start_fingerprints
from rank_runtime.capture.trees import MARK, is_marked, leaves, map_leaves
from rank_runtime.distributed.exchange import Exchange
from rank_runtime.record.files import digest_of

_LARGE_BYTES = 64 << 10


def without_replicas(state: Any, exchange: Exchange) -> tuple[Any, dict[str, str]]:
    """Return `state` with a reference in the place of each value that a lower rank has too. All ranks call it.

    It also returns the digests that it has taken for that, by path.
    """
    if exchange.world_size == 1:
        return state, {}
    values = {path: leaf for path, leaf in leaves(state).items() if _is_comparable(leaf)}
    digests = _digests(values)
    of_rank_0 = exchange.broadcast(digests)
    owners = {path: 0 for path, digest in digests.items() if of_rank_0.get(path) == digest}
    # With tensor or pipeline parallelism, a rank's weights equal those of some rank other than 0. One digest for
    # all that is left finds that rank, and keeps the exchange small. Small tensors, such as running statistics,
    # are left out, since they would make every rank's digest differ.
    rest = {
        path: digests[path] for path in digests if path not in owners and values[path].nbytes >= _LARGE_BYTES
    }
    own = digest_of(repr(rest).encode())
    owners |= dict.fromkeys(rest, exchange.gather(own).index(own))

    def replace(path: str, leaf: Any) -> Any:
        is_replica = owners.get(path, exchange.rank) != exchange.rank and leaf is values[path]
        return {MARK: "replica", "rank": owners[path]} if is_replica else leaf

    return map_leaves(replace, state), digests


def owner_of(leaf: Any) -> int | None:
    """Return the rank whose file has the value if `leaf` is a reference, and otherwise None."""
    if is_marked(leaf, "rank 0"):  # This is how format 1 wrote a reference.
        return 0
    return int(leaf["rank"]) if is_marked(leaf, "replica") else None


def _is_comparable(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return not leaf.dtype.hasobject
    return isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and not leaf.is_quantized


def _digests(values: dict[str, Any]) -> dict[str, str]:
    tensors = {path: value for path, value in values.items() if isinstance(value, torch.Tensor)}
    fingerprints = start_fingerprints(tensors)()
    return {
        path: fingerprints[path]["digest"] if path in tensors else array_digest(value)
        for path, value in values.items()
    }


def array_digest(array: np.ndarray) -> str:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return f"{array.dtype.str}{array.shape}{digest_of(data.data)}"
