"""Finding the objects that the user's code has made, through the garbage collector."""

import gc
from typing import TypeVar

T = TypeVar("T")


def instances_of(*kinds: type[T]) -> list[T]:
    """It walks all of Python's objects. `isinstance` would not do, since it asks a lazy proxy for its class."""
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]
