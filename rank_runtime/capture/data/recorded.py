"""Reading a loader just as the program would without Reprise, and bringing it back to the same place later.

Nothing is seeded. An indexed loader's sampler is recorded, so it seeks without loading the batches that were done.
Any other loader is recorded as a whole, and read again from its last bookmark or from the start of its pass.
"""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
import wrapt
from torch.utils.data import DataLoader

from rank_runtime.capture.data.regrouping import Regrouped, Regrouping, plan_regrouping, samples_in_a_batch
from rank_runtime.capture.data.seeded import is_map_style
from rank_runtime.capture.data.streams import Bookmark, Seeker
from rank_runtime.capture.data.tape import MAX_MARKS, Recording, Tape
from rank_runtime.capture.data.workers import Workers
from rank_runtime.capture.randomness import generator_states, preserving_generators, set_generator_states
from rank_runtime.capture.state.leaves import sampled_digest
from rank_runtime.capture.state.reachable import Reachable, Saved
from rank_runtime.capture.state.restore import Restore
from rank_runtime.capture.state.slots import attributes
from rank_runtime.capture.state.walk import Scope
from rank_runtime.hooks.objects import replaced

_SAY_EVERY_S = 30
_END: Any = object()
_TRAINED = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)


class Proxy(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A loader whose passes come from a function. In all else it is the loader that it wraps."""

    def __init__(self, loader: Any, open_pass: Callable[[], Iterator[Any]]) -> None:
        super().__init__(loader)
        self._self_open_pass = open_pass  # wrapt keeps only attributes with this prefix on the proxy itself.

    def __iter__(self) -> Iterator[Any]:
        return self._self_open_pass()


def digest_of_batch(batch: Any) -> str:
    """Return a digest of a sample of each tensor in a batch."""
    if isinstance(batch, Mapping | list | tuple):
        return "".join(map(digest_of_batch, batch.values() if isinstance(batch, Mapping) else batch[:8]))
    return sampled_digest(batch)[:8] if isinstance(batch, torch.Tensor) else ""


@dataclass
class _Pass(Iterator[Any]):
    batches: Iterator[Any]
    num_taken: int = 0
    last: Any = None
    has_ended: bool = False

    def __next__(self) -> Any:
        if self.has_ended or (batch := next(self.batches, _END)) is _END:
            self.has_ended = True
            raise StopIteration
        self.num_taken, self.last = self.num_taken + 1, batch
        return batch


class RecordedLoader:
    """The passes over one loader. The framework reads them through `proxy`.

    After `resume`, the framework must start its epoch again and take the batches that it had taken, so that its own
    counts are right. It gets None for each that it had used.
    """

    def __init__(
        self,
        loader: Any,
        scope: Scope,
        device: torch.device,
        beat: Callable[[], None],
        read: Callable[[Any], Iterator[Any]] = iter,
    ) -> None:
        """Any other `read` is the loader's own `__iter__`, torch's or torchdata's."""
        self._read = read
        self.loader, self.proxy = loader, Proxy(loader, self._open)
        self._device, self._beat, self._project = device, beat, scope.project
        # A loader of accelerate's that sends batches to the other ranks has a torch loader inside.
        self._inner = inner = attributes(loader).get("base_dataloader", loader)
        # Workers that the program has started already are out of reach.
        own_iter = type(inner).__iter__ if read is iter else read
        is_torchdatas = str(getattr(own_iter, "__module__", "")).startswith("torchdata.")
        is_plain = read is not iter or type(inner).__iter__ is DataLoader.__iter__
        is_within_reach = (is_plain or is_torchdatas) and (
            inner._iterator is None or (is_torchdatas and not inner.persistent_workers)
        )
        self._has_workers = is_within_reach and inner.num_workers > 0
        self._is_indexed = is_within_reach and not is_torchdatas and inner is loader and is_map_style(loader)
        is_seen = is_within_reach or not isinstance(inner, DataLoader)
        self._seeker = Seeker.of(loader, inner) if is_seen and not self._is_indexed else None
        self._source = Proxy(inner, self._open_inner)
        if inner is not loader:
            loader.base_dataloader, self._source = self._source, loader
        self._planned_start: Callable[[], None] | None = None
        self._sampler_name = (
            "batch_sampler" if getattr(loader, "batch_sampler", None) is not None else "sampler"
        )
        quick = replace(scope, left=(*scope.left, *_TRAINED), is_quick=True)
        self._surroundings = Reachable(lambda: {"loader": loader}, quick)
        self._surroundings.mark_start({})
        self._pass: _Pass | None = None
        self._tape: Tape | None = None
        self._workers: Workers | None = None
        self._opening: dict[str, Any] | None = None
        """The generators and the program's objects when the workers were started."""
        self._earlier: list[int] = []
        """The lengths of this epoch's earlier passes. Of several loaders, the shorter ones start again."""
        self._is_new_epoch = True
        self._replayed: list[Iterator[Any]] = []
        self._indices: Iterator[Any] | None = None
        self._postponed: dict[str, Any] | None = None
        self._restores: list[Restore] = []
        self._is_fork = False
        self._regrouping: Regrouping | None = None

    @property
    def caveat(self) -> str | None:
        """What may keep a resumed pass from having the same batches."""
        if getattr(self.loader, "persistent_workers", False) and not self._has_workers:
            return (
                f"the persistent workers of a {type(self.loader).__name__} have generators that are not saved"
            )
        if self._tape and not self._tape.recording.has_all_marks and not self._seeker:
            return f"a loader and the training have drawn in turns from one generator, over {MAX_MARKS} times"
        return None

    @property
    def last_batch(self) -> Any:
        return self._pass.last if self._pass else None

    def end_epoch(self) -> None:
        self._is_new_epoch = True

    def begin(self) -> Iterator[Any]:
        """Return a pass that has nothing to do with earlier ones."""
        self.end_epoch()
        return self._open()

    def go_on(self, saved: dict[str, Any], *, is_fork: bool = False) -> Iterator[Any]:
        """Return the rest of a saved pass. As `resume` does, it changes generators and the program's objects."""
        self._is_fork = is_fork
        self._catch_up(saved, restores_objects=True)
        assert self._pass is not None
        return self._pass

    def release(self) -> None:
        """Let go of the pass at once, and so of its workers. It is of no use afterwards."""
        vars(self).clear()

    def _open(self) -> Iterator[Any]:
        if self._replayed:
            return self._replayed.pop(0)
        if saved := self._postponed:
            with preserving_generators(self._device):
                self._postponed = None
                self._catch_up(saved, restores_objects=False)
        goes_on = self._pass and self._pass.has_ended and not self._is_new_epoch
        self._earlier = [*self._earlier, self._pass.num_taken] if self._pass and goes_on else []
        self._is_new_epoch, self._regrouping = False, None
        if not self._is_indexed:
            self._tape = Tape(self._source, self._device, self._snapshot).start()
        self._pass = _Pass(self._tape if self._tape and not self._is_indexed else self._open_inner())
        return self._pass

    def _open_inner(self) -> Iterator[Any]:
        inner, start, self._planned_start = self._inner, self._planned_start, None
        starts_workers = self._has_workers and (
            start or inner._iterator is None or not inner.persistent_workers
        )
        if start:
            start()
        elif starts_workers:
            self._workers, self._opening = Workers(inner, self._project), None
            if not self._is_indexed:
                self._note_opening()
        if self._seeker:
            self._seeker.before_pass(self._workers, are_new=bool(starts_workers))
        # The loader's iterator keeps what it finds in these attributes.
        changes: dict[str, Any] = {"worker_init_fn": self._workers.start} if self._workers else {}
        if self._is_indexed:
            sampler = getattr(inner, self._sampler_name)
            changes[self._sampler_name] = Proxy(sampler, lambda: self._open_sampler(sampler))
        with replaced(inner, **changes) if changes else nullcontext():
            batches: Iterator[Any] = self._read(inner)
        if self._workers and not starts_workers:
            self._workers.begin_next_pass()
        return self._seeker.stream(batches, self._workers) if self._seeker else batches

    def _open_sampler(self, sampler: Any) -> Iterator[Any]:
        if self._indices is not None:
            return self._indices
        self._tape = Tape(sampler, self._device, self._snapshot).start()
        self._note_opening()  # The workers' seed is drawn next.
        return self._tape

    def _note_opening(self) -> None:
        if self._workers and not self._opening:
            objects = self._surroundings.snapshot(with_shared_memory=False).stored()
            self._opening = {"generators": generator_states(), "objects": objects}

    def _snapshot(self) -> dict[str, Any]:
        return self._surroundings.snapshot().stored()

    def state(self, *, is_ahead: bool = False) -> dict[str, Any] | None:
        """`is_ahead` says that the framework holds a batch which it has not used yet."""
        if self._postponed or not self._pass or not self._tape:
            return self._postponed
        workers, taken = self._workers, self._pass.num_taken
        holds_batch = is_ahead and self._is_indexed and not workers and not self._pass.has_ended
        return {
            "tape": vars(self._tape.recording) | {"marks": dict(self._tape.recording.marks)},
            "earlier": self._earlier,
            "num_taken": taken,
            "num_samples": self._num_samples(taken - (is_ahead and not self._pass.has_ended)),
            "samples_in_a_batch": samples_in_a_batch(self.loader),
            "regrouping": self._regrouping,
            "has_ended": self._pass.has_ended,
            "last_digest": digest_of_batch(self._pass.last),
            "held": _Box(self._project).save(self._pass.last) if holds_batch else None,
            "opening": self._opening,
            "bookmark": self._seeker and _Box(self._project).save(self._seeker.bookmark(taken)),
            "before_pass": workers and workers.before_pass(),
            "round": workers.latest_round(taken) if workers and self._is_indexed else None,
        }

    def _num_samples(self, num_used: int) -> int | None:
        size = samples_in_a_batch(self.loader)
        return size * num_used if size and not self._regrouping else None

    def resume_later(self, saved: dict[str, Any] | None) -> None:
        """For a loader that is not in the middle of a pass, and whose persistent workers may never be needed."""
        self._postponed = saved if self._has_workers and self._inner.persistent_workers else None

    def resume(self, saved: dict[str, Any] | None, *, is_open: bool, is_fork: bool) -> None:
        """Go back to the saved place. It changes generators and the program's objects, so restore those afterwards."""
        self._is_fork = is_fork
        if saved and (is_open or (self._has_workers and self._inner.persistent_workers)):
            self._catch_up(saved, restores_objects=True)
        self._is_new_epoch = not is_open
        if saved and is_open and (own := self._pass):
            self._earlier = list(saved["earlier"])
            used = itertools.chain(itertools.repeat(None, own.num_taken - 1), [own.last][: own.num_taken])
            self._replayed = [
                *(itertools.repeat(None, each) for each in self._earlier),
                itertools.chain(used, own),
            ]

    def skip(self, count: int, saved: dict[str, Any] | None, *, is_fork: bool) -> None:
        """Go on after `count` batches of an epoch, with the shuffle of `saved` if there is one."""
        self.resume(self.place_after(count, saved), is_open=True, is_fork=is_fork)

    def place_after(self, count: int, saved: dict[str, Any] | None) -> dict[str, Any]:
        length = len(self.loader) if self._is_indexed and hasattr(self.loader.sampler, "__len__") else 0
        num_passes, count = divmod(count, length) if length else (0, count)
        tape = (saved["tape"] if saved else {}) | {"num_calls": count + 1}
        width = max(1, self.loader.num_workers) if self._is_indexed else 1
        return {
            "tape": tape,
            "earlier": [length] * num_passes,
            "num_taken": count,
            "round": (count // width, None),
            "regrouping": self._is_indexed
            and plan_regrouping(self.loader, (saved or {}).get("num_samples"), count),
        }

    def _catch_up(self, saved: dict[str, Any], *, restores_objects: bool) -> None:
        def restore(objects: Any) -> None:
            if objects and restores_objects:
                stored = Saved.from_stored(objects)
                self._restores.append(
                    Restore(self._surroundings, stored, self._device, is_fork=self._is_fork)
                )

        self._opening = saved.get("opening")
        if not self._is_indexed:
            if not self._read_from_bookmark(saved, restore):
                self._read_again(saved, restore)
            if self._seeker:
                self._seeker.keep_attributes()
        else:
            self._seek(
                saved, restore, *(saved["round"] if self._has_workers and saved["round"] else (0, None))
            )
            # A worker may have more state than its generators, which only loading all batches brings back.
            digest = digest_of_batch(self.last_batch)
            if (
                self._workers
                and self._workers.start.first_round
                and saved.get("last_digest", digest) != digest
            ):
                self._seek(saved, restore, 0, saved["before_pass"])
        assert self._pass is not None
        self._pass.has_ended = saved.get("has_ended", False)
        while self._restores:
            self._restores.pop().undo()

    def _plan_workers(
        self, saved: dict[str, Any], restore: Callable[[Any], None], first_round: int, states: Any
    ) -> None:
        """Have the next workers start as the saved ones did, and go on with `states`."""

        def start() -> None:
            self._inner._iterator = None
            self._workers = Workers(self._inner, self._project, first_round, states)
            self._workers.set_before_pass(saved.get("before_pass") or [None] * self._inner.num_workers)
            if self._opening:
                restore(self._opening["objects"])
                set_generator_states(self._opening["generators"])

        self._pass, self._planned_start = None, start if self._has_workers else None

    def _read_from_bookmark(self, saved: dict[str, Any], restore: Callable[[Any], None]) -> bool:
        if not (self._seeker and saved.get("bookmark")):
            return False
        bookmark = _Box(self._project).load(saved["bookmark"], self._device)
        if not (num_skipped := self._seeker.plan(bookmark)):
            return False
        with suppress(Exception):  # A real error comes again when the pass is read from its start.
            self._read_again(saved, restore, num_skipped, bookmark)
        if not (has_arrived := self._seeker.has_arrived(bookmark)):
            print(
                "reprise: the data's state_dict does not lead to the same batches, so it is read again",
                flush=True,
            )
        return has_arrived

    def _read_again(
        self,
        saved: dict[str, Any],
        restore: Callable[[Any], None],
        num_skipped: int = 0,
        bookmark: Bookmark | None = None,
    ) -> None:
        if bookmark and bookmark["workers"]:
            self._plan_workers(saved, restore, bookmark["round"], [each[1] for each in bookmark["workers"]])
        else:
            self._plan_workers(saved, restore, 0, saved.get("before_pass"))
        self._tape = Tape(self._source, self._device, self._snapshot)
        recording = Recording(**saved["tape"])
        if self._seeker and not num_skipped:
            self._seeker.plan_start()
        items = self._tape.replay(recording, restore, num_skipped + 1)
        own = self._take(_Pass(items, num_skipped), saved["num_taken"] + 1)
        own.batches, self._pass, self._planned_start = self._tape, own, None

    def _seek(
        self, saved: dict[str, Any], restore: Callable[[Any], None], first_round: int, states: Any
    ) -> None:
        num_skipped = first_round * self.loader.num_workers if self._has_workers else saved["num_taken"]
        sampler, self._regrouping = getattr(self.loader, self._sampler_name), saved.get("regrouping")
        sampler = Regrouped(sampler, self._regrouping) if self._regrouping else sampler
        self._tape = Tape(sampler, self._device, self._snapshot)
        drawn = self._tape.replay(Recording(**saved["tape"]), restore)
        self._indices = itertools.chain(list(itertools.islice(drawn, num_skipped, None)), self._tape)
        self._plan_workers(saved, restore, first_round, states)
        own = _Pass(self._open_inner(), num_skipped)
        self._indices = None
        self._pass = self._take(own, saved["num_taken"])
        if saved.get("held"):
            own.last = _Box(self._project).load(saved["held"], self._device)

    def _take(self, own: _Pass, count: int) -> _Pass:
        said_at = time.monotonic()
        for _ in itertools.islice(own, count - own.num_taken):
            self._beat()
            if time.monotonic() > said_at + _SAY_EVERY_S:
                print(f"reprise: has read {own.num_taken} of {count} batches again", flush=True)
                said_at = time.monotonic()
        return own


class _Box:
    """Saves one value of any kind, as if it had been put into a list during the training."""

    def __init__(self, project: str) -> None:
        self._items: list[Any] = []
        self._reachable = Reachable(lambda: {"batch": self._items}, Scope(project, follows_variables=False))

    def save(self, value: Any) -> dict[str, Any]:
        self._reachable.mark_start({})
        self._items.append(value)
        return self._reachable.save({}).stored()

    def load(self, stored: dict[str, Any], device: torch.device) -> Any:
        self._reachable.mark_entry()
        Restore(self._reachable, Saved.from_stored(stored), device)
        return self._items[0] if self._items else None
