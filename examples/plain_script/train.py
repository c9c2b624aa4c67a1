"""An ordinary DDP script, written for torchrun. It knows nothing of Reprise."""

import argparse
import os

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--epochs", type=int)
parser.add_argument("--resume", action="store_true")
arguments = parser.parse_args()

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=arguments.lr)
first_epoch = 0
if arguments.resume:
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    first_epoch = saved["epoch"] + 1

for epoch in range(first_epoch, arguments.epochs):
    points = torch.randn(64, 4, generator=torch.Generator().manual_seed(epoch * 1000 + dist.get_rank()))
    loss = (model(points).squeeze(1) - points.sum(1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {loss.item():.4f}")
        torch.save({"model": model.state_dict(), "epoch": epoch}, "last.tmp")
        os.replace("last.tmp", "last.pt")

dist.destroy_process_group()
