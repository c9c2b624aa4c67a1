"""Config values that differ from rank to rank, called splits: `{mpi_split: [a, b, c], mpi_repeat: n}`."""

from typing import Any

OPTIONS, REPEAT = "mpi_split", "mpi_repeat"


def is_split(value: Any) -> bool:
    return isinstance(value, dict) and OPTIONS in value


def for_rank(tree: Any, rank: int) -> Any:
    """Return `tree` with every split replaced by the option that this rank gets."""
    if is_split(tree):
        return for_rank(tree[OPTIONS][rank // tree.get(REPEAT, 1) % len(tree[OPTIONS])], rank)
    if isinstance(tree, dict):
        return {key: for_rank(value, rank) for key, value in tree.items()}
    return [for_rank(value, rank) for value in tree] if isinstance(tree, list) else tree
