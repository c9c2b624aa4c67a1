"""Uses every kind of state that a resume has to restore."""

import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import rank_runtime as rt

BATCHES_AN_EPOCH = 30
ACCUMULATE = 3


class Noisy(Dataset):
    def __init__(self, size):
        self.points = torch.randn(size, 8, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        noise = torch.randn(8) * random.random() + np.random.rand()
        return self.points[index] + 0.1 * noise, self.points[index].sum().sin()


class Trainer:
    def __init__(self, faults, num_epochs=2):
        self.faults, self.num_epochs = faults, num_epochs

    def run(self):
        ctx = rt.context()
        layers = [
            torch.nn.Linear(8, 32),
            torch.nn.BatchNorm1d(32),
            torch.nn.Dropout(0.2),
            torch.nn.Linear(32, 1),
        ]
        model = torch.nn.Sequential(*layers).to(ctx.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.9)
        scaler = torch.amp.GradScaler(ctx.device.type, growth_interval=5)
        ddp = rt.data_parallel(model)
        data = Noisy(BATCHES_AN_EPOCH * 4 * ctx.world_size)
        loader = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=1)
        torch.manual_seed(ctx.rank_seed)
        rt.track(model=model, optimizer=optimizer, schedule=schedule, scaler=scaler)
        state = rt.state(total=0.0)

        for _, step, (points, targets) in rt.batches(loader, epochs=self.num_epochs):
            self.faults.before_step(step)
            if step == 0:
                print("step 0")
            loss = (ddp(points.to(ctx.device)).squeeze(1) - targets.to(ctx.device)).square().mean()
            scaler.scale(loss * (1 + random.random() + np.random.rand())).backward()
            if step % ACCUMULATE == ACCUMULATE - 1:
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
                optimizer.zero_grad()
            state.total += loss.item()
            rt.log(loss=loss, total=state.total, scale=scaler.get_scale())

        torch.save(model.state_dict(), ctx.results_dir / f"model-{ctx.element}-{ctx.rank}.pt")


class Reducer:
    def reduce(self):
        ctx = rt.context()
        if ctx.rank == 0:
            names = sorted(path.name for path in ctx.results_dir.glob("model-*-0.pt"))
            with (ctx.results_dir / "reduced.txt").open("a") as file:
                print(*names, file=file)
