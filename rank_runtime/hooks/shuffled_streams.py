"""Seeking through the shuffle buffer of a Hugging Face stream, which its `state_dict` leaves out.

The shuffle never looks at its rows, and after many times its size it holds none that it held before. So a resume starts
it at such an earlier mark, with stand-ins in the buffer, and drops what comes out up to the saved place.
"""

import copy
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np
import wrapt
from torch.utils.data import get_worker_info

from rank_runtime.hooks.objects import replaced

_KEY = "_reprise"
# In buffers. A row outlasts 16 of them with a chance of 1 in 9 million at most.
_MARKS_APART, _LEAD = 4, 16


class _Mark(NamedTuple):
    """A moment at which the shuffle asks for a row, and has used up all that it had drawn."""

    rows_in: int
    rows_out: int
    items_out: int
    generator: Any
    source: dict[str, Any]


@dataclass(frozen=True)
class _Place:
    """It lies in the stream's state, which the later stages copy for each row."""

    mark: _Mark
    items_out: int

    def __deepcopy__(self, _memo: Any) -> Self:
        return self


def state_of(keeper: Any) -> Any:
    """Return a copy of `keeper.state_dict()`. That of a shuffled stream then leads to the same rows."""
    module = sys.modules.get("datasets.iterable_dataset")
    is_stream = module and type(keeper) is module.IterableDataset
    return copy.deepcopy(_rewound(keeper._state_dict) if is_stream else keeper.state_dict())


def _rewound(state: Any) -> Any:
    if isinstance(state, dict) and isinstance(place := state.get(_KEY), _Place):
        return _rewound(place.mark.source) | {_KEY: [*place.mark[:-1], place.items_out]}
    return _mapped(_rewound, state)


def _without_places(state: Any) -> Any:
    if isinstance(state, dict):
        state = {key: value for key, value in state.items() if key != _KEY}
    return _mapped(_without_places, state)


def _mapped(function: Callable[[Any], Any], state: Any) -> Any:
    if isinstance(state, dict):
        return {key: function(value) for key, value in state.items()}
    return list(map(function, state)) if isinstance(state, list) else state


class _Shuffling:
    """One pass of the library's own shuffle, with a count of what goes in and out."""

    def __init__(self, shuffle: Any, *, is_arrow: bool) -> None:
        self._shuffle, self._is_arrow = shuffle, is_arrow
        self._generator = copy.deepcopy(shuffle.generator)
        if not isinstance(plan := shuffle._state_dict[_KEY], list):
            plan = [0, 0, 0, self._generator.bit_generator.state, 0]
        self._rows_in, self._rows_out, self._items_out, drawn, self._num_dropped = plan
        self._generator.bit_generator.state = drawn
        self._num_stand_ins = self._rows_in - self._rows_out
        self._marks = deque([self._mark()])

    def _mark(self) -> _Mark:
        source = self._shuffle.ex_iterable.state_dict()
        source.pop(_KEY, None)  # The shuffle shares its state with its source.
        counts = self._rows_in, self._rows_out, self._items_out
        return _Mark(*counts, self._generator.bit_generator.state, source)

    def _num_rows(self, item: Any) -> int:
        return len(item[1]) if self._is_arrow else 1

    def _tagged(self, item: Any, *, is_stand_in: bool) -> Any:
        if not self._is_arrow:
            return is_stand_in, item
        table = item[1].slice(0, 1) if is_stand_in else item[1]
        return item[0], table.append_column(_KEY, [np.full(len(table), is_stand_in)])

    def _untagged(self, item: Any) -> tuple[int, Any]:
        if not self._is_arrow:
            return item[0], item[1]
        return int(item[1][_KEY].to_numpy().sum()), (item[0], item[1].drop_columns(_KEY))

    def _rows(self) -> Iterator[Any]:
        source, missing = self._shuffle.ex_iterable, self._num_stand_ins
        items = source.iter_arrow() if self._is_arrow else iter(source)
        while True:
            is_due = self._rows_in >= self._marks[-1].rows_in + _MARKS_APART * self._shuffle.buffer_size
            mark = self._mark() if is_due else None
            if (item := next(items, None)) is None:
                return
            if missing:
                yield from [self._tagged(item, is_stand_in=True)] * missing
            self._rows_in, missing = self._rows_in + self._num_rows(item), 0
            yield self._tagged(item, is_stand_in=False) if self._num_stand_ins else item
            if mark and mark.generator != self._generator.bit_generator.state:
                self._marks.append(mark)

    def items(self, method: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        own, marks, num_left = copy.copy(self._shuffle), self._marks, self._num_stand_ins
        own.ex_iterable = SimpleNamespace(iter_arrow=self._rows) if self._is_arrow else self._rows()
        own.generator = SimpleNamespace(__deepcopy__=lambda _memo: self._generator)
        for each in method(own):
            num_found, item = self._untagged(each) if self._num_stand_ins else (0, each)
            self._rows_out, self._items_out = self._rows_out + self._num_rows(item), self._items_out + 1
            if self._items_out <= self._num_dropped:
                num_left -= num_found
                continue
            if num_left:
                raise LookupError("the shuffle still holds a row from before its mark")
            while len(marks) > 1 and marks[1].rows_in + _LEAD * own.buffer_size <= self._rows_out:
                marks.popleft()
            self._shuffle._state_dict[_KEY] = _Place(marks[0], self._items_out)
            yield item


def install() -> None:
    """Call it before a pass begins. The program itself sees the states and the rows that it would without us."""
    if module := sys.modules.get("datasets.iterable_dataset"):
        _patch(module)


@cache
def _patch(module: ModuleType) -> None:
    kind = module.BufferShuffledExamplesIterable

    def begin_state(method: Any, shuffle: Any, _arguments: Any, _keywords: Any) -> Any:
        method()[_KEY] = None
        shuffle._original_state_dict = shuffle.state_dict()
        return shuffle._state_dict

    def load_state(method: Any, shuffle: Any, arguments: Any, keywords: Any) -> Any:
        if arguments and arguments[0].get(_KEY):  # The library would warn that the buffer is lost.
            return super(kind, shuffle).load_state_dict(*arguments)
        return method(*arguments, **keywords)

    def run(method: Any, shuffle: Any, _arguments: Any, _keywords: Any) -> Iterator[Any]:
        if _KEY not in (shuffle._state_dict or ()):
            yield from method()
        else:
            yield from _Shuffling(shuffle, is_arrow=method.__name__ != "__iter__").items(method.__func__)

    def prepare(method: Any, stream: Any, arguments: Any, keywords: Any) -> Any:
        # A worker loads its state twice, and the first time into all workers' shards, which it does not fit.
        state = stream._starting_state_dict
        is_hidden = get_worker_info() and _without_places(state) != state
        with replaced(stream, _starting_state_dict=None if is_hidden else state):
            return method(*arguments, **keywords)

    wrapt.wrap_function_wrapper(module.IterableDataset, "_prepare_ex_iterable_for_iteration", prepare)
    wrappers = {
        "_init_state_dict": begin_state,
        "load_state_dict": load_state,
        "__iter__": run,
        "_iter_arrow": run,
    }
    for name in wrappers.keys() & vars(kind).keys():
        wrapt.wrap_function_wrapper(kind, name, wrappers[name])
    wrapt.wrap_function_wrapper(
        module.IterableDataset, "state_dict", lambda method, *_: _without_places(method())
    )
