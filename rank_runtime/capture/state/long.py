"""Judging a long collection, such as a million paths, without a step of Python for each item."""

import itertools
import json
import marshal
from collections import deque
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from rank_runtime.capture.state import atoms
from rank_runtime.capture.state.slots import base_in_c

LONG = 1000
"""A longer collection is opened only once it has changed."""
_LONG_IN_DATA = 64
_NUM_INSPECTED = 16
_COLLECTIONS = (list, tuple, dict, set, deque)


class Digest(NamedTuple):
    """Of a collection."""

    text: str
    is_plain: bool
    """True if it holds only atoms and collections of them. Otherwise the digest is of its items' identities."""


def length_of(found: Any) -> int:
    base: Any = base_in_c(type(found))
    return int(base.__len__(found)) if issubclass(base, _COLLECTIONS) else 0


def is_long(found: Any, *, is_data: bool) -> bool:
    return length_of(found) > (_LONG_IN_DATA if is_data else LONG)


def digest_of(found: Any, *, is_sampled: bool) -> Digest:
    base: Any = base_in_c(type(found))
    length = length_of(found)
    step = length // LONG + 1 if is_sampled else 1

    def values(step: int) -> list[Any]:
        return list(
            itertools.islice(
                base.values(found) if isinstance(found, dict) else base.__iter__(found), 0, None, step
            )
        )

    # `marshal` would copy an array's memory, and refuses all other objects.
    if all(map(_is_plain, values(length // _NUM_INSPECTED + 1))):
        items = found
        if is_sampled or type(found) not in (list, tuple, dict, set):
            items = (
                list(itertools.islice(base.items(found), 0, None, step))
                if isinstance(found, dict)
                else values(step)
            )
        try:
            return Digest(f"{length} {xxh3_64_hexdigest(marshal.dumps(items, 2))}", is_plain=True)
        except ValueError:
            pass
    sample = values(step)
    return Digest(
        f"{length} {hash(tuple(map(id, sample)))}", all(map(atoms.writer_for, set(map(type, sample))))
    )


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict, set):
        return all(
            map(_is_plain, itertools.islice(value.values() if type(value) is dict else value, _NUM_INSPECTED))
        )
    return value is None or type(value) in (bool, int, float, str, bytes)


def as_one_text(found: Any) -> str | None:
    """Return a long list of numbers or strings as JSON, and None for anything else."""
    is_simple = type(found) is list and len(found) > LONG and set(map(type, found)) <= {int, float, str}
    return json.dumps(found) if is_simple else None
