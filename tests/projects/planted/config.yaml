job:
  deterministic: true
  inputs: [data]
  scheduler: {ranks_per_node: 2}
  recovery: {checkpoint_every_steps: 4, keep: 9}
  verify: {ignore: [seconds], every_steps: 1}

runner:
  _target_: trainer.Trainer
