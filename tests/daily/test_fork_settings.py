"""Which learning rate a fork gets under each kind of schedule."""

import copy
import json

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from rank_runtime.capture.checkpoints.settings import Settings

SCHEDULES = {
    "none": lambda optimizer, length: None,
    "cosine": schedulers.CosineAnnealingLR,
    "one cycle": lambda optimizer, length: schedulers.OneCycleLR(optimizer, optimizer.defaults["lr"], length),
    "linear": lambda optimizer, length: schedulers.LambdaLR(optimizer, lambda step: 1 - step / length),
    "warm-up": lambda optimizer, length: schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer), schedulers.MultiStepLR(optimizer, [length // 3])], [2]
    ),
    "chained": lambda optimizer, length: schedulers.ChainedScheduler(
        [schedulers.ExponentialLR(optimizer, 0.9), schedulers.StepLR(optimizer, length // 5)]
    ),
}


def build(schedule, lr=0.1, length=10, decay=0.0):
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))], lr=lr, weight_decay=decay)
    objects = {"optimizer": optimizer} | ({"schedule": each} if (each := schedule(optimizer, length)) else {})
    (settings := Settings()).add(objects)
    return objects, settings


def advance(objects, num_steps):
    for each in [*objects.values()] * num_steps:
        each.step()
    return {key: value for key, value in objects["optimizer"].param_groups[0].items() if key != "params"}


def restore(parent, child):
    for name, each in child[0].items():
        each.load_state_dict(copy.deepcopy(parent[0][name].state_dict()))
    return child[1].reapply(json.loads(json.dumps(parent[1].as_built())), lambda _: False)


@pytest.mark.parametrize("changes", [{}, {"lr": 0.3}, {"length": 20}, {"decay": 0.1}], ids=str)
@pytest.mark.parametrize("name", SCHEDULES)
def test_the_optimizer_goes_on_as_in_a_run_that_had_the_new_values_from_the_start(name, changes):
    parent, child, straight = (build(SCHEDULES[name], **each) for each in ({}, changes, changes))
    advance(parent[0], 6)
    advance(straight[0], 6)
    lines = restore(parent, child)

    for num_steps in (0, 3):
        assert advance(child[0], num_steps) == advance(straight[0], num_steps)
    assert changes or not lines


def test_a_rate_that_depends_on_the_loss_is_scaled():
    def plateau(optimizer, _length):
        return schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

    parent, child = build(plateau), build(plateau, lr=0.4)
    for loss in (1, 2, 3):
        parent[0]["schedule"].step(loss)
    restore(parent, child)

    assert (child[0]["optimizer"].param_groups[0]["lr"], child[0]["schedule"].best) == (0.1, 1)


def test_a_later_group_and_an_object_without_a_state_yet_are_left_alone():
    parent, child = build(SCHEDULES["none"]), build(SCHEDULES["none"], lr=0.2)
    for objects, settings in (parent, child):
        settings.add({"callback": object()})
        objects["optimizer"].add_param_group({"params": [torch.nn.Parameter(torch.ones(1))], "lr": 5})
    restore(parent, child)

    assert [group["lr"] for group in child[0]["optimizer"].param_groups] == [0.2, 5]
