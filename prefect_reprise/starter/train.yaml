# yaml-language-server: $schema=reprise.schema.json
job:
  project: my-project
  deterministic: true
  scheduler:
    mode: auto # Slurm where there is one, else this machine.
    ranks_per_node: 1

runner:
  _target_: trainer.Trainer
  learning_rate: 1e-2
  num_steps: 300
