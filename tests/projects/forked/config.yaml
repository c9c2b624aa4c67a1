rate: 0.01
seed: 0

job:
  seed: ${seed}
  deterministic: true
  recovery: {checkpoint_every_steps: 5, keep: 9}

runner:
  _target_: trainer.Trainer
  lr: ${rate}
  epochs: 2
  gamma: 0.5
  width: 6
  scale: 1.0
  heat: 1.0
  patience: 100
