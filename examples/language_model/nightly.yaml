job:
  project: demo
  deterministic: true
  scheduler:
    mode: auto # Slurm where it answers, else this machine, which then holds both ranks
    num_array_jobs: 2
    num_nodes: 2
    ranks_per_node: 1
    slurm:
      time: 15
  recovery:
    checkpoint_every_steps: 50
  regression:
    limits: # How far a night may be from the baseline.
      loss: +10%
      held_out_bits: +3% # The reducer logs it.
      peak_memory: +25%

runner:
  _target_: examples.language_model.train.Trainer
  model: {context: 32, width: 64, num_layers: 2, dropout: 0.1}
  learning_rates: [1e-3, 6e-3]
  num_steps: 150
  batch_size: 16

reducer:
  _target_: examples.language_model.train.HeldOutReport
