"""Two epochs of eleven batches, so that the last window of each is cut short."""

import torch
from accelerate import Accelerator
from common import OPTIONS, RANK, WORLD_SIZE, Net, Noisy, fault_at, save
from torch.utils.data import DataLoader

import rank_runtime as rt

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
model = Net()
torch.manual_seed(RANK)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.9)
data = Noisy(44 * WORLD_SIZE)
loader = DataLoader(data, 4, shuffle=True, num_workers=OPTIONS.workers)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
rt.track(model=model, optimizer=optimizer, scheduler=scheduler)
for _, step, batch in rt.batches(loader, epochs=2):
    fault_at(step)
    with accelerator.accumulate(model):
        accelerator.backward(loss := model(**batch)["loss"])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    rt.log(loss=loss, syncs=int(accelerator.sync_gradients), labels=repr(batch["labels"].tolist()))
save(weights=model.state_dict())
