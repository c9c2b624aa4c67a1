"""The walk: a table of all objects that some roots lead to, with a text for what lies in each of their slots."""

import functools
import gc
import json
import os
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np
import torch
import wrapt
from torch.utils.data import DataLoader, Dataset
from xxhash import xxh3_64_hexdigest

from rank_runtime.capture.state import atoms, leaves, long, sharding
from rank_runtime.capture.state.frames import dead_variables
from rank_runtime.capture.state.long import LONG, is_long
from rank_runtime.capture.state.slots import (
    ATTRIBUTE,
    FIXED,
    KEY,
    POSITION,
    Slots,
    Walked,
    attributes,
    base_in_c,
    is_container,
    is_transparent,
    slots_of,
)
from rank_runtime.capture.tensor_access import is_sharded

REFERENCE, ADDRESS, COMPOUND, NAMED, NOTHING = "@", "&", "t", "g", "-"
"""The first letters of the texts that are no atoms: a node, its `id`, a tuple or the like, a library's function,
and the rest."""
ROOT = ""
ITEMS = "items"
"""Has all the items of a long list, in place of a slot for each."""
PARTIAL = "partial"
"""Marks a node that can be restored in place, but not built."""
_TOO_LONG = 100_000
AS_IT_IS = "*"
"""In place of a digest, it keeps a long collection shut."""
_LOWEST_ADDRESS = 1 << 22
_MAX_SEARCHED = 300
_WITHOUT_STATE = ("builtins", "torch", "sqlite3", "_contextvars")
"""Their objects in C are views, descriptors, streams and connections."""
_OWN_MODULES = "rank_runtime."
_LOADER_PARTS = ("dataset", "sampler", "batch_sampler", "generator", "collate_fn", "base_dataloader")
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_TRAINED = (torch.nn.Module, torch.optim.Optimizer)
_CODE = (type, types.ModuleType, types.FunctionType)


class Kind(StrEnum):
    """How a node is saved."""

    OPEN = "open"
    """By its slots."""
    TENSOR = "tensor"
    ARRAY = "array"
    GENERATOR = "generator"
    ITERATOR = "iterator"
    LONG = "long"
    """Not at all, since it is a long collection that has not changed."""
    LEFT = "left"
    """Not at all, since it holds a resource or is a library's business."""
    OPAQUE = "opaque"
    """Not at all, though the project holds it and it may have state."""


@dataclass(slots=True)
class Node:
    """One object, as it was when the walk met it."""

    kind: Kind
    type_name: str
    texts: dict[str, str]
    """What it holds, by the sort of each slot and its key."""
    is_data: bool = False
    """True of a dataset and all that it holds."""
    is_projects: bool = False


@dataclass
class Scope:
    """What a walk looks into."""

    project: str = os.devnull
    """The folder of the user's own code. Only there are the variables of modules and classes followed."""
    left: tuple[type, ...] = ()
    left_ids: Collection[int] = ()
    data: list[Any] = field(default_factory=list)
    """What is a dataset, whatever its class."""
    follows_variables: bool = True
    """Otherwise the global variables of the project's modules are not followed."""
    reads_gpu: bool = True
    """A forked process must not, so it leaves a GPU's generators alone."""
    is_plain: bool = False
    """No adapter knows the libraries, so generators are opened, and so is all that holds a model or an optimizer."""
    dead: dict[int, set[str]] = field(default_factory=dict)
    """The variables that the program has no more use for, by the id of what holds them."""
    is_quick: bool = False
    """If so, all is treated as a dataset is, and a long collection is judged by a sample of its items."""

    def owns(self, code: Any) -> bool:
        """Whether a module, a class or a function is the project's."""
        if isinstance(code, types.FunctionType | types.CodeType):
            return is_in(getattr(code, "__code__", code).co_filename, self.project)  # type: ignore[union-attr]
        module = code if isinstance(code, types.ModuleType) else sys.modules.get(str(code.__module__))
        return is_in(str(attributes(module).get("__file__")), self.project)


@functools.cache
def is_in(file: str, project: str) -> bool:
    path = os.path.abspath(file) if file.endswith((".py", ".pyc")) else ""
    return path.startswith(f"{project}/") and "/site-packages/" not in path.removeprefix(project)


class Walk:
    """It is carried out as it is made. An object is named after the first path that leads to it."""

    def __init__(
        self,
        roots: dict[str, Any],
        scope: Scope,
        known: dict[int, tuple[str, Any]] | None = None,
        digests: Callable[[str], str | None] | None = None,
    ) -> None:
        """The `known` objects keep their names, by their ids. A long collection is opened if it has another
        digest than `digests` gives for its name."""
        self.nodes: dict[str, Node] = {}
        self.objects: dict[str, Any] = {}
        self.flushable: list[Any] = []
        """The writers with a thread of their own, such as TensorBoard's."""
        self._scope, self._known, self._digests = scope, known or {}, digests
        self._taken = {name for name, _ in self._known.values()}
        self._names: dict[int, str] = {}
        self._large_numbers: set[int] = set()
        self._data = {id(each) for each in scope.data}
        self._roots = {id(each) for each in roots.values()}
        self._owns = atoms.for_each_class(scope.owns)
        self._is_a_part = atoms.for_each_class(self._may_be_a_part)
        # Code comes after objects, so that these get the plainer names. Long collections come last, once it is known
        # which of them belong to a dataset.
        self._queues: list[deque[tuple[str, Any, bool]]] = [deque(), deque(), deque()]
        self._is_held_by_project = True
        self._is_in_data = False
        self.objects[ROOT] = roots
        self.nodes[ROOT] = Node(
            Kind.OPEN, "", {FIXED + name: self.text(each, name) for name, each in roots.items()}
        )
        while queue := next(filter(None, self._queues), None):
            name, found, self._is_held_by_project = queue.popleft()
            self._is_in_data = scope.is_quick or id(found) in self._data or issubclass(type(found), Dataset)
            try:
                self.nodes[name] = self._node(name, found)
            except Exception:  # A stranger's object can be anything, and must train all the same.
                self.nodes[name] = Node(Kind.OPAQUE, atoms.name_of(type(found)), {"may_change": "yes"})
        self._name_addresses()
        del (
            self._is_a_part
        )  # It is a cycle, which would keep all the objects alive until the next collection.

    def _name_addresses(self) -> None:
        """Programs keep tables by `id(parameter)`. Such a number may have been met before its object was."""
        names = {
            f"i{each:#x}": ADDRESS + self._names[each] for each in self._large_numbers & self._names.keys()
        }
        keys = {KEY + number: KEY + name for number, name in names.items()}
        for node in self.nodes.values() if names else ():
            node.texts = {keys.get(key, key): names.get(text, text) for key, text in node.texts.items()}

    def text(self, value: Any, path: str) -> str:
        """Return what stands for `value` in a slot. If it is an object that is new to the walk, it is queued."""
        kind = type(value)
        if kind is int and value > _LOWEST_ADDRESS:
            self._large_numbers.add(value)
            if value in self._names:
                return ADDRESS + self._names[value]
        if write := atoms.writer_for(kind):
            return write(value)
        address = id(value)  # Each call of `id` goes through the audit hooks.
        if self._is_in_data and not issubclass(kind, (torch.nn.Module, *_CODE)):
            self._data.add(address)
        if (name := self._names.get(address)) is not None:
            return REFERENCE + name
        if issubclass(kind, wrapt.ObjectProxy):
            return self.text(value.__wrapped__, path)
        if (parts := parts_of(value)) is not None:
            texts = [self.text(each, f"{path}[{index}]") for index, each in enumerate(parts)]
            return COMPOUND + json.dumps(
                [atoms.name_of(kind), *(sorted(texts) if kind is frozenset else texts)]
            )
        is_code = issubclass(kind, _CODE)
        if kind is types.BuiltinFunctionType or (is_code and not self._owns(value)):
            if kind is types.FunctionType:  # A library's decorator may hide a function of the project.
                self.text(vars(value).get("__wrapped__"), path)
            name = atoms.name_of(value) if callable(value) else f"{attributes(value).get('__name__')}:"
            return NAMED + name if atoms.find_named(name) is value else NOTHING
        is_ours = str(kind.__module__).startswith(_OWN_MODULES) and not issubclass(
            kind, (torch.nn.Module, Walked)
        )
        if is_ours or issubclass(kind, leaves.STATELESS):
            return NOTHING
        name, mark = self._known.get(address, ("", None))
        is_known = mark() is value if type(mark) is weakref.ref else mark is kind or mark is value
        if not is_known or name in self.objects:
            name = _name_of_code(value) if is_code else path
            while name in self._taken or name in self.objects:
                name += "'"
        self._names[address], self.objects[name] = name, value
        queue = 1 if is_code else 2 if is_long(value, is_data=True) else 0
        self._queues[queue].append((name, value, self._is_held_by_project))
        return REFERENCE + name

    def _node(self, name: str, found: Any) -> Node:
        kind = type(found)
        node = Node(Kind.OPEN, atoms.name_of(kind), {}, self._is_in_data)
        slots: Slots = iter(())
        dead = self._scope.dead.get(address := id(found), set())
        if (
            address in self._scope.left_ids
            or issubclass(kind, self._scope.left)
            or sharding.is_machinery(kind)
        ):
            node.kind = Kind.LEFT
        elif issubclass(kind, Walked):
            self._is_held_by_project, slots = True, slots_of(found)
        elif kind is types.GeneratorType and self._scope.is_plain and not found.gi_running:
            node.texts |= {
                "code": f"{found.__qualname__} {found.gi_code.co_firstlineno}",
                PARTIAL: "generator",
            }
            # A resume takes its items again, which also brings back the readers that it holds.
            self._is_held_by_project, slots = False, slots_of(found)
            dead = dead_variables(found.gi_code, found.gi_frame.f_lasti) if found.gi_frame else dead
        elif issubclass(kind, torch.Tensor):
            slots = self._tensor(node, found)
        elif kind is torch.Generator and found.device.type != "cpu" and not self._scope.reads_gpu:
            node.kind = Kind.LEFT
        elif issubclass(kind, leaves.GENERATORS):
            node.kind, node.texts["state"] = Kind.GENERATOR, leaves.state_of_generator(found)
            node.texts["device"] = leaves.place_of(found.device) if kind is torch.Generator else "cpu"
        elif issubclass(kind, leaves.ARRAYS):
            is_mapped = issubclass(kind, np.memmap) or isinstance(
                getattr(found, "base", None), leaves.RESOURCES
            )
            values = np.asarray(found)
            node.kind = Kind.LEFT if is_mapped else Kind.OPAQUE if values.dtype.kind in "OV" else Kind.ARRAY
            node.texts["form"] = f"{values.dtype}{values.shape}"
            if node.kind is Kind.OPAQUE:  # Of an array of objects, the bytes are their addresses.
                node.texts["sign"] = xxh3_64_hexdigest(values.tobytes())
        elif issubclass(kind, DataLoader) or "base_dataloader" in attributes(found):
            self._data.add(id(attributes(found).get("dataset")))
            if self._scope.is_plain and not self._scope.is_quick:
                self._is_held_by_project, slots = False, slots_of(found)
            else:
                own, node.texts[PARTIAL] = attributes(found), "loader"
                slots = ((FIXED, part, own[part]) for part in _LOADER_PARTS if part in own)
        elif issubclass(kind, _CODE) or kind in (types.CellType, staticmethod, classmethod, property):
            self._is_held_by_project, self._is_in_data = True, self._scope.is_quick
            slots = slots_of(found)
            if kind is types.FunctionType:
                node.texts["code"] = f"{atoms.name_of(found)} {found.__code__.co_firstlineno}"
                self.text(sys.modules.get(found.__module__) if self._scope.follows_variables else None, "")
        elif not is_long(found, is_data=self._is_in_data) or self._must_open(name, node, found):
            slots = self._instance(node, found)
        counts: dict[str, int] = {}
        for sort, key, value in slots:
            key_text = self.text(key, f"{name}.key") if sort == KEY else str(key)
            path = f"{name}.{key_text[1:] if sort == KEY else key_text}".rstrip(".")
            if sort == POSITION and not atoms.writer_for(type(value)):
                # An item keeps its name if others are put before it, such as a callback of the first attempt alone.
                label = type(value).__name__
                counts[label] = counts.get(label, -1) + 1
                path = f"{name}[{label} {counts[label]}]"
            node.texts[sort + key_text] = NOTHING if dead and key in dead else self.text(value, path)
        return node

    def _tensor(self, node: Node, tensor: Any) -> Slots:
        if is_sharded(tensor) or (leaves.is_dense(tensor) and leaves.has_memory(tensor)):
            node.kind = Kind.TENSOR
            node.texts["form"] = f"{tensor.dtype}{tuple(getattr(tensor, 'ds_shape', tensor.shape))}"
            node.texts["device"] = leaves.place_of(tensor.device)
            node.texts["is_trained"] = str(tensor.requires_grad and tensor.is_leaf)
            own = vars(tensor) if type(tensor) in _PLAIN_TENSORS and not sharding.is_split(tensor) else {}
            yield from ((ATTRIBUTE, name, each) for name, each in own.items() if not name.startswith("_"))
        elif hasattr(tensor, "__tensor_flatten__"):
            yield from ((ATTRIBUTE, name, getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
        else:  # A module's `state_dict` has those that matter.
            node.kind = Kind.LEFT

    def _instance(self, node: Node, found: Any) -> Slots:
        kind = type(found)
        if sharding.is_wrapper(kind):
            self._is_held_by_project = False
            return (each for each in slots_of(found) if each[0] != ATTRIBUTE or sharding.is_state(*each[1:]))
        is_plain = is_container(kind)
        is_projects = self._owns(kind)
        if is_projects:
            self.text(kind, "")
        node.is_projects = is_projects
        if base_in_c(kind) is deque:
            node.texts["maxlen"] = json.dumps(found.maxlen)
        if kind is tuple or (is_transparent(kind) and (is_plain or is_projects or id(found) in self._roots)):
            self._is_held_by_project = is_projects or (is_plain and self._is_held_by_project)
            return slots_of(found)
        is_iterator = hasattr(kind, "__next__")
        if is_iterator and (recipe := recipe_of(found)):
            node.kind, node.texts["maker"] = Kind.ITERATOR, atoms.name_of(recipe[0])
            return ((POSITION, index, each) for index, each in enumerate(recipe[1:]))
        resources = self._resources_of(found)
        takes_part = self._scope.is_plain and torch.nn.Module in resources
        resources.discard(torch.nn.Module)
        holds_resource = bool(resources)
        is_held, self._is_held_by_project = self._is_held_by_project, False
        if issubclass(kind, torch.nn.Module):  # One that is wrapped for several ranks holds a process group.
            return (
                slot
                for slot in slots_of(found)
                if not holds_resource or slot[0] != ATTRIBUTE or _is_flag(slot)
            )
        if is_transparent(kind) and (takes_part or not holds_resource) and not is_iterator:
            return slots_of(found)
        # A queue has only locks, and a loader's iterator has a place beside its workers.
        is_resource = issubclass(kind, leaves.RESOURCES) or (
            not is_iterator and not resources <= leaves.LOCKS
        )
        is_state = is_iterator or not (
            node.is_data or callable(found) or kind.__module__.startswith(_WITHOUT_STATE)
        )
        node.kind = Kind.OPAQUE if is_held and is_state and not is_resource else Kind.LEFT
        if node.kind is Kind.OPAQUE:
            node.texts["sign"] = leaves.sign_of(found)
        # A script may read the count of its progress bar.
        own = attributes(found) if self._scope.is_plain and is_held and node.kind is Kind.LEFT else {}
        return ((ATTRIBUTE, key, own[key]) for key in [*own] if type(own[key]) is int and key[0] != "_")

    def _resources_of(self, start: Any) -> set[type]:
        """Search a library's object, and the library's objects that it holds. `Module` stands for all `_TRAINED`."""
        waiting, seen, resources = deque([start]), {id(start)}, set()
        writers = []
        while waiting and len(seen) < _MAX_SEARCHED:
            kind = type(found := waiting.popleft())
            if issubclass(kind, leaves.RESOURCES):
                resources.add(kind)
            elif found is start and not is_transparent(
                kind
            ):  # As a CSV writer does, it may hold a file's method.
                waiting.extend(
                    each.__self__ for each in gc.get_referents(found) if type(each) is types.BuiltinMethodType
                )
            elif is_transparent(kind) and not is_long(found, is_data=True):
                writers += [found] if callable(getattr(kind, "flush", None)) else []
                for _, _, each in slots_of(found):
                    if issubclass(type(each), _TRAINED):
                        resources.add(torch.nn.Module)
                    is_part = self._is_a_part(type(each)) and (type(each) is not set or each)
                    if is_part and id(each) not in seen and id(each) not in self._roots:
                        seen.add(id(each))
                        waiting.append(each)
        if any(issubclass(each, threading.Thread) for each in resources):
            self.flushable += writers
        return resources

    def _may_be_a_part(self, kind: type) -> bool:
        apart = (*_TRAINED, torch.Tensor, DataLoader, Dataset, *_CODE, *leaves.STATELESS)
        return not (
            atoms.writer_for(kind)
            or issubclass(kind, (*apart, *self._scope.left))
            or self._owns(kind)
            or sharding.is_wrapper(kind)
        )

    def _must_open(self, name: str, node: Node, found: Any) -> bool:
        """Decide on a long collection. If it stays shut, `node` gets its digest or its items."""
        digest = long.digest_of(found, is_sampled=self._scope.is_quick or self._digests is None)
        has_changed = self._digests is not None and self._digests(name) not in (digest.text, AS_IT_IS)
        if has_changed and (items := long.as_one_text(found)):
            node.texts[ITEMS] = items
            return False
        # What a dataset has cached can be as large as the memory.
        if (
            has_changed
            if digest.is_plain
            else not node.is_data and (has_changed or long.length_of(found) < _TOO_LONG)
        ):
            return True
        node.kind, node.texts["sign"] = Kind.OPAQUE if has_changed else Kind.LONG, digest.text
        return False


def mark_of(found: Any, *, may_hold: bool) -> Any:
    """Return what tells an object from a later one with its id. Only if it `may_hold` does that keep it alive."""
    # A module moves a tensor of a subclass by `swap_tensors`, which refuses one that has a weak reference.
    unswapped = () if torch.__future__.get_swap_module_params_on_conversion() else _PLAIN_TENSORS
    if issubclass(type(found), torch.Tensor) and type(found) not in unswapped:
        return type(found)
    return weakref.ref(found) if type(found).__weakrefoffset__ else found if may_hold else type(found)


def parts_of(value: Any) -> Collection[Any] | None:
    """Return the parts of a value that cannot change and is made from them, or None for any other."""
    kind = type(value)
    if issubclass(kind, tuple | frozenset) and long.length_of(value) <= LONG:
        return [*base_in_c(kind).__iter__(value)]  # type: ignore[attr-defined]
    if kind is types.MethodType:
        return value.__self__, getattr(value.__func__, "__name__", "")
    return (value.func, value.args, value.keywords) if kind is functools.partial else None


def _is_flag(slot: tuple[str, Any, Any]) -> bool:
    return slot[1] in ("training", "require_forward_param_sync")


def _name_of_code(code: Any) -> str:
    if isinstance(code, types.ModuleType):
        return code.__name__
    return f"{code.__module__}.{code.__qualname__}"


def recipe_of(iterator: Iterator[Any]) -> tuple[Any, ...] | None:
    """Return the maker of a built-in iterator, its arguments and its state, if it has such."""
    if type(iterator).__module__ in ("builtins", "itertools"):
        with suppress(TypeError):
            recipe: Any = iterator.__reduce__()
            is_known = recipe[0] in leaves.ITERATOR_MAKERS.values() and (
                recipe[0] is not iter or len(recipe[1]) == 1
            )
            return recipe if is_known else None
    return None
