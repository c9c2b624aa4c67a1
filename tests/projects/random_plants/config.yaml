job:
  recovery: {checkpoint_every_steps: 3}
  verify: {ignore: ["*time*"], every_steps: 4}

runner:
  _target_: trainer.Trainer
