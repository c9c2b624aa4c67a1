"""The configs of a run's elements: the first one whole, and the others by how they differ from it."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

Config = dict[str, Any]
Change = dict[str, Any]
"""`path` is a list of keys. Without a `value`, the key is removed."""


@dataclass(frozen=True)
class Configs:
    first: Config
    changes: dict[int, list[Change]] | None = None
    """None where the run has the elements 0..N-1, and they are all alike."""

    @classmethod
    def of_each(cls, elements: Iterable[tuple[int, Config]]) -> Self:
        first: Config = {}
        changes = {}
        for index, config in elements:
            first = first or config
            changes[index] = list(_changes(first, config, []))
        return cls(first, changes)

    @property
    def indices(self) -> Iterable[int]:
        return (
            range(self.first["job"]["scheduler"]["num_array_jobs"]) if self.changes is None else self.changes
        )

    def of(self, element: int) -> Config:
        """The reducer gets the first element's."""
        changes = (self.changes or {}).get(element)
        config = copy.deepcopy(self.first) if changes else self.first
        for change in changes or ():
            *sections, key = change["path"]
            node = config
            for section in sections:
                node = node[section]
            if "value" in change:
                node[key] = change["value"]
            else:
                del node[key]
        return config

    def shared_tags(self) -> list[str]:
        changes = (change for each in (self.changes or {}).values() for change in each)
        of_others = [set(change["value"]) for change in changes if change["path"] == ["job", "tags"]]
        return [tag for tag in self.first["job"]["tags"] if all(tag in tags for tags in of_others)]

    def varying_paths(self) -> list[tuple[Any, ...]]:
        of_each = (self.changes or {}).values()
        return list(dict.fromkeys(tuple(change["path"]) for changes in of_each for change in changes))

    def mapped(self, change: Callable[[Config], Config]) -> Self:
        if self.changes is None:
            return type(self)(change(self.first))
        return self.of_each((index, change(self.of(index))) for index in self.changes)


def _changes(old: Config, new: Config, path: list[Any]) -> Iterator[Change]:
    for key in old | new:
        if key not in new:
            yield {"path": [*path, key]}
        elif (
            isinstance(old.get(key), dict) and isinstance(new[key], dict) and _keeps_order(old[key], new[key])
        ):
            yield from _changes(old[key], new[key], [*path, key])
        elif key not in old or repr(old[key]) != repr(new[key]):  # To Python, 1 == 1.0 == True.
            yield {"path": [*path, key], "value": new[key]}


def _keeps_order(old: Config, new: Config) -> bool:
    """The order of keys can be what a sweep varies, as in a pipeline of transforms."""
    return [key for key in old | new if key in new] == list(new)
