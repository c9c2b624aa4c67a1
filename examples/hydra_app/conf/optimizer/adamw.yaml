_target_: torch.optim.AdamW
lr: ${lr}
betas: [0.9, 0.95]
