_target_: torch.optim.SGD
lr: ${lr}
momentum: 0.5
