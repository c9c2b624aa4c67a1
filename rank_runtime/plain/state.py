"""What a checkpoint holds of a plain script: all that its running functions can reach, and the place of each loop."""

import itertools
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, GeneratorType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from rank_runtime.capture.checkpoints.fork_start import ForkStart, not_restored_error
from rank_runtime.capture.checkpoints.tracked import TrackedState
from rank_runtime.capture.data.regrouping import samples_in_a_batch
from rank_runtime.capture.data.seeded import is_map_style
from rank_runtime.capture.state import sharding
from rank_runtime.capture.state.frames import dead_variables, holds_a_result
from rank_runtime.capture.state.reachable import Reachable, shown
from rank_runtime.capture.state.slots import Variables, stateful_parts
from rank_runtime.capture.state.walk import Scope
from rank_runtime.plain.iterators import Batches, Loaders, advance, digest_of_items, place_of
from rank_runtime.plain.nest import Nest
from rank_runtime.plain.process import process_state, take_down

NAME = "plain loop"
_LOOSE = "parameters"
_NUMBERS = (int, float, bool)


class _Loose:
    """The trained tensors that belong to no module. The walk restores them."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self.tensors = weakref.WeakValueDictionary(tensors)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: each.detach() for name, each in self.tensors.items()}

    def load_state_dict(self, _saved: object) -> None:
        pass


class PlainState:
    """That of one training, from its first boundary on. It keeps none of the script's objects alive."""

    def __init__(self, nest: Nest, loaders: Loaders, tracked: TrackedState, ends: list[int | None]) -> None:
        """`ends` has the steps at which the script's earlier trainings have saved their last checkpoints."""
        self._nest, self._loaders, self._tracked, self._ends = nest, loaders, tracked, ends
        self.has_ended = self.fetches_again = False
        """The second is true in a fork that has other batches, until its loop has dropped the one that it holds."""
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """Those that had stepped when the trained objects were last looked for."""
        self._trained: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._loose = _Loose({})
        self._names_of_trained: list[str] = []
        self.version = self._num_searches = 0
        """The first changes whenever the trained objects do."""
        self._unchanged: set[tuple[str, int]] = set()
        self._has_dropped = False
        self._variables: dict[str, Variables] = {}
        self._scope = Scope(tracked.project, is_plain=True)
        self.reachable = Reachable(self._roots, self._scope)

    def _frames(self) -> list[FrameType]:
        frames, frame = [], self._nest.loops[-1].frame
        while frame:
            frames += [frame] if self._scope.owns(frame.f_code) else []
            frame = frame.f_back  # type: ignore[assignment]
        return frames[::-1]

    def _roots(self) -> dict[str, Any]:
        roots: dict[str, Any] = {"__main__": sys.modules["__main__"]}
        last = self._nest.loops[-1]
        for frame in self._frames():
            name = frame.f_code.co_name
            if name == "<module>":
                name = frame.f_globals["__name__"]
                roots[name] = sys.modules.get(name)
            else:
                name = next(each for each in _numbered(name) if each not in roots)
                roots[name] = self._variables.setdefault(name, Variables())
                roots[name].frame = frame
            # A fork may go on with a loop that has ended.
            offsets = frame.f_lasti, *([last.head_offset] if frame is last.frame else [])
            self._scope.dead[id(roots[name])] = dead_variables(frame.f_code, *offsets)
        for loop in (loop for loop in self._nest.loops if loop.source and not self.has_ended):
            for part in stateful_parts(loop.source):
                name = (
                    f"the {type(part).__name__} of {loop.site.targets[-1] if loop.site.targets else 'a loop'}"
                )
                roots[next(each for each in _numbered(name) if each not in roots)] = part
        return roots

    def caveats(self) -> list[str]:
        """Name what may keep a resume from being exact, though all that can be reached is saved."""
        outermost, batches = self._nest.loops[0].frame, self._loaders.newest()
        callers = [*itertools.dropwhile(lambda frame: frame is not outermost, self._frames())][:-1]
        return [
            f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} keeps the result of one call in no "
            "variable while the next trains"
            for frame in callers
            if holds_a_result(frame.f_code, frame.f_lasti)
        ] + ([caveat] if batches and batches.recorded and (caveat := batches.recorded.caveat) else [])

    @contextmanager
    def held(self) -> Iterator[None]:
        """Have the trained objects tracked during a boundary."""
        self._track()
        try:
            yield
        finally:
            self._tracked.hold({})
            for each in self._variables.values():
                each.frame = None

    def _track(self) -> None:
        loose = {_LOOSE: self._loose} if self._loose.tensors else {}
        self._tracked.hold({NAME: self, **self._trained, **loose})

    def find_trained(self, optimizers: list[Optimizer]) -> dict[str, Any]:
        """Note the optimizers, and the modules that have their parameters. Return all that the walk has met."""
        self.optimizers.update(optimizers)
        self._num_searches += 1
        found = self.reachable.look().objects
        reached = [each for each in found.values() if isinstance(each, Optimizer)]
        engines = [each for each in found.values() if sharding.is_engine(each) and each.optimizer]
        inner = list(map(sharding.inner_optimizer, engines))
        stepping = [each for each in reached if each in self.optimizers and each not in inner]
        tensors = {name: each for name, each in found.items() if issubclass(type(each), torch.Tensor)}
        trained = {id(each) for one in stepping for group in one.param_groups for each in group["params"]}
        trained.update(id(each) for engine in engines for each in engine.parameters())
        trained = trained or {id(each) for each in tensors.values() if each.requires_grad and each.is_leaf}
        modules = [each for each in found.values() if issubclass(type(each), torch.nn.Module)]
        for each in (each for each in modules if trained & set(map(id, sharding.hidden_shards(each)))):
            sharding.reshard(each)
        children = {id(child) for each in modules for child in each.children()}
        roots = [
            each for each in modules if id(each) not in children and trained & set(map(id, each.parameters()))
        ]
        self._trained.clear()
        for each in (*roots, *stepping):
            self._trained[next(n for n in _numbered(type(each).__name__) if n not in self._trained)] = each
        trained -= {id(each) for root in roots for each in root.parameters()}
        self._loose = _Loose({shown(name): each for name, each in tensors.items() if id(each) in trained})
        self._note_change()
        return found

    def _note_change(self) -> None:
        self.version, self._names_of_trained = self.version + 1, [*self._trained, *self._loose.tensors]
        self._track()

    def add_settings(self, found: dict[str, Any]) -> None:
        """A fork may change those of the schedulers, which are not tracked by themselves."""
        schedulers = {
            shown(name): each for name, each in found.items() if issubclass(type(each), LRScheduler)
        }
        self._tracked.settings.add(
            schedulers | {n: e for n, e in self._trained.items() if isinstance(e, Optimizer)}
        )

    def named_parameters(self) -> dict[str, torch.Tensor]:
        """Return those of the trained objects, by the names that their fingerprints have."""
        modules = {name: each for name, each in self._trained.items() if isinstance(each, torch.nn.Module)}
        named = {f"{_LOOSE}/{name}": each for name, each in self._loose.tensors.items()}
        for name, module in modules.items():
            sharding.reshard(module)
            named |= {f"{name}/{key}": each for key, each in module.named_parameters()}
        return named

    def drop_unreached(self, site: str) -> None:
        """Call it at an outer loop's boundary. When a model that is done with goes must not be up to the collector."""
        if (site, self.version) not in self._unchanged:
            self._keep_reached(self.reachable.look().objects)
            self._unchanged.add((site, self.version - self._has_dropped))

    def _keep_reached(self, found: dict[str, Any]) -> dict[int, str]:
        """Return the names of all objects, by their ids."""
        names, count = {id(each): name for name, each in found.items()}, len(self._names_of_trained)
        for name in [name for name, each in self._trained.items() if id(each) not in names]:
            del self._trained[name]
        self._loose = _Loose({name: each for name, each in self._loose.tensors.items() if id(each) in names})
        self._names_of_trained = [*self._trained, *self._loose.tensors]
        self._has_dropped = len(self._names_of_trained) < count
        self.version += self._has_dropped
        self._track()
        return names

    def state_dict(self) -> dict[str, Any]:
        found = self.reachable.look().objects
        names = self._keep_reached(found)
        generators = {name: each for name, each in found.items() if type(each) is GeneratorType}
        passes = {
            name: each.recorded for name, each in found.items() if type(each) is Batches and each.recorded
        }
        open_loaders = {id(each.loader) for each in passes.values()}
        resting = {
            name: recorded.state()
            for name, each in found.items()
            if issubclass(type(each), DataLoader) and id(each) not in open_loaders
            if (recorded := self._loaders.persistent(each))
        }
        last = self._nest.loops[-1]
        parts = stateful_parts(last.source) if last.source else []
        has_own_generator = any(
            type(each) is GeneratorType and self._scope.owns(each.gi_code) for each in parts
        )
        return {
            "ends": self._ends,
            "has_ended": self.has_ended,
            "process": process_state(self._tracked.places),
            "saved_at": time.time(),
            "route": [each.saved(is_outer=each is not last) for each in self._nest.loops],
            "count": last.count,
            "items": [each.source and digest_of_items(each.source) for each in self._nest.loops],
            "needs_step": has_own_generator or self._num_searches > 1,
            "main_sites": sorted(self._nest.main_sites),
            "trained": {name: names[id(each)] for name, each in self._trained.items()},
            "loose": {name: names[id(each)] for name, each in self._loose.tensors.items()},
            "pulled": {
                name: self._nest.pulled[each]
                for name, each in generators.items()
                if each in self._nest.pulled
            },
            "places": {name: place_of(each) for name, each in generators.items()},
            "passes": {name: [each.state(), _length(each.loader)] for name, each in passes.items()},
            "resting": resting,
        }

    def load_state_dict(self, _own: object) -> None:
        """`prepare` has done it."""

    def _place_in_other_batches(
        self, batches: Batches, saved: dict[str, Any], own: dict[str, Any]
    ) -> dict[str, Any]:
        size = samples_in_a_batch(batches.loader)
        if not (size and is_held_by_loop(saved, own) and is_map_style(batches.loader)):
            raise not_restored_error("it is from the middle of an epoch, whose batches are now others")
        self.fetches_again, num_samples = True, saved["num_samples"] - saved["samples_in_a_batch"]
        recorded = self._loaders.recorded(batches.loader)
        return recorded.place_after(num_samples // size, saved | {"num_samples": num_samples})

    def prepare(self, saved: dict[str, Any], fork: ForkStart | None, beat: Callable[[], None]) -> list[str]:
        """Before the restore, bring the data to its place and track the same objects. Return what is amiss."""
        own = saved["tracked"][NAME]
        take_down(own["process"], self._tracked.places)
        live = {name.replace("'", ""): each for name, each in self.reachable.look().objects.items()}
        self._loaders.stands_in = True
        for name, place in own["places"].items():
            if type(generator := live.get(name.replace("'", ""))) is GeneratorType:
                advance(
                    generator, own["pulled"].get(name, 0) - self._nest.pulled.get(generator, 0), place, beat
                )
        self._loaders.stands_in = False
        self._loaders.stand_ins.clear()
        del live
        found = self._tracked.restore_reachable(saved, lambda _: (), is_fork=bool(fork))
        self._nest.pulled.update(
            {found[name]: count for name, count in own["pulled"].items() if name in found}
        )
        self._nest.main_sites = set(own["main_sites"])
        for name, (state, length) in own["passes"].items():
            if (batches := found.get(name)) is None:
                continue
            is_other = bool(fork and not fork.keeps_data(length, _length(batches.loader)))
            batches.go_on(
                self._place_in_other_batches(batches, state, own) if is_other else state, is_fork=is_other
            )
        for name, state in own["resting"].items():
            if name in found and not fork:
                (recorded := self._loaders.recorded(found[name])).go_on(state)
                self._loaders.keep(recorded)
        self._trained.clear()
        self._trained.update({name: found[path] for name, path in own["trained"].items() if path in found})
        self._loose = _Loose({name: found[path] for name, path in own["loose"].items() if path in found})
        self.optimizers.update(each for each in self._trained.values() if isinstance(each, Optimizer))
        self._num_searches += own["needs_step"]
        self._note_change()
        loops = [] if own["has_ended"] or fork else zip(self._nest.loops, own["items"], strict=True)
        return [
            f"{shown(name)} (a generator) is at another place"
            for name, place in own["places"].items()
            if name not in found or place_of(found[name]) != place
        ] + [
            f"the loop at {loop.site.name} goes through other items"
            for loop, digest in loops
            if loop.source and digest_of_items(loop.source) != digest
        ]


def is_held_by_loop(saved_pass: dict[str, Any], own: dict[str, Any]) -> bool:
    """Whether the innermost loop had taken one batch of this pass for each iteration, and none was drawn ahead."""
    return bool(saved_pass["num_samples"] and saved_pass["num_taken"] == own["count"])


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}{number}" for number in itertools.count(2)))


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None
