"""Reading a pickle as plain data. Nothing that it names is imported or called."""

import pickle
from typing import IO, Any


class _Object(dict[Any, Any]):
    """Stands for any class or function, and for whatever that would have made. It keeps what it is given."""

    name = ""

    def __new__(cls, *arguments: Any, **options: Any) -> "_Object":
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


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type(f"{module}.{name}", (_Object,), {"name": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> Any:
        return reference


def read_pickle(file: IO[bytes]) -> Any:
    return _Reader(file).load()
