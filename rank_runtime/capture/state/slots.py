"""The places in which an object holds other objects, and how each is read and written past the object's own code.

A slot is a pair of a sort and a key. Properties, `__getattr__` and `__setattr__` are never run.
"""

import gc
import itertools
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from rank_runtime.capture.state.atoms import for_each_class
from rank_runtime.capture.state.frames import iterators_in, set_variable, variables_of

ATTRIBUTE, POSITION, KEY, FIXED = ".", "#", ":", "!"
"""What lies in a FIXED slot is looked into, but never replaced."""
_MODULE_TABLES = {"P": "_parameters", "B": "_buffers", "M": "_modules"}
_TORCHS_OWN = frozenset(vars(torch.nn.Module())) - {"training", "_non_persistent_buffers_set"}
_HOOK_TABLES = [name for name in _TORCHS_OWN if name.endswith("_hooks")]
_CONTAINERS = (OrderedDict, defaultdict, dict, list, deque, set)
_HEAP_TYPE = 1 << 9
_LARGE_BYTES = 16 << 20

Slots = Iterator[tuple[str, Any, Any]]


class Walked:
    """An object of Reprise's own that leads to the program's. The walk passes over all others."""

    def slots(self) -> Slots:
        return iter(())


class Variables(Walked):
    """Those of a running function. It stands for each call of that function in turn."""

    frame: types.FrameType | None = None

    def slots(self) -> Slots:
        return _of_frame(self.frame)


def _of_frame(frame: types.FrameType | None) -> Slots:
    return ((ATTRIBUTE, name, each) for name, each in (variables_of(frame) if frame else {}).items())


def _frame_of(holder: Any) -> types.FrameType | None:
    frame: types.FrameType | None = holder.frame if type(holder) is Variables else holder.gi_frame
    return frame


def stateful_parts(iterator: Any) -> Iterator[Any]:
    """Yield what lies inside an iterator and has more state than a count, down to the first iterators in Python.

    The sequences that it goes through are among that, but for a large tuple, which is mostly a tensor's pieces.
    """
    for each in iterators_in(iterator):
        if type(each) is types.GeneratorType or is_transparent(type(each)):
            yield each
            continue
        yield from stateful_parts(each)
        has_items = type(each) is itertools.cycle or type(each).__name__.endswith("iterator")
        for items in gc.get_referents(each) if has_items else ():
            is_small = (
                type(items) is tuple and sum(getattr(item, "nbytes", 64) for item in items) < _LARGE_BYTES
            )
            is_small = is_small and not any(hasattr(type(item), "__next__") for item in items)
            if is_small or type(items) in (list, np.ndarray):
                yield items


@for_each_class
def base_in_c(kind: type) -> type:
    """Return the class, written in C, that lays out the instances of `kind`."""
    return next(
        base
        for base in kind.__mro__
        if not base.__flags__ & _HEAP_TYPE or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


@for_each_class
def is_transparent(kind: type) -> bool:
    """Whether its slots are all the state that an instance has."""
    has_slots = any("__dict__" in vars(base) or "__slots__" in vars(base) for base in kind.__mro__)
    return base_in_c(kind) in (*_CONTAINERS, types.SimpleNamespace) or (
        base_in_c(kind) is object and has_slots
    )


@for_each_class
def _members(kind: type) -> dict[str, Any]:
    """Return the descriptors of the attributes that are not in an instance's dict."""
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base) or base is defaultdict)
    pairs = (pair for base in bases for pair in vars(base).items())
    return {name: each for name, each in pairs if isinstance(each, types.MemberDescriptorType)}


def attributes(holder: Any) -> dict[str, Any]:
    """Return the dict of an instance's own attributes, or an empty one."""
    found: dict[str, Any] = object.__getattribute__(holder, "__dict__") if type(holder).__dictoffset__ else {}
    return found


def slots_of(holder: Any) -> Slots:
    """Yield the sort, the key and the value of each slot."""
    kind = type(holder)
    if issubclass(kind, torch.nn.Module):
        yield from _of_module(holder)
    elif issubclass(kind, Walked):
        yield from holder.slots()
    elif kind is types.GeneratorType:
        yield from (variables := [*_of_frame(holder.gi_frame)])
        named = {id(each) for _, _, each in variables}
        unnamed = (each for each in stateful_parts(holder) if id(each) not in named)
        yield from ((FIXED, f"iterator{index or ''}", each) for index, each in enumerate(unnamed))
    elif issubclass(kind, type | types.ModuleType):
        pairs = [*vars(holder).items()]
        yield from ((ATTRIBUTE, name, each) for name, each in pairs if not _is_pythons(name, each))
        yield from (
            (FIXED, each.__name__, each) for each in vars(holder) and getattr(holder, "__bases__", ())
        )
    elif kind is types.CellType:
        with suppress(ValueError):
            yield ATTRIBUTE, "cell_contents", holder.cell_contents
    elif kind is types.FunctionType:
        cells = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
        yield from ((FIXED, name, cell) for name, cell in cells)
        yield from ((FIXED, name, getattr(holder, name)) for name in ("__defaults__", "__kwdefaults__"))
        yield from ((ATTRIBUTE, name, each) for name, each in [*vars(holder).items()])
    elif kind in (staticmethod, classmethod, property):
        yield FIXED, "", holder.fget if kind is property else holder.__func__
    else:
        yield from _of_instance(holder)


def _is_pythons(name: object, value: Any) -> bool:
    """`torch.compile` adds such names too. A special method, such as `__call__`, is the program's own."""
    is_method = str(name).endswith("__") and isinstance(value, types.FunctionType)
    return str(name).startswith(("__", "_abc_")) and not is_method


def _of_module(module: torch.nn.Module) -> Slots:
    own = vars(module)
    for sort, table in _MODULE_TABLES.items():
        for name, each in (own.get(table) or {}).items():
            yield sort, name, each
    for name, each in [*own.items()]:
        if name not in _TORCHS_OWN:
            yield ATTRIBUTE, name, each
    for table in filter(own.get, _HOOK_TABLES):  # Their keys are counted through the whole process.
        yield from ((FIXED, f"{table}{index}", each) for index, each in enumerate(own[table].values()))


def _of_instance(holder: Any) -> Slots:
    base: Any = base_in_c(type(holder))
    if issubclass(base, dict):
        yield from ((KEY, key, each) for key, each in [*base.items(holder)])
    elif base is set:
        yield from ((KEY, key, None) for key in [*set.__iter__(holder)])
    elif base in (list, deque, tuple):
        yield from ((POSITION, index, each) for index, each in enumerate([*base.__iter__(holder)]))
    if (own := attributes(holder)) is not holder:  # Some dicts are their own `__dict__`.
        resource = "_iterator" if issubclass(type(holder), DataLoader) else None
        yield from ((ATTRIBUTE, name, each) for name, each in [*own.items()] if name != resource)
    for name, member in _members(type(holder)).items():
        with suppress(AttributeError):
            yield ATTRIBUTE, name, member.__get__(holder)


def put(holder: Any, sort: str, key: Any, value: Any) -> None:
    """Set any slot but a position."""
    kind, base = type(holder), base_in_c(type(holder))
    if sort in _MODULE_TABLES:
        vars(holder)[_MODULE_TABLES[sort]][key] = value
    elif sort == KEY:
        set.add(holder, key) if base is set else base.__setitem__(holder, key, value)  # type: ignore[index]
    elif issubclass(kind, type):
        type.__setattr__(holder, key, value)
    elif kind is types.CellType:
        holder.cell_contents = value
    elif kind in (Variables, types.GeneratorType):
        if frame := _frame_of(holder):
            set_variable(frame, key, value)
    elif key in _members(kind):
        _members(kind)[key].__set__(holder, value)
    else:
        attributes(holder)[key] = value


def drop(holder: Any, sort: str, key: Any) -> None:
    kind, base = type(holder), base_in_c(type(holder))
    if sort in _MODULE_TABLES:
        del vars(holder)[_MODULE_TABLES[sort]][key]
    elif sort == KEY:
        set.remove(holder, key) if base is set else base.__delitem__(holder, key)  # type: ignore[attr-defined]
    elif issubclass(kind, type):
        type.__delattr__(holder, key)
    elif kind is types.CellType or key in _members(kind):
        object.__delattr__(holder, key)
    elif kind not in (Variables, types.GeneratorType):
        del attributes(holder)[key]


def drop_hooks(module: torch.nn.Module, is_gone: Callable[[str, Any], bool]) -> None:
    """`is_gone` gets the name of a table, and a hook in it."""
    for name in _HOOK_TABLES:
        table = vars(module).get(name) or {}
        for key in [key for key, each in table.items() if is_gone(name, each)]:
            del table[key]


def put_positions(holder: Any, values: list[Any]) -> None:
    base: Any = base_in_c(type(holder))
    base.clear(holder)
    base.extend(holder, values)


def new_instance(kind: type, maxlen: int | None) -> Any:
    """Return an instance with nothing in its slots. None of its class's own code runs."""
    base: Any = base_in_c(kind)
    made = base.__new__(kind)
    if base is deque:
        deque.__init__(made, (), maxlen)
    if isinstance(made, torch.nn.Module):
        torch.nn.Module.__init__(made)
    elif isinstance(made, DataLoader):
        made._iterator = None
    elif isinstance(made, torch.optim.Optimizer):
        torch.optim.Optimizer.__setstate__(
            made, {"defaults": {}}
        )  # It has the class call the hooks of a step.
    return made


def is_container(kind: type) -> bool:
    return kind in _CONTAINERS or (kind.__module__ in ("collections", "types") and is_transparent(kind))
