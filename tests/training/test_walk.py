"""The walk by itself: what it leaves to the attempt, and what it says that it cannot keep."""

import functools
import os
import queue
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rank_runtime.capture.state.check import findings_of
from rank_runtime.capture.state.reachable import Reachable, Saved
from rank_runtime.capture.state.restore import Restore
from rank_runtime.capture.state.walk import Scope


class Holder:
    def __init__(self, **values):
        vars(self).update(values)


class Data(Holder, torch.utils.data.Dataset):
    pass


def watch(holder):
    return Reachable(lambda: {"holder": holder}, Scope(os.path.dirname(__file__), follows_variables=False))


def resumed(build, train):
    """Return what a second attempt builds once it is restored, what was saved, and the findings."""
    reachable = watch(first := build())
    reachable.mark_start({})
    train(first)
    saved = Saved.from_stored(reachable.save({}).stored())
    reachable = watch(second := build())
    reachable.mark_entry()
    return second, saved, findings_of(Restore(reachable, saved, torch.device("cpu")))


def test_what_training_has_not_changed_is_the_attempts_own():
    numbers = iter(range(9))

    def build():
        return Holder(folder=f"/tmp/job-{next(numbers)}", count=0, began=time.monotonic())

    before = time.monotonic()
    holder, _, findings = resumed(build, lambda each: vars(each).update(count=3, began=before))

    assert (holder.folder, holder.count, findings.differences, findings.doubts) == ("/tmp/job-1", 3, [], [])
    assert holder.began > before


def test_a_folder_that_only_this_start_up_has_changed_stays():
    """Ranks may name it by different seconds, and then agree on rank 0's."""
    reachable = watch(Holder(folder="12-00-01"))
    reachable.mark_start({})
    saved = reachable.save({})
    (reachable := watch(second := Holder(folder="12-30-02"))).mark_entry()
    second.folder = "12-00-01"
    Restore(reachable, saved, torch.device("cpu"))

    assert second.folder == "12-00-01"


def test_no_secret_is_saved(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", key := "Zq8vLw3xT9pK2mN7bR4s")

    def build():
        return Holder(
            login=("me", key, []), call=functools.partial(max, key), by_key={key: []}, late=None, count=0
        )

    holder, saved, _ = resumed(build, lambda each: vars(each).update(late=f"Bearer {key}", count=1))

    assert key not in saved.stored()["table"]
    assert (holder.login[1], holder.call.args, holder.by_key, holder.count) == (key, (key,), {key: []}, 1)


def test_a_few_changed_values_of_a_dataset_are_kept_and_its_cache_is_not():
    def train(data):
        data.weights[1:9] = 0
        data.order.reverse()
        data.cache.update({index: np.zeros(9) for index in range(100)})

    data, saved, _ = resumed(lambda: Data(weights=np.ones(50_000), order=list(range(5000)), cache={}), train)

    assert (data.weights.sum(), data.order[0], data.cache) == (49_992, 4999, {})
    assert saved.lost() == ["holder.cache (a dict)"]


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (queue.Queue, lambda each: each.put(1)),
        (lambda: np.zeros(3, [("reward", "f4")]), lambda each: each["reward"].fill(1)),
        (lambda: np.empty(3, object), lambda each: each.fill("a")),
        (lambda: (each for each in range(9)), next),
        (lambda: iter(torch.utils.data.DataLoader(range(9))), next),
        (lambda: SimpleNamespace(), lambda each: vars(each).update(log=Holder(file=open(os.devnull)))),  # noqa: SIM115
    ],
)
def test_what_cannot_be_kept_is_named(build, change):
    _, saved, findings = resumed(lambda: Holder(it=build()), lambda holder: change(holder.it))

    assert [name.startswith("holder.it") for name in saved.lost()] == [True]
    assert findings.differences or findings.doubts


def test_a_checkpoint_cannot_build_an_object_that_runs_code_when_it_is_dropped():
    class Cleaner:
        def __del__(self):
            pass

    holder, _, findings = resumed(Holder, lambda each: vars(each).update(it=Cleaner()))

    assert (vars(holder), findings.differences) == ({}, ["holder.it could not be made again"])
