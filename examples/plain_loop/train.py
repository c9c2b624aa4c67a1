"""An ordinary training loop. It knows nothing of Reprise, and saves no checkpoint."""

import argparse

import torch
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=4)
arguments = parser.parse_args()

torch.manual_seed(0)
points = torch.randn(256, 4)
loader = DataLoader(TensorDataset(points, points.sum(1).sin()), batch_size=32, shuffle=True)
model = torch.nn.Sequential(
    torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs)

for epoch in range(arguments.epochs):
    total = 0.0
    for inputs, targets in loader:
        loss = (model(inputs).squeeze(1) - targets).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    scheduler.step()
    print(f"epoch {epoch}: loss {total / len(loader):.4f}")

torch.save(model.state_dict(), "model.pt")
