"""A run's elements, the stages that they belong to, and their configs."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

Config = dict[str, Any]
"""A whole config, as nested dicts and lists."""
Change = dict[str, Any]
"""One difference from the first config: `path`, a list of keys, gets `value`, or is removed if there is none."""


REDUCER = -1
"""The element index of the reducer, which is claimed, started and restarted like any element."""


def element_label(element: int) -> str:
    return "reducer" if element == REDUCER else f"element {element}"


class Stage(StrEnum):
    """The part of a run that a job serves. Each has a shape of its own."""

    ARRAY = "array"
    REDUCER = "reducer"
    FINISH = "finish"
    """Comparing, judging and publishing, where there is too much to read for a login node."""

    @classmethod
    def of(cls, element: int) -> "Stage":
        return cls.REDUCER if element == REDUCER else cls.ARRAY


@dataclass(frozen=True)
class Configs:
    """The configs of all elements: the first one whole, and the others as their differences from it."""

    first: Config
    changes: dict[int, list[Change]] | None = None
    """The changes of each element, by its index. It is None if the run has the elements 0..N-1, all alike."""

    @classmethod
    def from_elements(cls, elements: Iterable[tuple[int, Config]]) -> Self:
        """Build from each element's index and whole config."""
        first: Config = {}
        changes = {}
        for index, config in elements:
            first = first or config
            changes[index] = list(changes_from(first, config))
        return cls(first, changes)

    @property
    def indices(self) -> Iterable[int]:
        return (
            range(self.first["job"]["scheduler"]["num_array_jobs"]) if self.changes is None else self.changes
        )

    def of(self, element: int) -> Config:
        """Return an element's config, which the caller must not modify. The reducer gets the first element's."""
        return with_changes(self.first, (self.changes or {}).get(element, []))

    def _other_tags(self) -> list[list[str]]:
        changes = (change for each in (self.changes or {}).values() for change in each)
        return [change["value"] for change in changes if change["path"] == ["job", "tags"]]

    def shared_tags(self) -> list[str]:
        """Return the tags that every element has."""
        other_tags = self._other_tags()
        return [tag for tag in self.first["job"]["tags"] if all(tag in tags for tags in other_tags)]

    def all_tags(self) -> list[str]:
        """Return the tags that any element has."""
        return list(
            dict.fromkeys(tag for tags in (self.first["job"]["tags"], *self._other_tags()) for tag in tags)
        )

    def varying_paths(self) -> list[tuple[Any, ...]]:
        """Return the key paths whose values differ between elements."""
        per_element = (self.changes or {}).values()
        return list(dict.fromkeys(tuple(change["path"]) for changes in per_element for change in changes))

    def mapped(self, change: Callable[[Config], Config]) -> Self:
        """Return these configs with `change` applied to each."""
        if self.changes is None:
            return type(self)(change(self.first))
        return self.from_elements((index, change(self.of(index))) for index in self.changes)


def with_changes(config: Config, changes: list[Change]) -> Config:
    """Return `config` with the changes made. It is a copy unless there are none."""
    config = copy.deepcopy(config) if changes else config
    for change in changes:
        *sections, key = change["path"]
        node = config
        for section in sections:
            node = node[section]
        if "value" in change:
            node[key] = change["value"]
        else:
            del node[key]
    return config


def changes_from(
    old: Config, new: Config, path: Sequence[Any] = (), *, by_key: bool = False
) -> Iterator[Change]:
    """Yield the changes that turn `old` into `new`. With `by_key`, the order of the keys is ignored."""
    for key in old | new:
        if key not in new:
            yield {"path": [*path, key]}
        elif (
            isinstance(old.get(key), dict)
            and isinstance(new[key], dict)
            and (by_key or _keeps_order(old[key], new[key]))
        ):
            yield from changes_from(old[key], new[key], [*path, key], by_key=by_key)
        elif key not in old or repr(old[key]) != repr(new[key]):  # To Python, 1 == 1.0 == True.
            yield {"path": [*path, key], "value": new[key]}


def _keeps_order(old: Config, new: Config) -> bool:
    """True if changing `old` key by key gives the key order of `new`.

    The order can be what a sweep varies, as in a pipeline of transforms.
    """
    return [key for key in old | new if key in new] == list(new)
