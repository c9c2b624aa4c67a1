"""Epochs of six steps in a loop of the script's own."""

import torch
from common import OPTIONS, WORLD_SIZE, Net, Noisy, fault_at, save
from torch.utils.data import DataLoader, DistributedSampler

torch.distributed.init_process_group("gloo")
model, data = torch.nn.parallel.DistributedDataParallel(Net()), Noisy(24 * WORLD_SIZE)
optimizer = torch.optim.AdamW(model.parameters(), lr=OPTIONS.lr)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6 * OPTIONS.epochs)
loader, losses = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=OPTIONS.workers), []
for epoch in range(OPTIONS.epochs):
    loader.sampler.set_epoch(epoch)
    for batch in loader:
        fault_at(len(losses))
        loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
save(weights=model.state_dict(), losses=losses)
