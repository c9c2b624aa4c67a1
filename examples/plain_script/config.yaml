job:
  device_type: cpu
  scheduler: {mode: auto, ranks_per_node: 2}

script:
  file: examples/plain_script/train.py
  args: [--lr, 1e-1, --epochs, 30]
  resume_if: last.pt
  resume_args: [--resume]
