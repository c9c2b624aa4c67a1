"""Fits a small network to a sine. Replace the model and the data with your own."""

from dataclasses import dataclass

import torch

import rank_runtime as rt


@dataclass
class Trainer:
    learning_rate: float
    num_steps: int

    def run(self) -> None:
        ctx = rt.context()
        model = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)).to(
            ctx.device
        )
        optimizer = torch.optim.AdamW(model.parameters(), lr=self.learning_rate)
        ddp = rt.data_parallel(model)
        torch.manual_seed(ctx.rank_seed)  # From here on, each rank draws its own batches.
        rt.track(model=model, optimizer=optimizer)

        for _ in rt.steps(self.num_steps):  # After a fault, this goes on from the newest checkpoint.
            points = torch.rand(64, 1, device=ctx.device) * 6 - 3
            loss = (ddp(points) - points.sin()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rt.log(loss=loss)

        points = torch.linspace(-3, 3, 256, device=ctx.device)[:, None]
        with torch.no_grad():
            rt.log(val_loss=(model(points) - points.sin()).square().mean())
        if ctx.rank == 0:
            torch.save(model.state_dict(), ctx.results_dir / f"model-{ctx.element}.pt")
