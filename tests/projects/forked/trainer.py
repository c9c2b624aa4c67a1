"""Epochs of 24 samples, in batches of 2, with settings in each kind of tracked state."""

from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader, DistributedSampler

import rank_runtime as rt


@dataclass
class Trainer:
    lr: float
    epochs: int
    gamma: float
    width: int
    scale: float
    heat: float
    patience: int

    def run(self):
        ctx = rt.context()
        layers = [torch.nn.Linear(1, self.width), torch.nn.BatchNorm1d(self.width), torch.nn.Dropout(0.2)]
        model = torch.nn.Sequential(*layers, torch.nn.Linear(self.width, 1))
        model[0].weight.data *= self.scale
        model.register_buffer("heat", torch.tensor(self.heat))
        optimizer = torch.optim.AdamW(model.parameters(), lr=self.lr)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4, self.gamma)
        ddp = rt.data_parallel(model)
        data = torch.arange(24.0)[:, None]
        torch.manual_seed(ctx.rank_seed)
        rt.track(model=model, optimizer=optimizer, schedule=schedule)
        state = rt.state(patience=self.patience)

        loader = DataLoader(data, 2, sampler=DistributedSampler(data))
        for epoch, _, points in rt.batches(loader, self.epochs):
            loss = (ddp(points) - points.sin()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            rt.log(loss=loss, lr=optimizer.param_groups[0]["lr"], noise=torch.rand(()))
            rt.log(epoch=epoch, first=points[0], second=points[1])
            optimizer.step()
            schedule.step()
            state.patience -= 1
        if ctx.rank == 0:
            torch.save(model.state_dict(), ctx.results_dir / "model.pt")
