"""Settings that live in tracked state, such as a learning rate, and how a fork's new ones survive a restore.

A checkpoint records the plain values of each object as the code built it. A fork builds the same objects, so what
differs between the two is what the user has changed, however the value got there from the config.
"""

import copy
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from rank_runtime.capture.randomness import preserving_generators
from rank_runtime.capture.trees import leaves, map_leaves
from rank_runtime.errors import BadInput
from rank_runtime.record.files import digest_of

_MAX_LISTED_ITEMS = 1000
_LAST_RATES = "_last_lr"


class Settings:
    """Objects with `state_dict`, and their state as it was before any checkpoint was loaded."""

    def __init__(self) -> None:
        self._objects: dict[str, Any] = {}
        self._built: dict[str, Any] = {}

    def add(self, objects: dict[str, Any]) -> None:
        """Note the state of each object whose name is new."""
        for name in [name for name in objects if name not in self._objects]:
            # A callback may have no state yet, and a loader may draw random numbers to find its own.
            with suppress(Exception), preserving_generators():
                self._built[name] = _state_of(each := _unwrapped(objects[name]))
                self._objects[name] = each

    def clear(self) -> None:
        """Let go of the first state, whose tensors may be as large as the model."""
        self._objects, self._built = {}, {}

    def as_built(self) -> dict[str, Any]:
        """Return what a checkpoint records, as JSON data."""
        return {name: _plain(state) for name, state in self._built.items()}

    def reapply(self, parents: dict[str, Any], is_ignored: Callable[[str], bool]) -> list[str]:
        """After a restore, put back each value that is built otherwise than in `parents`. Return a line for each.

        It raises BadInput for a value that training has changed since, as neither of the two would be right.
        """
        restored = {name: _state_of(each) for name, each in self._objects.items()}
        parents = self.as_built() | parents
        scheduled, replayed = self._schedule_learning_rates(parents, restored)
        for name in self._objects.keys() - replayed:
            each, old, built = self._objects[name], parents[name], self._built[name]
            if not isinstance(each, Optimizer):
                if (state := _merged(name, old, built, restored[name], is_ignored)) is not restored[name]:
                    each.load_state_dict(state)
                continue
            # Groups that were added during the training stay as they are.
            for index, (group, values) in enumerate(zip(each.param_groups, scheduled[name], strict=False)):
                own = {key: value for key, value in built[index].items() if key not in values}
                group.update(
                    _merged(f"{name}/{index}", old[index], own, restored[name][index], is_ignored) | values
                )
        return list(_differences(restored, {name: _state_of(each) for name, each in self._objects.items()}))

    def _schedule_learning_rates(
        self, parents: dict[str, Any], restored: dict[str, Any]
    ) -> tuple[dict[str, list[dict[str, Any]]], set[str]]:
        """Return the scheduled values of each optimizer's groups, and the schedulers that are now up to date."""
        scheduled, replayed = {}, set()
        for name, optimizer in self._objects.items():
            if not isinstance(optimizer, Optimizer):
                continue
            schedulers = {
                key: each
                for key, each in self._objects.items()
                if isinstance(each, LRScheduler) and each.optimizer.param_groups is optimizer.param_groups
            }
            scheduled[name] = list(map(_scaled_rate, parents[name], self._built[name], restored[name]))
            key = next(iter(schedulers), "")
            has_its_first_groups = len(scheduled[name]) == len(restored[name])
            if (
                has_its_first_groups
                and len(schedulers) == 1
                and not isinstance(schedulers[key], ReduceLROnPlateau)
            ):
                has_changed = any(scheduled[name]) or not _is_same(parents[key], _plain(self._built[key]))
                # A LambdaLR's function, which often holds the number of steps, is no part of its state.
                if has_changed or "lr_lambdas" in repr(parents[key]):
                    values = _replay(schedulers[key], self._built[key], self._built[name], restored[key])
                    rates = _plain(schedulers[key].get_last_lr())
                    if has_changed or rates != _plain(restored[key][_LAST_RATES]):
                        scheduled[name] = values
                    replayed.add(key)
        return scheduled, replayed


def _unwrapped(each: Any) -> Any:
    """Return the scheduler that accelerate has wrapped, or else the object itself."""
    inner = getattr(each, "scheduler", None)
    return inner if type(each).__name__ == "AcceleratedScheduler" else each


def _state_of(each: Any) -> Any:
    """Return a copy that shares only arrays with the object. Of an optimizer, it is the options of its groups."""
    if isinstance(each, Optimizer):
        state: Any = [{key: group[key] for key in group if key != "params"} for group in each.param_groups]
    else:
        state = each.state_dict()
    return _copied(state)


def _copied(tree: Any) -> Any:
    return map_leaves(lambda _, leaf: leaf.clone() if _is_scalar_tensor(leaf) else leaf, tree)


def _is_scalar_tensor(leaf: Any) -> bool:
    return type(leaf) is torch.Tensor and leaf.ndim == 0 and not leaf.is_complex()


def _plain(tree: Any) -> Any:
    """Return the numbers and strings of a tree, with None for all else."""
    if isinstance(tree, dict | list | tuple) and len(tree) > _MAX_LISTED_ITEMS:
        items = list(tree.items() if isinstance(tree, dict) else tree)
        return digest_of(repr(list(map(_plain, items))).encode())
    if isinstance(tree, dict):
        return {str(key): _plain(value) for key, value in tree.items() if key != _LAST_RATES}
    if isinstance(tree, list | tuple):
        return list(map(_plain, tree))
    value = tree.item() if _is_scalar_tensor(tree) or isinstance(tree, np.generic) else tree
    return value if isinstance(value, int | float | str) else None


def _is_same(first: Any, second: Any) -> bool:
    return bool(first == second) or json.dumps(first) == json.dumps(second)  # The second holds for NaN.


def _merged(path: str, old: Any, built: Any, restored: Any, is_ignored: Callable[[str], bool]) -> Any:
    """Return `restored` with the changes from `old` to `built`, or that very object if there are none."""
    new, saved = _plain(built), _plain(restored)
    if _is_same(old, new) or _is_same(saved, new) or is_ignored(path):
        return restored
    arrays = (leaf for leaf in leaves(restored).values() if isinstance(leaf, torch.Tensor | np.ndarray))
    if (
        _is_same(saved, old)
        and all(map(_is_scalar_tensor, arrays))
        and (type(built) is not dict or isinstance(old, str))
    ):
        return built
    if all(isinstance(each, dict) for each in (old, new, restored)):
        result = copy.copy(restored)
        for key, value in built.items():
            if str(key) in old and key in restored:
                result[key] = _merged(f"{path}/{key}", old[str(key)], value, restored[key], is_ignored)
            elif key not in restored and str(key) not in old:
                result[key] = value
        return result
    if all(isinstance(each, list) for each in (old, new, saved)) and len(old) == len(new) == len(saved):
        triples = enumerate(zip(old, built, restored, strict=True))
        return type(restored)(_merged(f"{path}/{index}", *each, is_ignored) for index, each in triples)
    raise BadInput(
        f"The checkpoint would undo a change: {path} starts at {new!r:.60} in the fork and started at {old!r:.60} "
        f"in its parent, where training has since taken it to {saved!r:.60}. Leave out that change, or keep the "
        f"checkpoint's value with job.verify.ignore=[{path}]."
    )


def _scaled_rate(old: dict[str, Any], built: dict[str, Any], restored: dict[str, Any]) -> dict[str, Any]:
    """Return a group's new learning rate, if it has one. A rate that has decayed is scaled as the first one was."""
    before, after = (group.get("initial_lr", group.get("lr")) for group in (old, _plain(built)))
    if before == after or not before or after is None:
        return {}
    is_unscheduled = _plain(restored["lr"]) == old["lr"]
    return {"lr": built["lr"] if is_unscheduled else restored["lr"] * (after / before)}


def _replay(
    scheduler: Any, built: Any, built_groups: list[dict[str, Any]], restored: Any
) -> list[dict[str, Any]]:
    """Take a scheduler from its start to the checkpoint's step, and return the values that it has set in each group."""
    groups = scheduler.optimizer.param_groups
    for group, values in zip(groups, _copied(built_groups), strict=True):
        group.update(values)
    scheduler.load_state_dict(_copied(built))
    with warnings.catch_warnings(action="ignore"):  # It warns that the optimizer has not stepped.
        for _ in range(_num_steps(restored) - _num_steps(built)):
            scheduler.step()
    return [
        {key: group[key] for key in values if key == "lr" or _plain(group[key]) != _plain(values[key])}
        for group, values in zip(groups, built_groups, strict=True)
    ]


def _num_steps(state: dict[str, Any]) -> int:
    """A ChainedScheduler has no count of its own."""
    return int(state["last_epoch"]) if "last_epoch" in state else _num_steps(state["_schedulers"][0])


def _differences(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    old = leaves(_plain(before))
    for path, value in leaves(_plain(after)).items():
        if not _is_same(old.get(path), value):
            yield f"{path} changes from {old.get(path)!r:.40} to {value!r:.40}"


class Trainability:
    """Which of a model's parameters are trained, as a setting."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, bool]:
        return {name: each.requires_grad for name, each in self._model.named_parameters()}

    def load_state_dict(self, saved: dict[str, bool]) -> None:
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(saved.get(name, parameter.requires_grad))
