"""An ordinary PyTorch Lightning script. It knows nothing of Reprise."""

import argparse
import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(4, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        points, sums = batch
        return (self.linear(points).squeeze(1) - sums).square().mean()

    def on_train_epoch_start(self) -> None:
        self.print(f"epoch {self.current_epoch}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int)
parser.add_argument("--resume")
arguments = parser.parse_args()

points = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
model = Regression()
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_epochs=arguments.epochs,
    callbacks=[ModelCheckpoint("checkpoints", filename="last", enable_version_counter=False)],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(
    model, DataLoader(TensorDataset(points, points.sum(1)), batch_size=32), ckpt_path=arguments.resume
)
if trainer.is_global_zero:
    torch.save(model.state_dict(), "final.pt")
