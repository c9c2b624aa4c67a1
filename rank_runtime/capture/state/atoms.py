"""The values that have no identity and no parts, and the text that stands for each: a letter, and the value."""

import datetime
import decimal
import enum
import fractions
import json
import logging
import pathlib
import sys
from collections.abc import Callable, Iterator
from functools import cache, reduce
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")
TEXTS = ("s", "p")
"""The letters of strings and paths."""
FLOAT, DEVICE = "f", "v"

_TABLE: dict[type, tuple[str, Callable[[Any], str], Callable[[str], Any]]] = {
    type(None): ("N", lambda _: "", lambda _: None),
    bool: ("b", str, "True".__eq__),
    int: ("i", hex, lambda text: int(text, 16)),
    float: (FLOAT, repr, float),
    complex: ("j", repr, complex),
    # A program's keys are interned, and a pickle of its state has other bytes if they are not.
    str: ("s", str, sys.intern),
    bytes: ("y", bytes.hex, bytes.fromhex),
    range: ("r", lambda each: str([each.start, each.stop, each.step]), lambda text: range(*json.loads(text))),
    pathlib.PosixPath: ("p", str, pathlib.Path),
    decimal.Decimal: ("D", str, decimal.Decimal),
    fractions.Fraction: ("F", str, fractions.Fraction),
    datetime.datetime: ("W", datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.timedelta: (
        "L",
        lambda each: str(each // each.resolution),
        lambda text: datetime.timedelta(microseconds=int(text)),
    ),
    logging.Logger: ("l", lambda each: each.name, logging.getLogger),
    torch.dtype: ("d", lambda each: str(each).removeprefix("torch."), lambda text: vars(torch)[text]),
    torch.device: (DEVICE, str, torch.device),
    torch.Size: ("z", lambda each: str(list(each)), lambda text: torch.Size(json.loads(text))),
    np.generic: (
        "n",
        lambda each: f"{each.dtype.str} {each.tobytes().hex()}",
        lambda text: np.frombuffer(bytes.fromhex(text.split(" ")[1]), text.split(" ")[0])[0],
    ),
    enum.Enum: (
        "e",
        lambda each: f"{name_of(type(each))} {each.name}",
        lambda text: _member_of_enum(*text.split(" ", 1)),
    ),
}
_READERS = {letter: read for letter, _, read in _TABLE.values()}


def for_each_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache a function of a class."""
    return cache(function)


@for_each_class
def writer_for(kind: type) -> Callable[[Any], str] | None:
    """Return the function that gives the text of a value of this type, or None if such a value is no atom."""
    family = next((each for each in (np.generic, enum.Enum, logging.Logger) if issubclass(kind, each)), kind)
    if family not in _TABLE or kind is np.void:
        return None
    letter, write, _ = _TABLE[family]
    return lambda value: letter + write(value)


def read(text: str) -> Any:
    return _READERS[text[0]](text[1:])


def name_of(named: Any) -> str:
    """Return the full name of a class or a function."""
    return f"{named.__module__}:{named.__qualname__}"


def find_named(name: str) -> Any:
    """Return what has that full name, or None. It imports nothing."""
    module, _, path = name.partition(":")
    return reduce(
        lambda owner, part: getattr(owner, part, None), filter(None, path.split(".")), sys.modules.get(module)
    )


@cache
def class_named(name: str) -> type:
    """Return a class that the program has defined by now, if only inside a function, or raise LookupError."""
    if isinstance(found := find_named(name), type):
        return found
    for kind in _subclasses(object):
        if f"{vars(kind).get('__module__', kind.__module__)}:{kind.__qualname__}" == name:
            return kind
    raise LookupError(name)


def _member_of_enum(class_name: str, name: str) -> Any:
    return vars(class_named(class_name))["_member_map_"][name]


def _subclasses(kind: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(kind)
    for each in reversed(direct):
        yield each
        yield from _subclasses(each)
