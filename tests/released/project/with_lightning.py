"""A Lightning script whose numbers are small multiples of powers of two, so that any processor gives its bits."""

import os
import time

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(4))

    def training_step(self, batch):
        time.sleep(float(os.environ.get("STEP_S", 0)))
        loss = (self.weight * (batch + torch.randint(8, (4,)))).sum()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.25, momentum=0.5)


model = Model()
options = {"enable_progress_bar": False, "enable_checkpointing": False, "logger": False}
trainer = pl.Trainer(accelerator="cpu", max_epochs=3, **options)
trainer.fit(model, DataLoader(torch.arange(8.0).reshape(8, 1), batch_size=2, shuffle=True))
torch.save(model.state_dict(), "model.pt")
