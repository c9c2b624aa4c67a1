job:
  device_type: cpu
  scheduler: {mode: auto, ranks_per_node: 2}

script:
  file: examples/lightning_script/train.py
  args: [--epochs, 12]
  resume_if: checkpoints/last.ckpt
  resume_args: [--resume, checkpoints/last.ckpt]
