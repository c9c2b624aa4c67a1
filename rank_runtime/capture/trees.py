"""Helpers for nested state (dicts, lists and tuples), and its encoding for `torch.load(weights_only=True)`."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from omegaconf import ListConfig

MARK = "__reprise__"
"""The key that marks a dict as a placeholder: for a NumPy array, a sharded tensor or another rank's value."""
LEFT_OUT = "<left out by Reprise>"
"""Stands for a value of a framework's state that a checkpoint cannot hold."""

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


def map_leaves(change: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """Return a copy of `tree` with `change(path, leaf)` for each leaf. A dict with the key `MARK` is a leaf."""
    if isinstance(tree, dict) and MARK not in tree:
        copy: Any = type(tree)() if type(tree) in (OrderedDict, Counter) else {}
        for key, value in tree.items():
            copy[key] = map_leaves(change, value, f"{path}/{key}" if path else str(key))
        if isinstance(copy, OrderedDict) and hasattr(tree, "_metadata"):
            copy._metadata = tree._metadata  # type: ignore[attr-defined]
        return copy
    if type(tree) is ListConfig:  # Hydra passes these to optimizers, which keep them in their state.
        tree = list(tree)
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(change, value, f"{path}/{index}") for index, value in enumerate(tree))
    return change(path, tree)


def leaves(tree: Any) -> dict[str, Any]:
    """Return the leaves by the paths that `map_leaves` gives them. If two share a path, the first is kept."""
    found: dict[str, Any] = {}
    map_leaves(found.setdefault, tree)
    return found


def tensors_in(tree: Any) -> dict[str, torch.Tensor]:
    """Return the leaves that are tensors, by path."""
    return {path: leaf for path, leaf in leaves(tree).items() if isinstance(leaf, torch.Tensor)}


def storable(path: str, leaf: Any, *, shares_memory: bool = False) -> Any:
    """Return `leaf` in a form that loads without pickle, or raise TypeError if it has none.

    A NumPy array becomes a tensor of bytes, which is a copy unless `shares_memory` is set.
    """
    if isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
        array = (
            np.require(np.asarray(leaf), requirements=["C", "W"])
            if shares_memory
            else np.array(leaf, order="C")
        )
        data = torch.from_numpy(array.reshape(-1).view(np.uint8))
        is_scalar = isinstance(leaf, np.generic)
        return {
            MARK: "numpy",
            "dtype": leaf.dtype.str,
            "shape": leaf.shape,
            "scalar": is_scalar,
            "data": data,
        }
    if type(leaf) in _PLAIN or isinstance(leaf, torch.Tensor):
        return leaf
    if type(leaf) is set and all(type(member) in _PLAIN for member in leaf):
        return set(leaf)
    raise TypeError(
        f"{path} is a {type(leaf).__name__}, which a checkpoint cannot hold: it is loaded without pickle. "
        "Use tensors, NumPy arrays, numbers and text, in dicts, lists and tuples."
    )


def without_unstorable(tree: Any) -> Any:
    """Return `tree` with `LEFT_OUT` in place of each leaf that `storable` refuses."""

    def check(path: str, leaf: Any) -> Any:
        try:
            storable(path, leaf, shares_memory=True)
        except TypeError:
            return LEFT_OUT
        return leaf

    return map_leaves(check, tree)


def left_out_paths(tree: Any) -> list[str]:
    return [path for path, leaf in leaves(tree).items() if isinstance(leaf, str) and leaf == LEFT_OUT]


def with_left_out(saved: Any, get_live: Callable[[], Any]) -> Any:
    """Return `saved` with each `LEFT_OUT` replaced by the leaf at that path in the live state, or by None."""
    if not (paths := set(left_out_paths(saved))):
        return saved
    live = leaves(get_live())
    return map_leaves(lambda path, leaf: live.get(path) if path in paths else leaf, saved)


def is_marked(leaf: Any, kind: str) -> bool:
    return isinstance(leaf, dict) and leaf.get(MARK) == kind


def from_storable(_path: str, leaf: Any) -> Any:
    """Undo `storable`."""
    if not is_marked(leaf, "numpy"):
        return leaf
    array = np.frombuffer(leaf["data"].numpy().tobytes(), leaf["dtype"]).reshape(leaf["shape"]).copy()
    return array[()] if leaf["scalar"] else array
