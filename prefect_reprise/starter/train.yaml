# yaml-language-server: $schema=reprise.schema.json
job:
  project: my-project
  deterministic: true
  scheduler:
    mode: auto # Slurm where there is one, else this machine.
    ranks_per_node: 1
  regression:
    limits: # How far a run may be from the first one, or from the one that you `reprise accept`.
      val_loss: +0.05
      peak_memory: +25%

runner:
  _target_: trainer.Trainer
  learning_rate: 1e-2
  num_steps: 300
