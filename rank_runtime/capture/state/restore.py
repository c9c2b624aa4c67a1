"""Putting saved state back into the objects that the program's start has built again.

It imports nothing, and calls nothing that a checkpoint names. An object that was born in training is made as an empty
instance of a class that the program has defined, and then filled.
"""

import array
import functools
import json
import sys
import types
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from rank_runtime.capture.state import atoms, leaves, slots
from rank_runtime.capture.state.reachable import (
    AS_BUILT,
    VIEW,
    Change,
    Reachable,
    Saved,
    SavedNode,
    clock_spans,
    differing_keys,
    is_reading,
)
from rank_runtime.capture.state.slots import ATTRIBUTE, FIXED, KEY, POSITION
from rank_runtime.capture.state.walk import (
    ADDRESS,
    COMPOUND,
    ITEMS,
    NAMED,
    NOTHING,
    PARTIAL,
    REFERENCE,
    ROOT,
    Kind,
    parts_of,
    recipe_of,
)
from rank_runtime.capture.tensor_access import copied_to, is_sharded, local_part
from rank_runtime.hooks.rewriting import codes_in

_MISSING: Any = object()
_IDENTIFYING = ("code", "maxlen")
_NOT_SLOTS = (*_IDENTIFYING, PARTIAL, "new_hooks")


class Restore:
    """It is carried out as it is made. A fork takes only what training has changed."""

    def __init__(
        self,
        reachable: Reachable,
        saved: Saved,
        device: torch.device,
        *,
        is_fork: bool = False,
        has_strayed: bool = False,
    ) -> None:
        """`has_strayed` says that the program has run on since its first walk, which a fork must undo too."""
        self.is_plain = reachable.scope.is_plain
        self._undoes_start_up = has_strayed or not is_fork
        self._reachable, self.saved, self._device = reachable, saved, device
        self._least = Change.IN_TRAINING if is_fork else Change.AT_START_UP
        self._live = reachable.look()
        self._clocks = clock_spans()
        self._live_names = {id(each): name for name, each in self._live.objects.items()}
        self.objects: dict[str, Any] = {ROOT: self._live.objects[ROOT]}
        self.built: set[str] = set()
        self._taken = {id(each) for name, each in reachable.originals.items() if name in saved.nodes}
        self._before: list[tuple[Any, Any]] = []
        self.unfilled: list[tuple[str, str]] = []
        self._waiting = deque[str]()
        for name, root in self._live.objects[ROOT].items():
            if text := saved.nodes[ROOT].texts.get(FIXED + name):
                self._value(text, root, Change.NONE)
        self._fill_all()
        # Modules, classes and closures are reached through code, which has no slots for them.
        for name, node in saved.nodes.items():
            if name not in self.objects and (not node.is_born or node.type_name == "builtins:module"):
                self._object(name, _MISSING, Change.NONE)
                self._fill_all()
        self._complete_built()

    def holds_none(self, name: str, slot: str) -> bool:
        return _slots_in(self.objects[name]).get(self._place(slot, Change.NONE), _MISSING) is None

    def texts_before(self, found: Any) -> dict[str, str]:
        return self._live.nodes[self._live_names[id(found)]].texts

    def _fill_all(self) -> None:
        while self._waiting:
            name = self._waiting.popleft()
            node, found = self.saved.nodes[name], self.objects[name]
            with torch.no_grad():
                if node.kind is Kind.OPEN:
                    self._fill_slots(name, node, found)
                # A fork too must shuffle its first epoch as its parent did.
                elif node.kind is Kind.GENERATOR and (
                    self._reachable.scope.is_quick or self._is_due(name, node, "state")
                ):
                    leaves.set_generator(found, node.texts["state"])
                elif node.kind in (Kind.TENSOR, Kind.ARRAY):
                    self._fill_values(name, node, found)
                    self._fill_attributes(node, found)

    def _is_due(self, name: str, node: SavedNode, key: str) -> bool:
        """Whether a leaf's state is restored. In a resume all is, since the start may have drawn it by chance."""
        return self._least is Change.AT_START_UP or name in self.built or node.change(key) >= self._least

    def _value(self, text: str, current: Any, change: Change) -> Any:
        """Return the value that `text` stands for, or _MISSING. `current` is what the slot holds now."""
        if text.startswith(REFERENCE):
            return self._object(text[1:], current, change)
        if text.startswith(ADDRESS):
            return _MISSING if (found := self._object(text[1:], _MISSING, change)) is _MISSING else id(found)
        if text in (NOTHING, AS_BUILT):
            return current
        if text.startswith(NAMED):
            return atoms.find_named(text[1:]) or _MISSING
        with suppress(LookupError):
            return self._compound(text, current, change) if text.startswith(COMPOUND) else atoms.read(text)
        return _MISSING

    def _compound(self, text: str, current: Any, change: Change) -> Any:
        type_name, *texts = json.loads(text[1:])
        old = list(parts_of(current) or ()) if atoms.name_of(type(current)) == type_name else []
        padded = [*old, *[_MISSING] * len(texts)]
        parts = [self._value(each, padded[index], change) for index, each in enumerate(texts)]
        if any(each is _MISSING for each in parts):
            return _MISSING
        if len(old) == len(parts) and all(map(_is_same, old, parts)):
            return current
        if type_name == atoms.name_of(types.MethodType):
            return getattr(parts[0], parts[1], _MISSING)
        if (kind := atoms.class_named(type_name)) is functools.partial:
            return functools.partial(parts[0], *parts[1], **parts[2])
        return slots.base_in_c(kind).__new__(kind, parts)

    def _object(self, name: str, current: Any, change: Change) -> Any:
        if name in self.objects:
            return self.objects[name]
        node = self.saved.nodes[name]
        found = self._view(node, current) if VIEW in node.texts and change else _MISSING
        found = self._counterpart(name, node, current, change) if found is _MISSING else found
        if node.kind is Kind.ITERATOR:
            found = self._new_iterator(node, found)
        elif found is _MISSING and change >= self._least and node.kind is not Kind.LEFT:
            with suppress(LookupError):
                found = self._new(name, node)
                self.built.add(name)
        if found is not _MISSING:
            self.objects[name] = found
            self._taken.add(id(found))
            live = self._live.nodes.get(self._live_names.get(id(found), "?"))
            if not live or live.kind is not Kind.LEFT:
                self._waiting.append(name)
            elif node.kind is Kind.LEFT and not node.is_born:
                self._fill_attributes(node, found)
        return found

    def _view(self, node: SavedNode, current: Any) -> Any:
        owner, *form = json.loads(node.texts[VIEW])
        whole = self._object(owner, _MISSING, Change.IN_TRAINING)
        if whole is _MISSING or whole.untyped_storage().nbytes() != whole.nbytes:
            return _MISSING
        with suppress(RuntimeError):  # The owner has yet to get its shape.
            view = whole.detach().as_strided(*form)
            return current if type(current) is torch.Tensor and current.is_set_to(view) else view
        return _MISSING

    def _fill_attributes(self, node: SavedNode, holder: Any) -> None:
        """Restore those that the training has changed, of an object whose state is otherwise not in slots."""
        for slot in (slot for slot in node.texts if slot.startswith(ATTRIBUTE)):
            change, own = node.change(slot), slots.attributes(holder)
            value = self._value(node.texts[slot], own.get(slot[1:], _MISSING), change)
            if change is Change.IN_TRAINING and value is not _MISSING:
                own[slot[1:]] = value

    def _counterpart(self, name: str, node: SavedNode, current: Any, change: Change) -> Any:
        def fits(found: Any) -> bool:
            if found is _MISSING or atoms.name_of(type(found)) != node.type_name:
                return False
            return not is_sharded(saved := self.saved.data.get(name)) or saved.placements == found.placements  # type: ignore[union-attr]

        if not node.is_born and fits(original := self._reachable.originals.get(name, _MISSING)):
            return original
        if fits(parameter := self.saved.parameters.get(name, _MISSING)) and id(parameter) not in self._taken:
            return parameter
        # The tensor that a slot had at first may be a view of another, so a newer one must not be copied into it.
        is_view = node.type_name in ("torch:Tensor", "numpy:ndarray") and change is Change.IN_TRAINING
        values = self.saved.data.get(name) if is_view else None
        for found in (current, self._live.objects.get(name, _MISSING)):
            if (
                fits(found)
                and id(found) not in self._taken
                and (values is None or leaves.have_same_bits(found, values))
            ):
                live = self._live.nodes.get(self._live_names.get(id(found), "?"))
                if not live or all(live.texts.get(key) == node.texts.get(key) for key in _IDENTIFYING):
                    return found
        return _MISSING

    def _new(self, name: str, node: SavedNode) -> Any:
        """Build what was born in training, or raise LookupError."""
        kind = atoms.class_named(node.type_name)
        place = node.texts.get("device", "cpu")
        device = (
            self._device
            if place == "cuda" or (place != "cpu" and self._device.type == "cpu")
            else torch.device(place)
        )
        if node.kind is Kind.TENSOR:
            values = copied_to(self.saved.data[name], device)
            if is_sharded(values):
                return values
            return torch.nn.Parameter(values, False) if kind is torch.nn.Parameter else values
        if node.kind is Kind.ARRAY:
            values = self.saved.data[name].copy()
            return (
                array.array(values.dtype.char, values)
                if kind is array.array
                else bytearray(values)
                if kind is bytearray
                else values
            )
        if node.kind is Kind.GENERATOR:
            return leaves.new_generator(kind, node.texts["state"], device)
        if kind is types.CellType:
            return types.CellType()
        if kind is types.FunctionType:
            return self._new_function(node)
        if node.kind is Kind.OPEN and kind is tuple:
            return tuple(self._value(text, _MISSING, Change.IN_TRAINING) for text in node.texts.values())
        if (
            node.kind is not Kind.OPEN
            or PARTIAL in node.texts
            or not slots.is_transparent(kind)
            or hasattr(kind, "__del__")
        ):
            raise LookupError(name)
        return slots.new_instance(kind, json.loads(node.texts.get("maxlen", "null")))

    def _new_function(self, node: SavedNode) -> types.FunctionType:
        """Make a closure again from the project's own code."""
        full_name, _, line = node.texts["code"].rpartition(" ")
        module, _, qualified = full_name.partition(":")
        functions = (each for each in self._live.objects.values() if type(each) is types.FunctionType)
        for code in (
            code for each in functions if each.__module__ == module for code in codes_in(each.__code__)
        ):
            if (code.co_qualname, str(code.co_firstlineno)) == (qualified, line):
                *cells, defaults = (
                    self._value(node.texts[FIXED + key], _MISSING, Change.IN_TRAINING)
                    for key in (*code.co_freevars, "__defaults__")
                )
                return types.FunctionType(code, vars(sys.modules[module]), None, defaults, tuple(cells))
        raise LookupError(full_name)

    def _new_iterator(self, node: SavedNode, current: Any) -> Any:
        """Set the place of the `current` one if it goes over the same things, and otherwise make another."""
        old = (current is not _MISSING and recipe_of(current)) or (None, _MISSING)
        texts = [text for key, text in node.texts.items() if key.startswith(POSITION)]
        padded = [*old[1:], _MISSING]
        parts = [self._value(text, padded[index], Change.IN_TRAINING) for index, text in enumerate(texts)]
        if any(each is _MISSING for each in parts):
            return current
        self._fill_all()  # An iterator's place is cut to the length that its list has now.
        made = current if parts[0] is old[1] else leaves.ITERATOR_MAKERS[node.texts["maker"]](*parts[0])
        if parts[1:]:
            made.__setstate__(parts[1])
        return made

    def _fill_slots(self, name: str, node: SavedNode, holder: Any) -> None:
        if (items := node.texts.get(ITEMS)) is not None:
            if items != AS_BUILT and (node.change(ITEMS) >= self._least or name in self.built):
                self._before.append((holder, list(holder)))
                slots.put_positions(holder, json.loads(items))
            return
        live_name = self._live_names.get(id(holder), "?")
        live_node, entry_node = self._live.nodes.get(live_name), self._reachable.entry.get(live_name)
        live = live_node.texts if live_node and live_node.kind is Kind.OPEN else {}
        entry = entry_node.texts if entry_node else {}
        # What this attempt's start-up has changed is undone, if the saving one's had not, or had changed it back.
        moved: set[str] = set()
        if self._undoes_start_up:
            moved = live.keys() - node.texts.keys() if node.is_born else set(differing_keys(entry, live))
        if isinstance(holder, torch.nn.Module):
            self._drop_removed_hooks(node, holder)
        current = _slots_in(holder)
        wanted: dict[tuple[str, Any], Any] = {}
        for slot, text in ((slot, text) for slot, text in node.texts.items() if slot not in _NOT_SLOTS):
            change = Change.IN_TRAINING if name in self.built else node.change(slot)
            place = self._place(slot, change)
            text = entry.get(slot, text) if text == AS_BUILT and slot in moved else text
            is_due = (change >= self._least or slot in moved) and not self._is_own(
                text, live.get(slot), change
            )
            value = self._held(name, slot, text, current.get(place, _MISSING), change, is_due=is_due)
            if value is not _MISSING and place[1] is not _MISSING:
                wanted[place] = value
        for sort, key in [place for place in current if place not in wanted]:
            slot = sort + (self._live.text(key, "") if sort == KEY else str(key))
            is_gone = node.changes.get(slot, Change.NONE) >= self._least or slot in moved
            # Of a collection that was born in training, no earlier walk says which items have gone.
            is_gone |= sort in (KEY, POSITION) and (node.is_born or not live) and node.is_trained
            if not is_gone or (sort != POSITION and self._is_left(live.get(slot, ""))):
                wanted[sort, key] = current[sort, key]
        if _keys_in(current) != _keys_in(wanted) or not all(map(_is_same, current.values(), wanted.values())):
            self._before.append((holder, current))
            _write(holder, current, wanted, is_reordered=node.is_trained)

    def _drop_removed_hooks(self, node: SavedNode, module: torch.nn.Module) -> None:
        gone = [key for key in node.changes if key.startswith(FIXED) and key not in node.texts]
        if tables := {key[1:].rstrip("0123456789") for key in gone if node.change(key) is Change.IN_TRAINING}:
            kept = {text for key, text in node.texts.items() if key.startswith(FIXED)}
            # A library's function has no name of its own in the table, so its hook is left where it is.
            slots.drop_hooks(
                module,
                lambda table, hook: table in tables and self._live.text(hook, "") not in (*kept, NOTHING),
            )

    def _place(self, slot: str, change: Change) -> tuple[str, Any]:
        sort, key = slot[0], slot[1:]
        if sort == KEY:
            return sort, self._value(key, _MISSING, change)
        return sort, int(key) if sort == POSITION else key

    def _held(self, name: str, slot: str, text: str, old: Any, change: Change, *, is_due: bool) -> Any:
        """Return what a slot is to hold. An object in it is restored even if the slot keeps it."""
        if slot.startswith(FIXED):
            self._value(text, old, Change.NONE)
            return old
        new = self._value(text, old, change) if is_due or text.startswith((REFERENCE, COMPOUND)) else old
        if new is _MISSING and is_due:
            self.unfilled.append((name, slot))
        is_iterator = text.startswith(REFERENCE) and self.saved.nodes[text[1:]].kind is Kind.ITERATOR
        return new if new is not _MISSING and (is_due or is_iterator) else old

    def undo(self) -> None:
        """Give each slot that was written what it had held. Tensors and generators stay as they are."""
        for holder, before in reversed(self._before):
            if isinstance(before, list):
                slots.put_positions(holder, before)
            else:
                _write(holder, _slots_in(holder), before, is_reordered=True)

    def _is_own(self, saved: str, live: str | None, change: Change) -> bool:
        """Whether this attempt keeps its own resource, device, reading of a clock, or text from its start-up."""
        if live and self._is_left(live) and not saved.startswith(REFERENCE):
            return True
        if live and saved[0] == live[0] == atoms.DEVICE:
            return True
        if live and is_reading(saved, self.saved.clocks) and is_reading(live, self._clocks):
            return True
        is_text = saved.startswith(atoms.TEXTS) and bool(live and live.startswith(atoms.TEXTS))
        return is_text and (change is Change.AT_START_UP or (change is Change.NONE and not self.is_plain))

    def _is_left(self, text: str) -> bool:
        node = self._live.nodes.get(text[1:]) if text.startswith(REFERENCE) else None
        return text == NOTHING or bool(node and node.kind is Kind.LEFT)

    def _fill_values(self, name: str, node: SavedNode, found: Any) -> None:
        values = self.saved.data.get(name)
        is_tensor = node.kind is Kind.TENSOR
        if (
            is_tensor
            and found.is_leaf
            and not found.is_inference()
            and self._is_due(name, node, "is_trained")
        ):
            found.requires_grad_(node.texts["is_trained"] == "True")
        is_due = name in self.saved.elsewhere or self._is_due(name, node, "digest")
        if values is None or not is_due:
            return
        target = leaves.bare(found) if is_tensor else np.asarray(found)
        if (target.dtype, target.shape) != (values.dtype, values.shape):
            del target
            if node.change("form") < Change.IN_TRAINING and self._least is Change.IN_TRAINING:
                return  # A fork has built another model, which its check will find.
            if is_tensor:
                found.data = values.to(found.device, copy=True)
            elif not isinstance(found, np.ndarray):
                found[:] = self._new(name, node)
        elif name not in self.built and not leaves.have_same_bits(target, values):
            with torch.inference_mode(is_tensor and found.is_inference()):
                local_part(target).copy_(local_part(values)) if is_tensor else np.copyto(target, values)  # type: ignore[arg-type]
        if (gradient := self.saved.data.get(f"{name}.grad")) is not None:
            found.grad = copied_to(gradient, found.device)

    def _complete_built(self) -> None:
        """An instance whose methods are closures, as a metric's are, makes them again in `__setstate__`."""
        for name in dict.fromkeys(name for name, _ in self.unfilled if name in self.built):
            found = self.objects[name]
            if hasattr(type(found), "__setstate__"):
                with suppress(Exception):  # The check then names what is missing.
                    found.__setstate__(dict(slots.attributes(found)))


def _is_same(old: Any, new: Any) -> bool:
    write = atoms.writer_for(type(new))
    return old is new or (write is not None and type(old) is type(new) and write(old) == write(new))


def _write(holder: Any, current: dict[Any, Any], wanted: dict[Any, Any], *, is_reordered: bool) -> None:
    """Change the slots that differ. With `is_reordered`, a dict's keys also get the wanted order."""
    old, new = (
        [each for (sort, _), each in table.items() if sort == POSITION] for table in (current, wanted)
    )
    if not isinstance(holder, tuple) and (len(old) != len(new) or not all(map(_is_same, old, new))):
        slots.put_positions(holder, new)
    is_refilled = is_reordered and _keys_in(current) != _keys_in(wanted)
    for sort, key in current:
        if sort not in (POSITION, FIXED) and ((sort, key) not in wanted or (sort == KEY and is_refilled)):
            slots.drop(holder, sort, key)
    for (sort, key), value in wanted.items():
        is_new = (sort == KEY and is_refilled) or not _is_same(current.get((sort, key), _MISSING), value)
        if sort not in (POSITION, FIXED) and is_new:
            slots.put(holder, sort, key, value)


def _slots_in(holder: Any) -> dict[tuple[str, Any], Any]:
    return {(sort, key): value for sort, key, value in slots.slots_of(holder)}


def _keys_in(table: dict[tuple[str, Any], Any]) -> list[tuple[str, Any]]:
    """A tensor that is a key cannot be compared."""
    return [(sort, key if atoms.writer_for(type(key)) else id(key)) for sort, key in table]
