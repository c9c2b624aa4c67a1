job:
  deterministic: true
  store: {url: "s3://records/released"}
  scheduler: {ranks_per_node: 3, max_parallel: 1}
  recovery: {checkpoint_every_steps: 4}

runner:
  _target_: trainer.Trainer
  options: {}
