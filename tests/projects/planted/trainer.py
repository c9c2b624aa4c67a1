"""A run with a place for each cause of a divergence. $PLANT turns on those that no record can know."""

import gzip
import os
import random
import time
from pathlib import Path

import scaling
import torch

import rank_runtime as rt

NUM_STEPS = 12


class Noise(torch.nn.Module):
    is_unseeded = False

    def forward(self, hidden):
        return hidden + (random.SystemRandom().random() if self.is_unseeded else 0)


class Trainer:
    def run(self):
        ctx, plant = rt.context(), os.environ.get("PLANT")
        layers = {"first": torch.nn.Linear(4, 8), "noise": Noise(), "last": torch.nn.Linear(8, 1)}
        model = torch.nn.Sequential()
        for name, layer in layers.items():
            model.add_module(name, layer)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        ddp = rt.data_parallel(model)
        torch.manual_seed(ctx.rank_seed)
        rt.track(model=model, optimizer=optimizer)
        targets = [float(word) for word in Path(f"data/rank-{ctx.rank}.txt").read_text().split()]

        for step in rt.steps(NUM_STEPS):
            model.noise.is_unseeded = plant == "generator" and ctx.rank == 1 and step >= 7
            loss = (ddp(torch.randn(3, 4)) - targets[step]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if (plant, ctx.rank, step) == ("bit", 1, 5):
                model.last.weight.data.view(torch.int32)[0, 2] ^= 1
            rt.log(loss=loss, seconds=time.time(), scale=scaling.scale(step, ctx.rank))
            if (ctx.rank, step) == (1, 9):
                rt.log(long_sum=sum(torch.randn(1_000_003).sum().item() for _ in range(8)))

        if ctx.rank == 0:
            torch.save(model.state_dict(), ctx.results_dir / "model.pt")
            with gzip.open("notes.txt.gz", "wt") as notes:
                notes.write(f"saved in {ctx.results_dir}")
