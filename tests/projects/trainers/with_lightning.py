"""Three epochs of six steps, of two batches each, with every kind of state that a resume has to restore."""

import argparse
import importlib
import random

import torch
import torchmetrics
from common import NUM_NODES, OPTIONS, RANK, WORLD_SIZE, Net, Noisy, Stream, fault_at, save
from torch.utils.data import DataLoader

pl = importlib.import_module("pytorch_lightning" if OPTIONS.variant == "stream" else "lightning.pytorch")
random.seed(RANK)  # Importing draws from it, unless the package was preloaded.


class Model(pl.LightningModule):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.worst, self.seen = Net(), torchmetrics.MaxMetric(), 0

    def on_after_batch_transfer(self, batch, _index):
        if OPTIONS.variant == "two loaders" and self.trainer.training:
            batch = {key: torch.cat([each[key] for each in batch]) for key in batch[0]}
        return batch | {"x": batch["x"] + 0.01 * torch.randn(8)}

    def on_train_epoch_start(self):
        if self.current_epoch == 1 and WORLD_SIZE == 1:
            self.net.layers[0].bias.requires_grad_(False)

    def training_step(self, batch):
        fault_at(self.global_step)
        self.seen += 1
        loss = self.net(**batch)["loss"]
        self.worst(loss)
        self.log("train_loss", loss, on_epoch=True, sync_dist=True)
        self.log_dict({"seen": float(self.seen), "is_last": float(self.trainer.is_last_batch)})
        self.log("worst", self.worst, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        fault_at(f"validation{self.current_epoch}")
        self.log("val_loss", self.net(**batch)["loss"], sync_dist=True)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = {"seen": self.seen, "settings": self.hparams.settings}

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["mine"]["seen"]
        assert checkpoint["mine"]["settings"].lr == OPTIONS.lr

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.settings.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.9), "interval": "step"},
            {"scheduler": plateau, "monitor": "train_loss_epoch"},
        ]


class Manual(Model):
    def __init__(self, settings):
        super().__init__(settings)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def loader(data, **options):
    return DataLoader(data, 4, num_workers=OPTIONS.workers, **options)


size, is_manual = 48 * WORLD_SIZE, OPTIONS.variant == "manual"
persists = {"persistent_workers": OPTIONS.workers > 0}
train = loader(Noisy(size), shuffle=True, **persists)
if OPTIONS.variant == "stream":
    train = loader(Stream(48))
elif OPTIONS.variant == "two loaders":
    train = [train, loader(Noisy(20 * WORLD_SIZE), shuffle=True)]
model = (Manual if is_manual else Model)(argparse.Namespace(lr=OPTIONS.lr))
best = pl.callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)
trainer = pl.Trainer(
    accelerator="cpu",
    devices=WORLD_SIZE // NUM_NODES,
    num_nodes=NUM_NODES,
    max_epochs=OPTIONS.epochs,
    max_steps=OPTIONS.steps or -1,
    accumulate_grad_batches=1 if is_manual else 2,
    val_check_interval=6,
    callbacks=[best, pl.callbacks.EarlyStopping("val_loss", patience=10**6)],
    enable_progress_bar=False,
    enable_model_summary=False,
)
held_out = Noisy(8 * WORLD_SIZE)
trainer.fit(model, train, loader([held_out[index] for index in range(len(held_out))], **persists))
save(weights=model.state_dict(), metrics=dict(trainer.callback_metrics), best=best.best_model_score)
