"""The generators of a loader's workers. Their states travel with each batch, and a later attempt's workers get them."""

import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.data import _DatasetKind

from rank_runtime.capture.data.tape import global_generators
from rank_runtime.capture.state.leaves import set_generator, state_of_generator
from rank_runtime.capture.state.slots import attributes
from rank_runtime.capture.state.walk import Kind, Scope, Walk
from rank_runtime.hooks import shuffled_streams

States = dict[str, str]
_tokens = itertools.count()
_listening: weakref.WeakValueDictionary[int, "Workers"] = weakref.WeakValueDictionary()


class _Arrival(NamedTuple):
    pass_number: int
    num_loaded: int
    states: States | None
    place: Any = None
    """The dataset's own state, at some batches."""


def drop_loaded_state(dataset: Any) -> None:
    """A Hugging Face stream keeps the state that it was given, and would begin each later pass there too."""
    if "_starting_state_dict" in attributes(dataset):
        dataset._starting_state_dict = None


class Workers:
    """What the rank knows of one set of worker processes, which if they are persistent serve several passes."""

    def __init__(
        self, loader: Any, project: str, first_round: int = 0, states: list[States | None] | None = None
    ) -> None:
        """The workers begin with `states`, as if each had loaded `first_round` batches."""
        self._count, self._pass_number, self._first_round = loader.num_workers, 0, first_round
        self.start = _Start(
            loader.worker_init_fn, next(_tokens), project, first_round, states or [None] * self._count
        )
        """The loader's `worker_init_fn` for as long as it starts them."""
        self._recent: list[deque[_Arrival]] = [
            deque([_Arrival(0, first_round, each)], loader.prefetch_factor + 4) for each in self.start.states
        ]
        self._before_pass: dict[int, dict[int, States | None]] = defaultdict(dict)
        self._before_pass[0] = dict(enumerate(self.start.states))
        self._at_rounds: dict[int, dict[int, _Arrival]] = defaultdict(dict)
        self.have_drawn = False
        _listening[self.start.token] = self

    def note_rounds(self, every: int, *, asks_dataset: bool, start: list[list[Any]] | None) -> None:
        """Keep each worker's state every so many batches. `start` is what `after_round` has returned."""
        self.start.every, self.start.asks_dataset = every, asks_dataset
        for worker, (num_loaded, states, place) in enumerate(start or ()):
            self._recent[worker][0] = _Arrival(0, num_loaded, states)
            if asks_dataset or num_loaded < self._first_round:
                self.start.places[worker] = place

    def _num_loaded(self, worker: int) -> int:
        last = self._recent[worker][-1]
        return last.num_loaded if last.pass_number == self._pass_number else 0

    def num_loaded_by(self, number: int) -> int:
        """Return how many batches have come of the first rounds. A stream may end sooner in some workers."""
        return sum(min(number, self._num_loaded(worker)) for worker in range(self._count))

    def after_round(self, number: int) -> list[list[Any]]:
        """Return each worker's count, generators and place."""
        known = self._at_rounds.pop(number, {})
        return [
            [*known[worker][1:]] if worker in known else [self._num_loaded(worker), recent[-1].states, None]
            for worker, recent in enumerate(self._recent)
        ]

    def begin_next_pass(self) -> None:
        """Call it after `iter`, which has waited for all batches of the last pass."""
        self._before_pass.pop(self._pass_number, None)
        self._at_rounds.clear()
        self._pass_number, self._first_round = self._pass_number + 1, 0

    def set_before_pass(self, states: list[States | None]) -> None:
        self._before_pass[self._pass_number] = dict(enumerate(states))

    def before_pass(self) -> list[States | None]:
        known = self._before_pass[self._pass_number]
        return [known.get(worker, self._recent[worker][-1].states) for worker in range(self._count)]

    def latest_round(self, num_taken: int) -> tuple[int, list[States | None]]:
        """Return the last round of one batch a worker that ends by `num_taken`, and the states before it."""
        if (number := max(self._first_round, num_taken // self._count - 1)) == 0:
            return 0, self.before_pass()
        wanted = self._pass_number, number
        return number, [
            next((each.states for each in [*recent] if each[:2] == wanted), None) for recent in self._recent
        ]

    def add(self, worker: int, arrival: _Arrival) -> None:
        if (last := self._recent[worker][-1]).pass_number != arrival.pass_number:
            self._before_pass[arrival.pass_number][worker] = last.states
        self.have_drawn |= last.states not in (None, arrival.states)
        if self.start.every and arrival.num_loaded % self.start.every == 0:
            self._at_rounds[arrival.num_loaded][worker] = arrival
        self._recent[worker].append(arrival)


@dataclass
class _Start:
    """It runs in each worker. Torch has no public place between a worker's batch and its queue."""

    users_function: Callable[[int], None] | None
    token: int
    project: str
    first_round: int
    states: list[States | None]
    every: int = 0
    asks_dataset: bool = False
    places: dict[int, Any] = field(default_factory=dict)
    """The state that each worker's dataset is to load, or None if its stream has ended."""

    def __call__(self, worker: int) -> None:
        if self.users_function:
            self.users_function(worker)
        shuffled_streams.install()  # A spawned worker does not inherit it.
        info: Any = torch.utils.data.get_worker_info()
        create: Callable[..., Any] = _DatasetKind.create_fetcher
        pass_numbers, generators = itertools.count(), dict[str, Any]()

        def create_fetcher(kind: int, dataset: Any, is_batched: bool, collate: Any, *rest: Any) -> Any:
            if dataset is not info.dataset:  # The dataset has a loader of its own.
                return create(kind, dataset, is_batched, collate, *rest)
            if (pass_number := next(pass_numbers)) == 0:
                generators.update(self._generators_of({"dataset": dataset, "collate": collate}))
                for name, state in (self.states[worker] or {}).items():
                    if name in generators:
                        set_generator(generators[name], state)
            places = {} if pass_number else self.places
            if (loaded := places.get(worker)) is not None:
                dataset.load_state_dict(loaded)
            elif pass_number == 1 and self.first_round:
                drop_loaded_state(dataset)
            fetcher = create(kind, dataset, is_batched, collate, *rest)
            fetch, counts = fetcher.fetch, itertools.count(1 + (0 if pass_number else self.first_round))

            def fetch_with_states(indices: Any) -> _Parcel:
                if worker in places and loaded is None:
                    raise StopIteration
                batch, count = fetch(indices), next(counts)
                place = (
                    shuffled_streams.state_of(dataset)
                    if self.asks_dataset and not count % self.every
                    else None
                )
                states = {name: state_of_generator(each) for name, each in generators.items()}
                return _Parcel(self.token, worker, _Arrival(pass_number, count, states, place), batch)

            fetcher.fetch = fetch_with_states
            return fetcher

        _DatasetKind.create_fetcher = create_fetcher  # type: ignore[method-assign]

    def _generators_of(self, roots: dict[str, Any]) -> dict[str, Any]:
        walk = Walk(
            roots, Scope(self.project, left=(torch.nn.Module, torch.Tensor), is_quick=True, reads_gpu=False)
        )
        own = {name: walk.objects[name] for name, node in walk.nodes.items() if node.kind is Kind.GENERATOR}
        return own | global_generators()


class _Parcel:
    """It comes out of the worker's queue as the batch alone, so nothing that handles batches ever sees it."""

    def __init__(self, *contents: Any) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._contents


def _unpack(token: int, worker: int, arrival: _Arrival, batch: Any) -> Any:
    if workers := _listening.get(token):
        workers.add(worker, arrival)
    return batch
