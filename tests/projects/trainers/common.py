"""What the scripts here share. None of them imports Reprise, but for the two loops."""

import argparse
import importlib
import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
NUM_NODES = int(os.environ["GROUP_WORLD_SIZE"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])

parser = argparse.ArgumentParser()
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--steps", type=int)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--variant", default="")
parser.add_argument("--faults", nargs="*", default=[], help="one for each attempt, as kill@7 or term@end")
OPTIONS = parser.parse_args()
for seed in (random.seed, np.random.seed, torch.manual_seed):
    seed(RANK)


def fault_at(place):
    """The last rank kills itself, or is preempted, if this attempt's fault is planned for `place`."""
    if OPTIONS.variant == "soak":  # The faults come from outside, and must not be outrun.
        time.sleep(float(Path(os.environ["SOAK_PAUSE_FILE"]).read_text() or 0) / 2)
    if OPTIONS.variant == "chaos" and isinstance(place, int) and os.environ.get("LAST_STEP") != str(place):
        os.environ["LAST_STEP"] = str(place)
        importlib.import_module("chaos_faults").OrderedFaults(os.environ["CHAOS_FOLDER"], [], []).before_step(
            place
        )
    kind, _, planned = "".join(OPTIONS.faults[ATTEMPT : ATTEMPT + 1]).partition("@")
    if planned != str(place) or RANK != WORLD_SIZE - 1 or "HAS_FIRED" in os.environ:
        return
    os.environ["HAS_FIRED"] = "1"  # A variable would be restored in the next attempt.
    for thread in threading.enumerate():
        if thread.name == "reprise-checkpoint":
            thread.join()
    os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGTERM)
    time.sleep(1)  # So that the steps which are left cannot outrun the ranks' agreement.


class Noisy(Dataset):
    """Its augmentation draws on all three global generators."""

    def __init__(self, size):
        self.points = torch.randn(size, 8, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        noise = torch.randn(8) * random.random() + np.random.rand()
        return {"x": self.points[index] + 0.1 * noise, "labels": self.points[index].sum().sin()}


class Stream(IterableDataset):
    def __init__(self, size):
        self.data = Noisy(size)

    def __iter__(self):
        return (self.data[index] for index in torch.randperm(len(self.data)).tolist())


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = [
            torch.nn.Linear(8, 33),
            torch.nn.BatchNorm1d(33),
            torch.nn.Dropout(0.2),
            torch.nn.Linear(33, 1),
        ]
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, x, labels):
        return {"loss": (self.layers(x).squeeze(1) - labels).square().mean()}


def save(**results):
    fault_at("end")
    torch.save(results, f"final-{RANK}.pt")
