"""The state that some roots lead to: what has changed in it, in the form that a checkpoint holds.

Each attempt runs the program's start again, and so builds most of that state by itself. Two early walks show what
it does not: one before a framework starts up, and one at the first step. A slot that still holds what it did at first
is not saved, which leaves each attempt its own process id, its own paths and its secrets, and a fork its settings.
"""

import gc
import json
import time
import types
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np
import psutil
import torch

from rank_runtime.capture.fingerprints.tensors import start_fingerprints
from rank_runtime.capture.state import atoms, leaves
from rank_runtime.capture.state.slots import ATTRIBUTE, FIXED, KEY, Variables, is_container
from rank_runtime.capture.state.walk import (
    AS_IT_IS,
    COMPOUND,
    NOTHING,
    PARTIAL,
    REFERENCE,
    Kind,
    Node,
    Scope,
    Walk,
    mark_of,
)
from rank_runtime.secrets import redact, secret_values

AS_BUILT = "="
"""Stands for the text that a slot had at the first walk."""
ORDER, VIEW = "order", "view"
_HAVE_FRAMES = (Variables, types.GeneratorType)
LARGE_BYTES = 1 << 20
"""A larger tensor or array is saved only once it has changed."""
_SAMPLED_BYTES = 64 << 10
"""A quick walk judges a larger array by a sample."""
_MAX_DATA_BYTES = 64 << 20
"""A dataset's array that is larger is never saved."""


class Change(IntEnum):
    """When a slot got what it holds."""

    NONE = 0
    AT_START_UP = 1
    IN_TRAINING = 2


@dataclass(slots=True)
class SavedNode:
    """A node of the walk, with what has become of it since the attempt began."""

    kind: Kind
    type_name: str
    texts: dict[str, str]
    changes: dict[str, int]
    """Those of the slots that have changed or are gone."""
    is_born: bool
    """True if it did not exist at the first walk."""

    def change(self, key: str) -> Change:
        return Change(self.changes.get(key, Change.AT_START_UP if self.is_born else Change.NONE))

    @property
    def is_trained(self) -> bool:
        return Change.IN_TRAINING in self.changes.values()


@dataclass
class Saved:
    """What a checkpoint holds of a walk."""

    nodes: dict[str, SavedNode]
    data: dict[str, Any] = field(default_factory=dict)
    """The values of tensors and arrays, by their nodes' names."""
    elsewhere: dict[str, str] = field(default_factory=dict)
    """The paths of those that the checkpoint holds in another place."""
    clocks: list[list[float]] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    """In a restore, the live ones at those paths. The walk may have met them by another way than it does now."""

    def stored(self, rewrite: Callable[[str], str] = str) -> dict[str, Any]:
        """As text, the table is one value of the checkpoint and not thousands."""
        rows = {name: [n.kind, n.type_name, n.texts, n.changes, n.is_born] for name, n in self.nodes.items()}
        table, secrets = json.dumps([rows, self.elsewhere, self.clocks]), secret_values()
        if redact(table, secrets) != table:
            table = json.dumps([_without_secrets(rows, secrets), self.elsewhere, self.clocks])
        return {"table": rewrite(table), "data": self.data}

    @classmethod
    def from_stored(cls, stored: dict[str, Any], rewrite: Callable[[str], str] = str) -> "Saved":
        rows, elsewhere, clocks = json.loads(rewrite(stored["table"]))
        nodes = {name: SavedNode(Kind(row[0]), *row[1:]) for name, row in rows.items()}
        return cls(nodes, dict(stored["data"]), elsewhere, clocks)

    def lost(self) -> list[str]:
        """Name what has changed, or may, and cannot be saved."""
        return [
            describe(name, node)
            for name, node in self.nodes.items()
            if (node.kind is Kind.OPAQUE and (node.is_trained or "may_change" in node.texts))
            or node.texts.get(PARTIAL) == "lost"
        ] + [f"a new hook of {shown(name)}" for name, node in self.nodes.items() if "new_hooks" in node.texts]


def describe(name: str, node: SavedNode | Node) -> str:
    return f"{shown(name)} (a {node.type_name.rpartition(':')[2].rpartition('.')[2]})"


def shown(name: str, key: str = "") -> str:
    """Return the name of a node, or of one of its slots, as the user's code would write it."""
    slot = f".{key[2:]}" if key.startswith(f"{KEY}s") else key if key.startswith(ATTRIBUTE) else ""
    return (name + slot).replace("'", "").replace(".cell_contents", "").removeprefix("__main__.")


def clock_spans() -> list[list[float]]:
    """Return the readings that the wall clock and the monotonic one have gone through in this process's life."""
    age = time.time() - psutil.Process().create_time() + 2
    return [[now - age, now] for now in (time.time(), time.monotonic())]


def is_reading(text: str, clocks: list[list[float]]) -> bool:
    return text.startswith(atoms.FLOAT) and any(first <= atoms.read(text) <= last for first, last in clocks)


@contextmanager
def _without_collections() -> Iterator[None]:
    """A walk makes so many tables that Python would search for garbage, which takes longer than the walk."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Reachable:
    """Call `mark_entry` if a framework starts up first, and always `mark_start`, before `save`."""

    def __init__(self, roots: Callable[[], dict[str, Any]], scope: Scope) -> None:
        self.roots, self.scope = roots, scope
        self.entry: dict[str, Node] = {}
        self.originals: dict[str, Any] = {}
        """The objects of the first walk. They are let go at the first step, since the program may want their memory."""
        self.flushable: list[Any] = []
        self._known: dict[int, tuple[str, Any]] = {}
        self._start: dict[str, Node] = {}
        self._trained: dict[str, list[str]] = {}
        """The slots that earlier attempts have changed in training."""

    @_without_collections()
    def look(self) -> Walk:
        """Walk without reading any tensor or long collection."""
        walk = Walk(self.roots(), self.scope, self._known)
        self.flushable = walk.flushable
        return walk

    def mark_entry(self) -> None:
        if not self.entry:
            self._enter(self.look())

    def _enter(self, walk: Walk) -> None:
        self.entry, self.originals = walk.nodes, walk.objects
        for name, each in walk.objects.items():
            # A plain script may drop a whole model, and want its memory for the next.
            is_light = walk.nodes[name].kind is Kind.OPEN and REFERENCE not in "".join(
                walk.nodes[name].texts.values()
            )
            self._known[id(each)] = name, mark_of(each, may_hold=is_light or not self.scope.is_plain)

    @_without_collections()
    def mark_start(self, elsewhere: dict[Hashable, str], restored: Saved | None = None) -> None:
        """`elsewhere` has the paths of the tensors that are saved in any case, by their `memory_of`."""
        walk = Walk(self.roots(), self.scope, self._known, lambda _name: AS_IT_IS)
        self._read_values(walk, elsewhere)
        # The start of a plain script's pass is not done again, so nothing in it may be left as it was built.
        if not self.entry and not (self.scope.is_plain and self.scope.is_quick):
            self._enter(walk)
        self._start, self.flushable = walk.nodes, walk.flushable
        self.originals = self.originals if self.scope.is_quick else {}
        for name, node in restored.nodes.items() if restored else ():
            self._trained[name] = [key for key in node.changes if node.change(key) is Change.IN_TRAINING]

    @_without_collections()
    def save(self, elsewhere: dict[Hashable, str], *, is_small: bool = False) -> Saved:
        """The tensors and arrays in the result are the live ones. With `is_small`, all that is slow to read is left."""
        digests = {
            name: node.texts["sign"]
            for name, node in self._start.items()
            if node.kind is Kind.LONG and not self._trained.get(name)
        }
        walk = Walk(self.roots(), self.scope, self._known, None if is_small else digests.get)
        for name in [
            name for name in walk.nodes if is_small and _is_slow(walk.objects[name], walk.nodes[name])
        ]:
            walk.nodes[name].kind = Kind.LEFT
        _note_views(walk, self.entry)
        self.flushable = walk.flushable
        saved = Saved({}, clocks=clock_spans())
        saved.elsewhere = self._read_values(walk, elsewhere)
        for name, node in walk.nodes.items():
            saved.nodes[name] = own = self._compared(name, node)
            found = walk.objects[name]
            if node.kind in (Kind.TENSOR, Kind.ARRAY) and name not in saved.elsewhere:
                self._add_values(saved, name, own, node, found)
            elif _may_change(node, found):
                own.texts["may_change"] = "yes"
            elif node.kind is Kind.OPEN:
                self._mark_unbuildable(walk, name, own)
        return saved

    def lost_now(self) -> list[str]:
        """Name what may change and cannot be saved, before anything is known to have changed."""
        nodes = (walk := self.look()).nodes.items()
        return [describe(name, node) for name, node in nodes if _may_change(node, walk.objects[name])]

    def _mark_unbuildable(self, walk: Walk, name: str, own: SavedNode) -> None:
        """An object is built whole or not at all. The program may well make one again that it finds missing."""

        def is_missing(text: str) -> bool:
            part = (
                walk.nodes[text[1:]] if text.startswith(REFERENCE) and text[1:] not in self._start else None
            )
            return text == NOTHING or bool(
                part and (part.kind in (Kind.LEFT, Kind.OPAQUE) or PARTIAL in part.texts)
            )

        kind = type(found := walk.objects[name])
        if own.is_born and not (is_container(kind) or hasattr(kind, "__setstate__") or kind in _HAVE_FRAMES):
            if any(is_missing(text) for key, text in own.texts.items() if key.startswith(ATTRIBUTE)):
                is_lost = walk.nodes[name].is_projects and name not in self._start
                own.texts[PARTIAL] = "lost" if is_lost else "library"
        elif isinstance(found, torch.nn.Module) and name in self._start:
            hooks = (
                own.texts.get(key, "")
                for key in own.changes
                if key[0] == FIXED and own.change(key) > Change.AT_START_UP
            )
            if any(
                text.startswith(REFERENCE) and self.scope.owns(_code_of(walk.objects[text[1:]]))
                for text in hooks
            ):
                own.texts["new_hooks"] = "yes"

    def _add_values(self, saved: Saved, name: str, own: SavedNode, node: Node, found: Any) -> None:
        values = leaves.bare(found) if node.kind is Kind.TENSOR else np.asarray(found)
        is_changed = (
            Change.IN_TRAINING in (own.change("digest"), own.change("form")) or "digest" not in node.texts
        )
        if is_changed:
            limit = _MAX_DATA_BYTES if node.is_data else np.inf
        else:
            limit = -1 if node.is_data and not own.is_born else LARGE_BYTES
        if values.nbytes <= limit:
            saved.data[name] = values
            if "gradient" in node.texts:
                saved.data[f"{name}.grad"] = found.grad
        elif is_changed:
            own.kind = Kind.OPAQUE

    def _compared(self, name: str, node: Node) -> SavedNode:
        entry, start = self.entry.get(name), self._start.get(name)
        if self.scope.is_plain and self.entry and not entry:  # Only the start of a plain script runs again.
            start = None
        texts, changes = dict(node.texts), {}
        if entry and node.kind is Kind.OPEN:
            changes = dict.fromkeys(differing_keys(entry.texts, texts), Change.AT_START_UP)
        trained = [*differing_keys(start.texts if start else {}, texts), *self._trained.get(name, ())]
        changes |= dict.fromkeys(trained, Change.IN_TRAINING)
        if entry and node.kind is Kind.OPEN:
            for key, text in texts.items():
                if key not in changes and not (text.startswith((REFERENCE, COMPOUND)) and REFERENCE in text):
                    texts[key] = AS_BUILT
        return SavedNode(node.kind, node.type_name, texts, dict(changes), is_born=entry is None)

    def _read_values(self, walk: Walk, elsewhere: dict[Hashable, str]) -> dict[str, str]:
        """Add digests to the nodes of tensors and arrays. Return the paths of those that need none."""
        paths, tensors = {}, {}
        for name, node in walk.nodes.items():
            if node.kind not in (Kind.TENSOR, Kind.ARRAY):
                continue
            found: Any = walk.objects[name] if node.kind is Kind.TENSOR else np.asarray(walk.objects[name])
            if node.kind is Kind.TENSOR and (path := elsewhere.get(leaves.memory_of(found))):
                paths[name] = path
            elif node.is_data and found.nbytes > (_SAMPLED_BYTES if self.scope.is_quick else _MAX_DATA_BYTES):
                is_counted = node.kind is Kind.TENSOR and not found.is_inference()
                node.texts["digest"] = (
                    f"{leaves.sampled_digest(found)} {found._version if is_counted else ''}"
                )
            elif node.kind is Kind.ARRAY:
                node.texts["digest"] = leaves.digest_of_array(found)
            else:
                tensors[name] = leaves.bare(found)
                if found.is_leaf and found.grad is not None:
                    node.texts["gradient"] = "yes"
        for name, fingerprint in start_fingerprints(tensors)().items():
            walk.nodes[name].texts["digest"] = fingerprint["digest"]
        return paths

    def snapshot(self, *, with_shared_memory: bool = True, is_small: bool = False) -> Saved:
        """As `save`, but with copies, so that training may go on."""
        saved = self.save({}, is_small=is_small)
        copies = {
            name: each.to("cpu", copy=True) if isinstance(each, torch.Tensor) else each.copy()
            for name, each in saved.data.items()
            if with_shared_memory or not (isinstance(each, torch.Tensor) and each.is_shared())
        }
        return replace(saved, data=copies)


def differing_keys(old: dict[str, str], new: dict[str, str]) -> list[str]:
    if old == new:
        return [ORDER] if len(old) > 1 and next(iter(old)).startswith(KEY) and list(old) != list(new) else []
    return [key for key in old | new if old.get(key) != new.get(key)]


def _is_slow(found: Any, node: Node) -> bool:
    if node.kind is Kind.TENSOR:
        return type(found) is not torch.Tensor or not found.is_cpu or found.nbytes > _SAMPLED_BYTES
    return node.kind is Kind.ARRAY and np.asarray(found).nbytes > _SAMPLED_BYTES


def _note_views(walk: Walk, entry: dict[str, Node]) -> None:
    """Note of each tensor that was born in training whose memory it shares, as those of a `state_dict` do."""
    tensors = {
        name: walk.objects[name]
        for name, node in walk.nodes.items()
        if node.kind is Kind.TENSOR and type(walk.objects[name]) in (torch.Tensor, torch.nn.Parameter)
    }
    owners: dict[Hashable, str] = {}
    for name in sorted(tensors, key=lambda name: (name not in entry, type(tensors[name]) is torch.Tensor)):
        memory = (each := tensors[name]).untyped_storage()
        if each.nbytes == memory.nbytes() > 0:
            owners.setdefault((memory.data_ptr(), each.dtype), name)
    for name, each in tensors.items() if entry else ():
        owner = owners.get((each.untyped_storage().data_ptr(), each.dtype), name)
        if name not in entry and owner != name and type(each) is torch.Tensor:
            walk.nodes[name].texts[VIEW] = json.dumps(
                [owner, each.shape, each.stride(), each.storage_offset()]
            )


def _may_change(node: Node, found: Any) -> bool:
    return node.kind is Kind.OPAQUE and (hasattr(type(found), "__next__") or node.texts.get("sign") == "")


def _code_of(hook: Any) -> Any:
    return hook if isinstance(hook, types.FunctionType) else type(hook)


def _without_secrets(rows: dict[str, list[Any]], secrets: dict[str, str]) -> dict[str, list[Any]]:
    """A slot that holds a secret, or has one for its key, keeps what the resumed attempt gives it."""

    def is_clean(text: str) -> bool:
        return redact(text, secrets) == text

    return {
        name: [
            kind,
            type_name,
            {key: text if is_clean(text) else AS_BUILT for key, text in texts.items() if is_clean(key)},
            {key: change for key, change in changes.items() if is_clean(key)},
            is_born,
        ]
        for name, (kind, type_name, texts, changes, is_born) in rows.items()
        if is_clean(name)
    }
