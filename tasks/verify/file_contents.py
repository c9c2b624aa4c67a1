"""Reading what a file holds, whatever its packaging, since equal runs differ in timestamps and archive order."""

import io
import json
import pickle
import re
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from rank_runtime.record.files import UNPACKERS, WEIGHT_SUFFIXES

Parts = Iterator[tuple[str, Any]]
_MAX_DEPTH = 5
_LEGACY_TORCH_MAGIC = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4"}
_ARRAY_MAGICS = (_LEGACY_TORCH_MAGIC, b"\x93NUMPY", b"\x89HDF")


def holds_weights(path: Path) -> bool:
    """True if the file holds arrays, judging by its first bytes or, failing that, by its suffixes."""
    with suppress(OSError, zipfile.BadZipFile), path.open("rb") as file:
        start = file.read(32)
        if start.startswith(b"PK"):  # Hugging Face's `training_args.bin` is a torch file with no tensor.
            return any("/data/" in name or name.endswith(".npy") for name in zipfile.ZipFile(file).namelist())
        if start.startswith(_ARRAY_MAGICS):
            return True
    return not WEIGHT_SUFFIXES.isdisjoint(path.suffixes)


def parts_of(name: str, data: bytes, depth: int = 0) -> dict[str, Any]:
    """Return the arrays, plain values and bytes in a file, by name. A file of unknown format is a single part."""
    if depth < _MAX_DEPTH:
        for read in (_decompressed, _torch, _zip, _tar, _numpy, _safetensors, _json, _pickle):
            with suppress(Exception):  # A reader that cannot make sense of it leaves it to the next.
                if parts := _by_name(read(name, data, depth + 1)):
                    return parts
    return {name: data}


def _by_name(parts: Parts) -> dict[str, Any]:
    """Collect the parts into a dict. Two may share a name, as the keys 1 and "1" do, so the second is numbered."""
    found: dict[str, Any] = {}
    for name, part in parts:
        found[f"{name}#{len(found)}" if name in found else name] = part
    return found


def _decompressed(name: str, data: bytes, depth: int) -> Parts:
    for magic, unpack in UNPACKERS.items():
        if data.startswith(magic):
            yield from parts_of(name, unpack(io.BytesIO(data)).read(), depth).items()


def _zip(name: str, data: bytes, depth: int) -> Parts:
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for member in sorted(archive.namelist()):
                if not member.endswith(("/", "/.data/serialization_id")):
                    yield from parts_of(f"{name}/{member}", archive.read(member), depth).items()


def _tar(name: str, data: bytes, depth: int) -> Parts:
    if data[257:262] == b"ustar":
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            for member in archive:
                if member.issym() or member.islnk():
                    yield f"{name}/{member.name}", member.linkname
                elif file := archive.extractfile(member):
                    yield from parts_of(f"{name}/{member.name}", file.read(), depth).items()


def _torch(name: str, data: bytes, _depth: int) -> Parts:
    if data.startswith(_LEGACY_TORCH_MAGIC) or (data.startswith(b"PK") and b"data.pkl" in data[:512]):
        import torch

        file = io.BytesIO(data)
        content = torch.load(file, map_location="cpu", weights_only=True)
        if data.startswith(_LEGACY_TORCH_MAGIC):
            yield from _trailing_bytes(name, file)
        for path, leaf in _leaves(name, content):
            if torch.is_storage(leaf):  # A tensor in a plain pickle keeps its values in a storage.
                leaf = torch.empty(0, dtype=getattr(leaf, "dtype", torch.uint8)).set_(leaf)
            if isinstance(leaf, torch.Tensor):
                dense = leaf.detach().to_dense()
                # NumPy lacks the narrow types, and float32 holds each of their values exactly.
                is_narrow = dense.is_floating_point() and dense.element_size() < 4
                yield path, (dense.float() if is_narrow else dense).numpy()
                yield f"{path}/dtype", str(dense.dtype)
            else:
                yield path, leaf


def _numpy(name: str, data: bytes, _depth: int) -> Parts:
    if data.startswith(b"\x93NUMPY"):
        file = io.BytesIO(data)
        yield name, np.load(file, allow_pickle=False)
        yield from _trailing_bytes(name, file)


def _trailing_bytes(name: str, file: io.BytesIO) -> Parts:
    """Yield what follows the first object, since several can be saved to one open file."""
    if rest := file.read():
        yield f"{name}/(the rest)", rest


def _safetensors(name: str, data: bytes, _depth: int) -> Parts:
    for key, entry in sorted(safetensors.deserialize(data)) if name.endswith(".safetensors") else ():
        values = np.frombuffer(entry["data"], _SAFETENSORS_TYPES.get(entry["dtype"], "u1"))
        if entry["dtype"] == "BF16":
            values = (values.view("<u2").astype("<u4") << 16).view("<f4")
        yield f"{name}/{key}", values
        yield f"{name}/{key}/dtype", f"{entry['dtype']}{entry['shape']}"


def _json(name: str, data: bytes, _depth: int) -> Parts:
    if name.endswith(".json"):
        yield from _leaves(name, json.loads(data))
    elif name.endswith(".jsonl"):
        yield from _leaves(name, [json.loads(line) for line in data.splitlines()])


def _pickle(name: str, data: bytes, depth: int) -> Parts:
    """Read a pickle as values, which also serves for the pickle inside a torch file that holds objects.

    Its bytes would not do: they include the length of each path, which differs between runs.
    """
    if re.match(rb"\x80[\x02-\x05]", data):
        file = io.BytesIO(data)
        for path, leaf in _leaves(name, _InertUnpickler(file).load()):
            is_tensor = isinstance(leaf, bytes) and leaf.startswith(_LEGACY_TORCH_MAGIC)
            yield from parts_of(path, leaf, depth).items() if is_tensor else [(path, leaf)]
        yield from _trailing_bytes(name, file)


def _leaves(name: str, tree: Any, first_paths: dict[int, str] | None = None, path: str = "") -> Parts:
    """An object that comes again stands as a reference to its first place, as a config's node does to its parent."""
    first_paths = {} if first_paths is None else first_paths
    if isinstance(tree, _Placeholder) and first_paths.setdefault(id(tree), path) != path:
        yield name, f"(the object at {first_paths[id(tree)]})"
    elif isinstance(tree, dict | list | tuple) and tree:
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(f"{name}/{key}", value, first_paths, f"{path}/{key}")
    else:
        yield name, repr(sorted(map(repr, tree))) if isinstance(tree, set | frozenset) else tree


class _Placeholder(dict[Any, Any]):
    """Replaces any class or function that a pickle names, and records the arguments and state that it is given."""

    name = ""

    def __new__(cls, *arguments: Any, **options: Any) -> "_Placeholder":
        made = super().__new__(cls)
        made.update({"(class)": cls.name, "(arguments)": list(arguments), **options})
        return made

    def __init__(self, *_arguments: Any, **_options: Any) -> None:
        pass

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {"(state)": state})

    def append(self, item: Any) -> None:
        self.setdefault("(items)", []).append(item)

    add = append


class _InertUnpickler(pickle.Unpickler):
    """Reads a pickle as plain data. Nothing that the pickle names is imported or called."""

    def find_class(self, module: str, name: str) -> Any:
        return type(f"{module}.{name}", (_Placeholder,), {"name": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> Any:
        return reference
