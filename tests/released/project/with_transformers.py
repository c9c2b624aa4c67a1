"""A Trainer script whose numbers are small multiples of powers of two, so that any processor gives its bits."""

import os
import time

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x):
        time.sleep(float(os.environ.get("STEP_S", 0)))
        return {"loss": (self.weight * (x + torch.randint(8, (1,)))).sum()}


model = Model()
settings = transformers.TrainingArguments(
    "out",
    use_cpu=True,
    num_train_epochs=3,
    per_device_train_batch_size=2,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    logging_steps=1,
    save_strategy="no",
    disable_tqdm=True,
    report_to="none",
)
data = [{"x": torch.tensor([float(index)])} for index in range(8)]
optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
transformers.Trainer(model, settings, train_dataset=data, optimizers=(optimizer, None)).train()
torch.save(model.state_dict(), "model.pt")
