"""Epochs of six steps in a loop of rt's."""

import torch
from common import OPTIONS, WORLD_SIZE, Net, Noisy, fault_at, save
from torch.utils.data import DataLoader, DistributedSampler

import rank_runtime as rt

model, data = Net(), Noisy(24 * WORLD_SIZE)
optimizer = torch.optim.AdamW(model.parameters(), lr=OPTIONS.lr)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6 * OPTIONS.epochs)
ddp = rt.data_parallel(model)
torch.manual_seed(rt.context().rank_seed)
rt.track(model=model, optimizer=optimizer, scheduler=scheduler)
for _, step, batch in rt.batches(DataLoader(data, 4, sampler=DistributedSampler(data)), OPTIONS.epochs):
    fault_at(step)
    loss = ddp(**batch)["loss"]
    loss.backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    rt.log(loss=loss)
save(weights=model.state_dict())
