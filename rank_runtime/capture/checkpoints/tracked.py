"""The state that a rank needs to resume exactly."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from rank_runtime.capture.checkpoints.flat import flat_layouts
from rank_runtime.capture.checkpoints.replicas import array_digest
from rank_runtime.capture.checkpoints.settings import Settings
from rank_runtime.capture.checkpoints.sharded import LAYOUTS
from rank_runtime.capture.fingerprints.tensors import Initial, initial_values
from rank_runtime.capture.randomness import generator_states, set_generator_states
from rank_runtime.capture.state import sharding
from rank_runtime.capture.state.check import Findings, findings_of
from rank_runtime.capture.state.leaves import have_same_bits, memory_of
from rank_runtime.capture.state.reachable import Reachable, Saved
from rank_runtime.capture.state.restore import Restore
from rank_runtime.capture.state.walk import Kind, Scope
from rank_runtime.capture.tensor_access import copied_to, own_bytes
from rank_runtime.capture.trees import (
    leaves,
    map_leaves,
    storable,
    tensors_in,
    with_left_out,
    without_unstorable,
)
from rank_runtime.config.paths import remap_paths

_RUN_FOLDER = "<run folder>"
_MANY_BYTES = 4 << 20


@dataclass(frozen=True)
class Places:
    """Rewrites saved paths. A run that starts from another's checkpoint must not write into that one's folder."""

    root: str = _RUN_FOLDER
    redirects: dict[str, str] = field(default_factory=dict)

    def portable(self, text: str) -> str:
        return text.replace(self.root, _RUN_FOLDER)

    def localized(self, text: str) -> str:
        return remap_paths(text, self.redirects).replace(_RUN_FOLDER, self.root)


class TrackedState:
    """The objects given to `rt.track` and the values of `rt.state`. It is false while it has neither."""

    def __init__(
        self,
        device: torch.device | Callable[[], torch.device],
        project: str = os.devnull,
        places: Places | None = None,
    ) -> None:
        """`project` is the folder of the user's code."""
        self.project, self.places = project, places or Places()
        self.reachable = self._new_reachable()
        self.findings = Findings()
        """What the last restore could not bring back."""
        self.lost: list[str] = []
        """What the last save, or the restored checkpoint, has found to change and could not hold."""
        self.catch_up: Callable[[], None] | None = None
        """It brings a framework's loaders back to their place, in the middle of a restore."""
        self.anew_in_forks: tuple[str, ...] = ()
        """The roots of the walk that a fork does not restore."""
        self._restored: Saved | None = None
        self.has_loop_started = False
        self._device = device
        self.settings = Settings()
        self.built, self.initial = "", dict[str, Initial]()
        """How the code built the state, as JSON. A fork compares its own with that in the checkpoint."""
        self._objects: dict[str, Any] = {}
        self.namespace = SimpleNamespace()
        self.has_gradients = True
        """False if no step uses the gradients that an earlier one has left, so that they need not be saved."""
        self.uncompared: str | None = None
        self.is_frameworks = False

    @property
    def device(self) -> torch.device:
        return self._device() if callable(self._device) else self._device

    def __bool__(self) -> bool:
        return bool(self._objects or vars(self.namespace))

    def _new_reachable(self) -> Reachable:
        def roots() -> dict[str, Any]:
            # What can be iterated is in the middle of a pass, and only its own `load_state_dict` knows how to go on.
            return {
                name: each
                for name, each in self._objects.items()
                if isinstance(each, torch.nn.Module)
                or not (hasattr(each, "__iter__") or hasattr(each, "__next__"))
            }

        return Reachable(roots, Scope(self.project, follows_variables=False))

    def add(self, objects: dict[str, Any]) -> None:
        self._refuse_after_loop_start("rt.track")
        for name, each in objects.items():
            has_state = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
            if not has_state and not isinstance(each, torch.Generator):
                raise TypeError(
                    f"rt.track({name}=...) needs state_dict() and load_state_dict(), "
                    f"which a {type(each).__name__} lacks. For plain values use rt.state."
                )
            map_leaves(storable, _state_of(each), name)  # Fail now, not at the first save.
        self._objects |= objects

    def add_for_framework(self, objects: dict[str, Any], *, uncompared: str, has_gradients: bool) -> None:
        """Track a framework's objects. The one named `uncompared` is saved, but is left out of the fingerprints.

        The user has not asked for this, so what a checkpoint cannot hold is left out of it, and not refused.
        """
        self._objects |= objects
        self.uncompared, self.has_gradients, self.is_frameworks = uncompared, has_gradients, True

    def hold(self, objects: dict[str, Any]) -> None:
        """Track just these. A plain script's change as it runs, and are let go between two boundaries."""
        self._objects = objects

    def clear(self) -> None:
        """Let go of a framework's objects once its training has ended."""
        self._objects, self.uncompared, self.catch_up = {}, None, None
        self.reachable = self._new_reachable()
        self.has_gradients, self.is_frameworks, self.has_loop_started = True, False, False

    def add_values(self, values: dict[str, Any]) -> SimpleNamespace:
        self._refuse_after_loop_start("rt.state")
        map_leaves(storable, values)
        vars(self.namespace).update(values)
        return self.namespace

    def _refuse_after_loop_start(self, call: str) -> None:
        if self.has_loop_started:
            raise RuntimeError(f"{call} must come before the loop, which is where state is restored")

    def objects(self) -> list[Any]:
        return list(self._objects.values())

    def compared_states(self) -> dict[str, Any]:
        """Return the state of each object that is fingerprinted, by its name."""
        for module in self.root_modules().values():
            sharding.reshard(module)
        states = {name: _state_of(each) for name, each in self._objects.items() if name != self.uncompared}
        return without_unstorable(states) if self.is_frameworks else states

    def _all_states(self) -> dict[str, Any]:
        # The uncompared object comes first, since it calls hooks that may change the others.
        first = {self.uncompared: _state_of(self._objects[self.uncompared])} if self.uncompared else {}
        return first | self.compared_states()

    def values(self) -> dict[str, Any]:
        return vars(self.namespace)

    def parameters(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        for each in self._objects.values():
            if isinstance(each, torch.nn.Module):
                found += each.parameters()
            elif isinstance(each, Optimizer):
                found += (parameter for group in each.param_groups for parameter in group["params"])
        return list(dict.fromkeys(found))

    def trained_memory(self) -> set[Hashable]:
        """Return the `memory_of` each tensor that a step is meant to change."""
        optimizers = [each for each in self._objects.values() if isinstance(each, Optimizer)]
        engines = [each for each in self._objects.values() if sharding.is_engine(each)]
        stepped = [each for one in optimizers for group in one.param_groups for each in group["params"]]
        trained = [each for each in stepped or self.parameters() if each.requires_grad]
        others = [
            [each.grad for each in self.parameters()],
            [list(each.state.values()) for each in optimizers],
        ]
        others += [
            [state["masters"], state["optimizer"]] for state in map(_state_of, engines) if "masters" in state
        ]
        return set(map(memory_of, tensors_in([trained, others]).values()))

    def without_frozen(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Leave out the parameters that get no gradient, if they are many bytes."""
        frozen = [each for each in self.parameters() if not each.requires_grad]
        if sum(map(own_bytes, frozen)) < _MANY_BYTES:
            return tensors
        left = set(map(memory_of, frozen)) - self.trained_memory()
        return {path: each for path, each in tensors.items() if memory_of(each) not in left}

    def root_modules(self) -> dict[str, torch.nn.Module]:
        return {name: each for name, each in self._objects.items() if isinstance(each, torch.nn.Module)}

    def _modules(self) -> list[torch.nn.Module]:
        return [module for root in self.root_modules().values() for module in root.modules()]

    def caveats(self) -> list[str]:
        """Name what has state that its library gives no way to."""
        rnns = [
            f"cuDNN keeps the dropout state of a {type(each).__name__} to itself"
            for each in self._modules()
            if isinstance(each, torch.nn.RNNBase) and each.dropout and each.num_layers > 1
            if torch.backends.cudnn.enabled and next(each.parameters()).is_cuda
        ]
        return rnns[:1] + list(filter(None, map(sharding.caveat_of, self._objects.values())))

    def generators(self) -> list[torch.Generator]:
        return [each for each in self._objects.values() if isinstance(each, torch.Generator)]

    def is_trained(self, path: str) -> bool:
        """Whether a path in a checkpoint is that of a parameter, or of an optimizer's state."""
        name, _, rest = path.removeprefix("tracked/").partition("/")
        if isinstance(each := self._objects.get(name), torch.nn.Module):
            return not any(rest.endswith(buffer.rpartition(".")[2]) for buffer, _ in each.named_buffers())
        return isinstance(each, Optimizer)

    def record_as_built(self) -> None:
        """Set `built`. Call it before the first step and before any restore."""
        others = {
            name: each
            for name, each in self._objects.items()
            if name != self.uncompared and not isinstance(each, torch.nn.Module | torch.Generator)
        }
        values = SimpleNamespace(state_dict=self.values, load_state_dict=self.values().update)
        self.settings.add(others | {"rt.state": values})
        found = leaves(self.compared_states() | {"rt.state": self.values()})
        in_modules = tuple(f"{name}/" for name in self.root_modules())
        # A single number outside a module is a setting, a lazy module has no values yet, and a plain
        # script has trained its tensors by now.
        tensors = {
            path: tensor
            for path, tensor in tensors_in(found).items()
            if not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or self.reachable.scope.is_plain)
            and (tensor.ndim or path.startswith(in_modules))
        }
        initial = self.initial | initial_values(tensors)
        digests = {path: each.digest for path, each in initial.items()}
        digests |= {path: array_digest(each) for path, each in found.items() if isinstance(each, np.ndarray)}
        built = {
            "seed": torch.initial_seed(),
            "device": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu",
            "settings": self.settings.as_built(),
            "tensors": digests,
            "scales": {path: each[1:] for path, each in initial.items()},
        }
        self.built = json.dumps(built)

    def mark_start(self) -> None:
        """Call it before the first step, after any restore."""
        self.reachable.mark_start(self._paths_of_tensors(self.compared_states()), self._restored)
        self._restored = None

    def find_lost(self) -> list[str]:
        """Name what changes and cannot be saved."""
        return self.reachable.save(self._paths_of_tensors(self.compared_states())).lost()

    def _paths_of_tensors(self, states: dict[str, Any]) -> dict[Hashable, str]:
        found = tensors_in({name: each for name, each in states.items() if name != self.uncompared})
        return {memory_of(tensor): f"tracked/{path}" for path, tensor in found.items() if tensor.numel()}

    def flat_layouts(self) -> dict[str, Any]:
        return flat_layouts(self._objects, self.parameters())

    def capture(self) -> dict[str, Any]:
        """Return all that a checkpoint holds of this rank. The tensors in it are the live ones, not copies."""
        states = self._all_states()
        reachable = self.reachable.save(self._paths_of_tensors(states))
        self.lost = reachable.lost()
        state = {
            "tracked": states,
            "reachable": reachable.stored(self.places.portable),
            "values": vars(self.namespace),
            # With gradient accumulation, a boundary can fall between two updates.
            "gradients": [each.grad if self.has_gradients else None for each in self.parameters()],
            "is_training": [module.training for module in self._modules()],
            "generators": generator_states(self.device),
            "built": self.built,
            LAYOUTS: self.flat_layouts(),
        }
        return state | {
            "on_device": [path for path, tensor in tensors_in(state).items() if not tensor.is_cpu]
        }

    def restore(self, saved: dict[str, Any], *, is_fork: bool = False) -> None:
        """Put back what `capture` returned, and set `findings`.

        A module or an optimizer gets its own `load_state_dict` only if the walk has left it with another state,
        since that method may cast, refuse or leave out what it is given.
        """
        if saved["tracked"].keys() != self._objects.keys():
            raise RuntimeError(
                f"the checkpoint holds {sorted(saved['tracked'])}, but this attempt tracks "
                f"{sorted(self._objects)}. Track the same objects in every attempt."
            )
        walked = [
            name for name, each in self._objects.items() if isinstance(each, torch.nn.Module | Optimizer)
        ]
        self._load([name for name in self._objects if name not in walked], saved)
        own = self._restored = self._reachable_in(saved, lambda _: self.anew_in_forks if is_fork else ())
        restore = own and Restore(self.reachable, own, self.device, is_fork=is_fork)
        stale = [name for name in walked if not own or any(self._differences(name, saved))]
        is_split = any(map(sharding.local_state, self.root_modules().values()))
        self._load([] if is_split else stale, saved)
        if self.catch_up:
            self.catch_up()
        if own and (stale or self.catch_up):
            restore = Restore(self.reachable, own, self.device, is_fork=is_fork)
        # The walk is of one rank's pieces, so it does not fit those of a fork's other ranks.
        self._load(walked if is_split and (stale or is_fork) else [], saved)
        self.findings = (
            findings_of(restore) if restore else Findings(doubts=["the checkpoint is of an older format"])
        )
        self.lost = own.lost() if own else self.findings.doubts[:]
        for name in (name for name in self._objects if name != self.uncompared and not is_fork):
            for path, is_tensor in self._differences(name, saved) if stale or name not in walked else ():
                found = self.findings.differences if is_tensor else self.findings.doubts
                found.append(f"{path} differs from what was saved")
        rest = self._moved_to_devices(saved, {key: saved[key] for key in ("values", "gradients")})
        vars(self.namespace).update(_with_defaults_of(vars(self.namespace), rest["values"]))
        for parameter, gradient in zip(self.parameters(), rest["gradients"], strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        for module, is_training in zip(self._modules(), saved["is_training"], strict=True):
            module.training = is_training
        set_generator_states(saved["generators"], self.device)

    def restore_reachable(
        self, saved: dict[str, Any], left: Callable[[Saved], tuple[str, ...]], *, is_fork: bool
    ) -> dict[str, Any]:
        """Put back only what the walk has saved, but for the `left` names and all below them. Return the objects."""
        own = self._reachable_in(saved, left)
        assert own is not None
        return Restore(self.reachable, own, self.device, is_fork=is_fork, has_strayed=True).objects

    def _reachable_in(self, saved: dict[str, Any], left: Callable[[Saved], tuple[str, ...]]) -> Saved | None:
        """Formats 1 and 2 have none."""
        if "reachable" not in saved:
            return None
        for module in self.root_modules().values():
            sharding.release_gathered(module)
        self.reachable.mark_entry()
        own, found = Saved.from_stored(saved["reachable"], self.places.localized), leaves(saved)
        own.data |= {name: found[path] for name, path in own.elsewhere.items()}
        paths = self._paths_of_tensors(self.compared_states())
        live = {paths.get(memory_of(each)): each for each in self.parameters()}
        own.parameters = {name: live[path] for name, path in own.elsewhere.items() if path in live}
        left_roots = left(own)
        for node in (node for name, node in own.nodes.items() if name.startswith(left_roots)):
            node.kind = Kind.LEFT
        return own

    def _differences(self, name: str, saved: dict[str, Any]) -> Iterator[tuple[str, bool]]:
        """Yield each path at which an object's state is not the saved one, and whether that is a tensor's."""
        state = {name: _state_of(self._objects[name])}
        live, old = leaves(without_unstorable(state)), leaves({name: saved["tracked"][name]})
        for path in old | live:
            pair = live.get(path), old.get(path)
            if all(isinstance(each, torch.Tensor | np.ndarray) for each in pair):
                yield from () if have_same_bits(*pair) else [(path, True)]
            elif (
                pair[0] != pair[1]
                if all(type(each) is set for each in pair)
                else repr(pair[0]) != repr(pair[1])
            ):
                yield path, any(isinstance(each, torch.Tensor) for each in pair)

    def _load(self, names: list[str], saved: dict[str, Any]) -> None:
        """Call these objects' own `load_state_dict`."""
        states = {name: saved["tracked"][name] for name in names}
        mapped = leaves({"tracked": states})
        for name, state in self._moved_to_devices(saved, {"tracked": states})["tracked"].items():
            each = self._objects[name]
            if isinstance(each, torch.nn.Module) and (own := sharding.local_state(each)):
                pieces = tensors_in(state)
                for path, tensor in tensors_in(own).items():
                    tensor.copy_(pieces[path])
                continue
            load = each.set_state if isinstance(each, torch.Generator) else each.load_state_dict
            has_gaps = self.is_frameworks and name != self.uncompared
            load(with_left_out(state, partial(_state_of, each)) if has_gaps else state)
        for path, weight in self._cpu_weights().items():
            # With `assign=True`, a module keeps the memory-mapped tensor itself, whose file is deleted later.
            if isinstance(source := mapped.get(path), torch.Tensor) and weight.is_set_to(source):
                weight.data = weight.data.clone()

    def _cpu_weights(self) -> dict[str, torch.Tensor]:
        """Return the modules' ordinary parameters on the CPU, by their paths in a checkpoint."""
        return {
            f"tracked/{name}/{key}": each
            for name, module in self.root_modules().items()
            for key, each in module.named_parameters(remove_duplicate=False)
            if type(each) is torch.nn.Parameter and each.is_cpu and each.layout is torch.strided
        }

    def _moved_to_devices(self, saved: dict[str, Any], part: dict[str, Any]) -> Any:
        """Copy a part's tensors out of the memory-mapped file, except those that loading copies anyway."""
        on_device, cpu_weights = set(saved["on_device"]), self._cpu_weights()
        # These are copied to their own device as they are loaded. Moving them first would take twice the memory.
        moved_later = (
            "gradients/",
            *(f"tracked/{name}/" for name in self.root_modules()),
            *(
                f"tracked/{name}/state/"
                for name, each in self._objects.items()
                if isinstance(each, Optimizer)
            ),
        )

        def place(path: str, leaf: Any) -> Any:
            # A module copies its weights as it loads them, so a clone of those would only double their memory.
            if not isinstance(leaf, torch.Tensor) or path in cpu_weights:
                return leaf
            if path not in on_device:
                return copied_to(leaf, leaf.device)
            return (
                leaf if path.startswith(moved_later) and "_extra_state" not in path else leaf.to(self.device)
            )

        return map_leaves(place, part)


def _state_of(tracked: Any) -> Any:
    if isinstance(tracked, torch.Generator):
        return tracked.get_state()
    if not isinstance(tracked, torch.nn.Module):
        return tracked.state_dict()
    state = sharding.local_state(tracked) or tracked.state_dict()
    for name in [name for name, each in state.items() if getattr(each, "is_meta", False)]:
        del state[name]  # Accelerate has offloaded it, and loads it for each step.
    return state


def _with_defaults_of(initial: Any, saved: Any) -> Any:
    """Turn saved dicts back into the defaultdicts that `initial` has. A checkpoint cannot hold their factories."""
    if not isinstance(initial, dict) or type(saved) is not dict:
        return saved
    factory = getattr(initial, "default_factory", None)
    items = {
        key: _with_defaults_of(factory() if factory else initial.get(key), each)
        for key, each in saved.items()
    }
    return defaultdict(factory, items) if isinstance(initial, defaultdict) else items
