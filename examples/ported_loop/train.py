"""A plain loop, ported to `rt`. With `--trap`, it keeps one of two habits that break an exact resume."""

import argparse

import torch
from torch.utils.data import DataLoader, TensorDataset

import rank_runtime as rt

parser = argparse.ArgumentParser()
parser.add_argument("--trap", choices=["prefetch", "iterator"])
trap = parser.parse_args().trap

points = torch.randn(512, 4)
loader = DataLoader(TensorDataset(points, points.sum(1)), batch_size=16, shuffle=True)
model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
rt.track(model=model, optimizer=optimizer)


def train_on(inputs: torch.Tensor, targets: torch.Tensor) -> None:
    loss = (model(inputs).squeeze(1) - targets).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    rt.log(loss=loss)


def random_batch() -> tuple[torch.Tensor, torch.Tensor]:
    inputs = points[torch.randint(len(points), (16,))]
    return inputs, inputs.sum(1)


if trap == "prefetch":
    # Wrong: a resumed attempt begins with this batch, not with the one that it had drawn.
    batch = random_batch()
    for _ in rt.steps(len(loader)):
        train_on(*batch)
        batch = random_batch()
elif trap == "iterator":
    batches = iter(loader)  # Wrong: a resumed attempt reads it from its start.
    for _ in rt.steps(len(loader)):
        train_on(*next(batches))
else:
    for _epoch, _step, batch in rt.batches(loader):
        train_on(*batch)
