job:
  device_type: cpu
  metrics: {test_error: min}
  scheduler:
    mode: auto
    evaluator: {slurm: {time: 10}}

script:
  file: examples/plain_loop/train.py

evaluator:
  every_steps: 16
  script:
    file: examples/plain_loop/evaluate.py
    args: ["${job.metadata.checkpoint_path}"]
