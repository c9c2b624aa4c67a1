"""Fingerprints of the state that is not tensors: NumPy arrays, numbers, text, and collections of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from omegaconf import ListConfig
from xxhash import xxh3_64_hexdigest

from rank_runtime.record.folder import RunFolder
from rank_runtime.record.rows import storable_number
from rank_runtime.secrets import redact, secret_values

_MAX_ITEMS = 32
_MAX_KEYS = 256
"""Larger collections get one digest. A dict's limit is higher, since `job.verify.ignore` can name its keys."""
_MAX_TEXT = 500
_SCALARS = (bool, int, float, type(None))
Values = Iterator[tuple[str, Any]]


def other_values(tree: dict[str, Any], run: RunFolder) -> dict[str, Any]:
    """Return all but the tensors, by path: a small value as it is, and an array or a long collection as a digest."""
    found = {path: value for name, each in tree.items() for path, value in _values(each, name, run)}
    texts = [path for path, value in found.items() if isinstance(value, str)]
    secrets = secret_values() if texts else {}
    return found | {path: redact(found[path], secrets) for path in texts}


def _values(tree: Any, path: str, run: RunFolder) -> Values:
    if isinstance(tree, np.generic):
        tree = tree.item()
    elif type(tree) is ListConfig:  # It comes back from a checkpoint as a list.
        tree = list(tree)
    if isinstance(tree, _SCALARS) or (isinstance(tree, str) and len(tree) <= _MAX_TEXT):
        yield path, storable_number(tree)
    elif isinstance(tree, np.ndarray) and not tree.dtype.hasobject:
        yield path, _of_array(tree)
    elif isinstance(tree, dict | list | tuple):
        yield from _of_collection(tree, path, run)
    elif not isinstance(tree, torch.Tensor):
        yield path, _of_plain(sorted(map(repr, tree)) if isinstance(tree, set) else tree, run)


def _of_collection(tree: Any, path: str, run: RunFolder) -> Values:
    most = _MAX_KEYS if isinstance(tree, dict) else _MAX_ITEMS
    if (
        not isinstance(tree, dict)
        and len(tree) > most
        and (kinds := set(map(type, tree))) <= {int, float, str}
    ):
        norm = None if str in kinds else _of_array(np.array(tree, dtype=np.float64))["norm"]
        yield path, _of_plain(tree, run) | {"norm": norm}
        return
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    found = [pair for key, each in items for pair in _values(each, f"{path}/{key}", run)]
    yield from [(path, _of_plain(found, run))] if min(len(tree), len(found)) > most else found


def _of_array(array: np.ndarray) -> dict[str, Any]:
    data = np.ascontiguousarray(array).reshape(-1)
    with np.errstate(all="ignore"):
        norm = storable_number(float(np.linalg.norm(data))) if array.dtype.kind in "biufc" else None
    content = xxh3_64_hexdigest(data.view(np.uint8).data)
    return {"digest": xxh3_64_hexdigest(f"{array.dtype}{array.shape}{content}".encode()), "norm": norm}


def _of_plain(value: Any, run: RunFolder) -> dict[str, Any]:
    """Fingerprint a value by its repr. The run's own paths are replaced first, since they differ in a rerun."""
    text = repr(value)
    for place, own in run.facts.own_places.items():
        text = text.replace(own, place)
    digest = xxh3_64_hexdigest(text.replace(str(run.root), "<run folder>").encode())
    return {"digest": digest, "norm": None, "is_plain": True}
