"""The short element, for Reprise and for submitit."""

import os
import time
from collections.abc import Iterable

import torch
import torch.distributed as dist

NUM_STEPS = 20


def train(steps: Iterable[int]) -> None:
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in steps:
        optimizer.zero_grad()
        model(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
        if step == 0:
            with open(os.environ["TIMELINE"], "a") as timeline:
                print(time.time(), file=timeline)


class ForReprise:
    def run(self) -> None:
        import rank_runtime as rt

        train(rt.steps(NUM_STEPS))


def for_submitit(_element: int) -> None:
    env = os.environ
    address = f"tcp://127.0.0.1:{20000 + int(env['SLURM_JOB_ID']) % 10000}"
    dist.init_process_group(
        "gloo", address, rank=int(env["SLURM_PROCID"]), world_size=int(env["SLURM_NTASKS"])
    )
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    train(range(NUM_STEPS))
    dist.destroy_process_group()


class Waiting:
    """It leaves its device idle, as a small model that waits for its data does."""

    def run(self) -> None:
        time.sleep(90)


class Night:
    """It logs and prints as a long training does."""

    def run(self) -> None:
        import rank_runtime as rt

        rt.track(model=torch.nn.Linear(1, 1))
        for step in rt.steps(10**6):
            rt.log(loss=1 / (step + 1))
            print("step", step)
            time.sleep(1)
