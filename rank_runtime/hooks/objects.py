"""Finding the objects that the user's code has made, through the garbage collector, and changing one for a while."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


def instances_of(*kinds: type[T]) -> list[T]:
    """It walks all of Python's objects. `isinstance` would not do, since it asks a lazy proxy for its class."""
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


@contextmanager
def replaced(target: object, **attributes: Any) -> Iterator[None]:
    """Set attributes on one object for the length of the block."""
    own = {name: vars(target)[name] for name in attributes if name in vars(target)}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - own.keys():
            del vars(target)[name]
        vars(target).update(own)
