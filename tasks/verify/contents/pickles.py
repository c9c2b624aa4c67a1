"""Reading pickles, and torch's files, as plain data. Nothing that a pickle names is imported or called."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from prefect_reprise.tasks.verify.contents.mapped import reader

Parts = Iterator[tuple[str, Any]]
"""The arrays, plain values and bytes in a file, each with its name. A name comes again for a metric's next value."""
LEGACY_TORCH_MAGIC = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
_STORAGES = {
    "Double": "f8",
    "Float": "f4",
    "Half": "f2",
    "Long": "i8",
    "Int": "i4",
    "Short": "i2",
    "Char": "i1",
}
_STORAGES |= {"Byte": "u1", "Untyped": "u1", "Bool": "?", "ComplexFloat": "c8", "ComplexDouble": "c16"}


def dtype_named(name: str) -> np.dtype[Any]:
    """A type that NumPy lacks becomes a record with one field, which has that name."""
    if name.lower() in ("bfloat16", "bf16"):
        return BFLOAT16
    bits = int((re.findall(r"\d+", name) or [8])[0])
    return np.dtype(_STORAGES.get(name) or [(name, f"<u{max(1, bits // 8)}")])


def leaves(name: str, tree: Any, first_paths: dict[int, str] | None = None, path: str = "") -> Parts:
    """An object that comes again stands as a reference to its first place, as a config's node does to its parent."""
    first_paths = {} if first_paths is None else first_paths
    if isinstance(tree, _Placeholder) and first_paths.setdefault(id(tree), path) != path:
        yield name, f"(the object at {first_paths[id(tree)]})"
    elif isinstance(tree, dict | list | tuple) and tree:
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(f"{name}/{key}", value, first_paths, f"{path}/{key}")
    else:
        yield name, repr(sorted(map(repr, tree))) if isinstance(tree, set | frozenset) else tree


def load(file: IO[bytes], storage: Callable[[str, np.dtype[Any]], Any] | None = None) -> Any:
    """`storage` returns the bytes of one of torch's storages, by its key and its type."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            path = f"{module}.{name}"
            return _KNOWN.get(path) or type(path, (_Placeholder,), {"name": path})

        def persistent_load(self, reference: Any) -> Any:
            if not storage or reference[0] != "storage":
                return reference
            dtype = dtype_named(reference[1].name.rpartition(".")[2].removesuffix("Storage"))
            return None if (data := storage(reference[2], dtype)) is None else np.frombuffer(data, dtype)

    return Unpickler(file).load()


def load_legacy_torch(data: memoryview) -> tuple[Any, int]:
    """Return the object and where it ends. Its storages follow it, so it is read once to learn their types."""
    file, dtypes, storages = reader(data), dict[str, np.dtype[Any]](), {}
    for _header in range(3):
        load(file)
    start = file.tell()
    load(file, dtypes.__setitem__)
    keys = load(file)
    end = file.tell()
    for key in keys:
        first = end + 8
        end = first + int.from_bytes(data[end:first], "little") * dtypes[key].itemsize
        storages[key] = data[first:end]
    file.seek(start)
    return load(file, lambda key, _: storages[key]), end


def _tensor(
    storage: np.ndarray | None, offset: int, shape: Any, strides: Any, *rest: Any
) -> np.ndarray | None:
    if storage is None:
        return None
    has_own_type = len(rest) > 2 and isinstance(rest[2], type)
    dtype = dtype_named(rest[2].name.removeprefix("torch.")) if has_own_type else storage.dtype
    if not all(shape):
        return np.empty(shape, dtype)
    return np.ndarray(
        shape, dtype, storage, offset * dtype.itemsize, [each * dtype.itemsize for each in strides]
    )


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


_KNOWN: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.storage._load_from_bytes": lambda data: load_legacy_torch(memoryview(data))[0],
}
