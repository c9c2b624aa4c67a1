"""A training whose bits are the same on any processor, so that a stored run can be rerun anywhere.

It only adds, and multiplies by powers of two. The order in which the ranks' gradients are summed still shows.
"""

import math
import os
import random
import time

import numpy as np
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import rank_runtime as rt

NUM_STEPS = 12


class Model(torch.nn.Module):
    def __init__(self, has_spare):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.rand(size) for size in (70, 31, 45))
        self.spare = torch.nn.Parameter(torch.rand(3)) if has_spare else None

    def forward(self):
        return sum((weight * (torch.rand(len(weight)) * torch.rand(1))).sum() for weight in self.weights)


class Trainer:
    def __init__(self, options):
        self.options = options

    def run(self):
        ctx = rt.context()
        model = Model(has_spare=not self.options)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
        ddp = rt.data_parallel(model, **self.options)
        mesh = init_device_mesh("cpu", (ctx.world_size,))
        sharded = torch.nn.ParameterList([distribute_tensor(torch.rand(7), mesh, [Shard(0)])])
        own = torch.nn.ParameterList([torch.zeros(2)])
        torch.manual_seed(ctx.rank_seed)
        rt.track(model=model, optimizer=optimizer, sharded=sharded, own=own)
        state = rt.state(total=np.float64(0))

        for step in rt.steps(NUM_STEPS):
            time.sleep(float(os.environ.get("STEP_S", 0)))
            optimizer.zero_grad()
            ddp().backward()
            optimizer.step()
            with torch.no_grad():
                sharded[0].to_local().add_(ctx.rank)
                own[0].add_(torch.rand(2))
            state.total += random.random() + np.random.rand()
            rt.log(weight=math.fsum(model.weights[0].tolist()), total=state.total)
            print("step", step)

        if ctx.rank == 0:
            torch.save(model.state_dict(), ctx.results_dir / f"model-{ctx.element}.pt")


class Reducer:
    def reduce(self):
        results = rt.context().results_dir
        (results / "names.txt").write_text(" ".join(sorted(path.name for path in results.glob("*.pt"))))
