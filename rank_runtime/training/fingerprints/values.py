"""What a checkpoint holds besides tensors: NumPy arrays, numbers, text, and collections of them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from rank_runtime.record.rows import storable_number
from rank_runtime.record.secrets import redact

_MOST_ITEMS = 32
_LONGEST_TEXT = 500
_SCALARS = (bool, int, float, type(None))


def other_values(tree: Any, path: str, without_own_names: Callable[[str], str]) -> Iterator[tuple[str, Any]]:
    """By path: a small value as it is, and a fingerprint for an array or a long collection. Tensors are left out."""
    if isinstance(tree, np.generic):
        tree = tree.item()
    if isinstance(tree, torch.Tensor):
        return
    if isinstance(tree, np.ndarray) and not tree.dtype.hasobject:
        yield path, _of_array(tree)
    elif isinstance(tree, _SCALARS):
        yield path, storable_number(tree)
    elif isinstance(tree, str) and len(tree) <= _LONGEST_TEXT:
        yield path, redact(tree)
    elif isinstance(tree, dict | list | tuple):
        yield from _of_collection(tree, path, without_own_names)
    else:
        text = repr(sorted(map(repr, tree)) if isinstance(tree, set) else tree)
        yield path, _of_text(without_own_names(text))


def _of_collection(
    tree: Any, path: str, without_own_names: Callable[[str], str]
) -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, dict) and len(tree) > _MOST_ITEMS and set(map(type, tree)) <= {int, float}:
        yield path, _of_array(np.array(tree, dtype=np.float64)) | {"digest": _of_text(repr(tree))["digest"]}
        return
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    found = [pair for key, each in items for pair in other_values(each, f"{path}/{key}", without_own_names)]
    if len(tree) > _MOST_ITEMS and len(found) > _MOST_ITEMS:
        yield path, _of_text(without_own_names(repr(found)))
    else:
        yield from found


def _of_array(array: np.ndarray) -> dict[str, Any]:
    data = np.ascontiguousarray(array).reshape(-1)
    with np.errstate(all="ignore"):
        norm = storable_number(float(np.linalg.norm(data))) if array.dtype.kind in "biufc" else None
    content = xxh3_64_hexdigest(data.view(np.uint8).data)
    return _of_text(f"{array.dtype}{array.shape}{content}") | {"norm": norm}


def _of_text(text: str) -> dict[str, Any]:
    return {"digest": xxh3_64_hexdigest(text.encode(errors="backslashreplace")), "norm": None}
