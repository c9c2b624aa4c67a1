"""Measures the CPU time of a framework's tiny steps, which is nearly all the framework's own and Reprise's."""

import json
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch

NUM_STEPS, STEPS_A_ROUND = 2000, 100
marks = []


class Points(torch.utils.data.Dataset):
    values = torch.randn(4 * 1000, 8)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return {"x": self.values[index]}


DATA = Points()


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))

    def forward(self, x):
        marks.append(time.process_time())
        return {"loss": self.layers(x).square().mean()}


def double(number):
    return 2 * number


def hot_loop(function):
    total, began = 0, time.process_time()
    for number in range(5_000_000):
        total += function(number)
    return (time.process_time() - began) / 5_000_000


if sys.argv[1] == "a hot loop":
    Path("figures.json").write_text(json.dumps(min(hot_loop(double) for _ in range(5))))
    sys.exit()
if sys.argv[1] == "a plain loop":
    optimizer = torch.optim.AdamW((model := Net()).parameters())
    for _ in range(2):
        for batch in torch.utils.data.DataLoader(DATA, 4, shuffle=True):
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
elif sys.argv[1] == "Lightning":
    import lightning.pytorch as pl

    class Module(Net, pl.LightningModule):
        def training_step(self, batch):
            return self(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="cpu", max_steps=NUM_STEPS, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(DATA, 4, shuffle=True))
else:
    import transformers

    options = {"per_device_train_batch_size": 4, "save_strategy": "no", "disable_tqdm": True}
    settings = transformers.TrainingArguments("out", use_cpu=True, max_steps=NUM_STEPS, **options)
    transformers.Trainer(Net(), settings, train_dataset=DATA).train()
rounds = [(end - start) / STEPS_A_ROUND for start, end in pairwise(marks[::STEPS_A_ROUND])]
Path("figures.json").write_text(json.dumps(statistics.median(rounds)))
