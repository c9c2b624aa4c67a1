"""Seeking in a loader or a stream that has a `state_dict`.

That state may be incomplete. So it is taken some batches early, and a resume that loads it must get the same batches
since.
"""

import copy
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from rank_runtime.capture.data.workers import Workers, drop_loaded_state
from rank_runtime.capture.randomness import current_gpu, generator_states, set_generator_states
from rank_runtime.capture.state.leaves import sampled_digest
from rank_runtime.capture.state.slots import attributes
from rank_runtime.distributed.exchange import Exchange
from rank_runtime.hooks import shuffled_streams
from rank_runtime.record.files import digest_of

ROUNDS_APART = 32
_MIN_COMPARED, _NUM_COMPARED = 8, 256
Bookmark = dict[str, Any]


def keeper_of(loader: Any) -> Any:
    """Return the loader or its dataset, whichever can say where it stands, or None."""
    dataset = attributes(loader).get("dataset")
    for each in (loader, dataset if isinstance(dataset, IterableDataset) else None):
        if has_state(each):
            return each
    return None


def has_state(found: Any) -> bool:
    code = getattr(getattr(type(found), "state_dict", None), "__code__", None)
    needs_arguments = code and code.co_argcount - len(type(found).state_dict.__defaults__ or ()) > 1
    return bool(code and not needs_arguments and hasattr(found, "load_state_dict"))


def digest_of_all(batch: Any) -> str:
    """Unlike a proof's digest, it covers text. A false difference costs only time here."""
    if isinstance(batch, Mapping | list | tuple):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return digest_of("".join(map(digest_of_all, parts)).encode())
    if isinstance(batch, torch.Tensor) or (isinstance(batch, np.ndarray) and batch.dtype != object):
        return sampled_digest(batch)
    return ascii(batch) if type(batch) in (int, float, str, bytes) else digest_of_all(attributes(batch))


def _own_gpu() -> torch.device | None:
    return None if (index := current_gpu()) is None else torch.device("cuda", index)


class Stream(Iterator[Any]):
    """One pass, with a bookmark every so many rounds of one batch a worker."""

    def __init__(
        self, batches: Iterator[Any], keeper: Any, workers: Workers | None, every: int, start: Bookmark | None
    ) -> None:
        """`keeper` is None if the workers have the state. The `batches` begin at `start`."""
        self.batches, self._keeper, self._workers, self._every = batches, keeper, workers, every
        self._start, self._count = start, start["count"] if start else 0
        self._round = every + (start["round"] if start else 0)
        self.bookmarks = deque([start] if start else [], maxlen=3)
        self.is_on_trial = bool(start)
        """True until it is known to have come to the saved batch. The state that it has loaded may not work at all."""
        self.digests = deque[tuple[int, str]](maxlen=_NUM_COMPARED)
        self._tentative: Bookmark = {}
        self._attributes: dict[str, Any] = {}

    def _count_after_round(self) -> int:
        """It may still grow, until a batch of a later round has come."""
        return self._workers.num_loaded_by(self._round) if self._workers else self._round

    def __next__(self) -> Any:
        if self._attributes:
            attributes(self._keeper).update(self._attributes)
            self._attributes = {}
        if start := self._start:
            set_generator_states(start["generators"], _own_gpu())
        if self._count == self._count_after_round():
            state = shuffled_streams.state_of(self._keeper) if self._keeper is not None else None
            self._tentative = {
                "count": self._count,
                "state": state,
                "generators": generator_states(_own_gpu()),
            }
        try:
            batch, self._start, self._count = next(self.batches), None, self._count + 1
        except Exception:
            # An end reaches all ranks, and an error would leave them waiting for this one.
            if self.is_on_trial:
                raise StopIteration from None
            raise
        if start:
            drop_loaded_state(getattr(self._keeper, "dataset", self._keeper))
        self.digests.append((self._count, digest_of_all(batch)))
        if self._count > self._count_after_round():
            of_workers = self._workers.after_round(self._round) if self._workers else None
            self.bookmarks.append(self._tentative | {"round": self._round, "workers": of_workers})
            self._round += self._every
        return batch

    def keep_attributes(self) -> None:
        """A restore follows, and must not part the keeper from the objects that this pass is changing."""
        self._attributes = dict(attributes(self._keeper)) if self._keeper is not None else {}


class Seeker:
    """Bookmarks the passes of one loader, and starts one at a bookmark.

    With Accelerate's dispatcher, rank 0 reads the `inner` loader for all, and so decides for all.
    """

    def __init__(self, loader: Any, inner: Any, keeper: Any) -> None:
        self._loader, self._inner, self._keeper = loader, inner, keeper
        self._epoch: int | None = None
        self._is_dispatched = loader is not inner
        reads_one = not self._is_dispatched or loader.split_batches or loader.submesh_tp
        self._width: int = 1 if reads_one else loader.state.num_processes
        """How many of the inner loader's batches make one of the outer's."""
        self._is_in_workers = keeper is not inner and inner.num_workers > 0
        self._planned: Bookmark | None = None
        self._stream: Stream | None = None
        self._workers: Workers | None = None
        self._head: list[Any] = []
        """The dispatcher fills up its last batch from its first."""

    @classmethod
    def of(cls, loader: Any, inner: Any) -> "Seeker | None":
        keeper = keeper_of(inner)
        is_known = loader is inner or type(loader).__name__ == "DataLoaderDispatcher"
        return cls(loader, inner, keeper) if keeper is not None and is_known else None

    def before_pass(self, workers: Workers | None, *, are_new: bool) -> None:
        start = self._planned
        shuffled_streams.install()
        if workers and are_new:
            every = ROUNDS_APART * self._width
            workers.note_rounds(
                every, asks_dataset=self._is_in_workers, start=start["workers"] if start else None
            )
        if start and not self._is_in_workers:
            self._keeper.load_state_dict(copy.deepcopy(start["state"]))

    def stream(self, batches: Iterator[Any], workers: Workers | None) -> Iterator[Any]:
        start, self._planned, self._workers = self._planned, None, workers
        keeper = None if self._is_in_workers else self._keeper
        self._stream = Stream(batches, keeper, workers, ROUNDS_APART * self._width, start)
        return self._with_head(self._stream, start) if self._is_dispatched else self._stream

    def _with_head(self, stream: Stream, start: Bookmark | None) -> Iterator[Any]:
        self._head = start["head"] if start else list(itertools.islice(stream, self._width))
        yield from self._head
        yield from stream

    def bookmark(self, num_taken: int) -> Bookmark | None:
        """Return the newest from which enough batches are read again to show a difference."""
        dataset = attributes(self._inner).get("dataset")
        # torchdata may read such a stream again by itself, and the workers must then draw as from its start.
        if (
            self._workers
            and self._workers.have_drawn
            and isinstance(dataset, IterableDataset)
            and not has_state(dataset)
        ):
            return None
        for each in reversed(self._stream.bookmarks if self._stream else ()):
            if each["count"] % self._width == 0 and each["count"] + _MIN_COMPARED <= num_taken * self._width:
                return each | {"head": self._head, "digest": self._digest_since(each)}
        return None

    def _digest_since(self, bookmark: Bookmark) -> str:
        recent = self._stream.digests if self._stream else ()
        return digest_of(repr([each for each in recent if each[0] > bookmark["count"]]).encode())

    def plan(self, bookmark: Bookmark | None) -> int:
        """Have the next pass begin there. Return how many batches that leaves out."""
        self._planned, count = bookmark, bookmark["count"] // self._width if bookmark else 0
        self._epoch = self._loader.iteration if self._is_dispatched else None
        return max(0, self._of_rank_0(count) - self._is_dispatched)

    def plan_start(self) -> None:
        self._planned = None
        if self._epoch is not None:  # The dispatcher counts a trial that has ended as an epoch.
            self._loader.iteration, self._epoch = self._epoch, None
        if hasattr(self._keeper, "next_iter_state"):  # The program has given torchdata a state by itself.
            self._keeper.next_iter_state = None

    def has_arrived(self, bookmark: Bookmark | None) -> bool:
        if self._stream:
            self._stream.is_on_trial = False
        return bool(self._of_rank_0(bookmark and bookmark["digest"] == self._digest_since(bookmark)))

    def _of_rank_0(self, value: Any) -> Any:
        return Exchange.on_new_group().broadcast(value) if self._is_dispatched else value

    def keep_attributes(self) -> None:
        if self._stream:
            self._stream.keep_attributes()
