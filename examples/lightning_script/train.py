"""An ordinary PyTorch Lightning script. It knows nothing of Reprise."""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1)
        )

    def error(self, batch: list[torch.Tensor]) -> torch.Tensor:
        points, sums = batch
        return (self.layers(points).squeeze(1) - sums).square().mean()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.error(batch)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.error(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def loader(size: int, *, shuffle: bool) -> DataLoader:
    points = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
    return DataLoader(TensorDataset(points, points.sum(1)), batch_size=32, shuffle=shuffle)


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--devices", type=int, default=1)
arguments = parser.parse_args()

trainer = lightning.Trainer(max_epochs=arguments.epochs, devices=arguments.devices, enable_progress_bar=False)
trainer.fit(Regression(), loader(256, shuffle=True), loader(64, shuffle=False))
