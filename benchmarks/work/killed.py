"""Two ranks, of which one is killed in each attempt but the last. For Reprise and for torchrun."""

import os
import signal
import time
from collections.abc import Iterable

import torch
import torch.distributed as dist

NUM_KILLS = 5


def note(what: str) -> None:
    with open(os.environ["TIMELINE"], "a") as timeline:
        print(what, time.time(), file=timeline)


def train(ddp: torch.nn.Module, optimizer: torch.optim.Optimizer, steps: Iterable[int]) -> None:
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    for num_done, _ in enumerate(steps):
        optimizer.zero_grad()
        ddp(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
        if dist.get_rank() == 1 and num_done == 0:
            note("step")
        time.sleep(0.1)
        if num_done == 20 + attempt and attempt == NUM_KILLS:
            return
        if num_done == 20 + attempt and dist.get_rank() == 1:
            note("kill")
            os.kill(os.getpid(), signal.SIGKILL)


class ForReprise:
    def run(self) -> None:
        import rank_runtime as rt

        model = torch.nn.Linear(64, 64)
        optimizer = torch.optim.AdamW(model.parameters())
        rt.track(model=model, optimizer=optimizer)
        train(rt.data_parallel(model), optimizer, rt.steps(10_000))


if __name__ == "__main__":
    # A store per attempt: in torchrun's own, gloo would find the addresses of the dead ranks.
    store = f"file://{os.environ['TIMELINE']}-store-{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    dist.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=2)
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    train(ddp, torch.optim.AdamW(ddp.parameters()), range(10_000))
    dist.destroy_process_group()
