job:
  deterministic: true
  scheduler:
    mode: slurm
    num_nodes: 2
    ranks_per_node: 2
  recovery:
    checkpoint_every_steps: 10

runner:
  _target_: trainer.Trainer
  faults:
    _target_: faults.Faults
    folder: ???
    plan: []
    crawl_in: [0]
