"""A plain loop with frozen weights, sharded if it has several ranks. Any processor gives its bits."""

import os
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = torch.nn.Parameter(torch.ones(1 << 21), requires_grad=False)
        self.weight = torch.nn.Parameter(torch.zeros(4))

    def forward(self, batch):
        return (self.weight * self.frozen[:4] * (batch + torch.randint(8, (4,)))).sum()


dist.init_process_group("gloo")
model, num_ranks = Model(), dist.get_world_size()
if num_ranks > 1:
    fully_shard(model, mesh=init_device_mesh("cpu", (num_ranks,)))
optimizer = torch.optim.SGD([model.weight], lr=0.25, momentum=0.5)
data = torch.arange(8.0 * num_ranks).reshape(-1, 1)
loader, losses = DataLoader(data, batch_size=2, sampler=DistributedSampler(data)), []
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    for batch in loader:
        time.sleep(float(os.environ.get("STEP_S", 0)))
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
weight = model.weight.full_tensor() if num_ranks > 1 else model.weight
if dist.get_rank() == 0:
    torch.save({"weight": weight.detach(), "losses": losses}, "model.pt")
