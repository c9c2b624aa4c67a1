job:
  project: demo
  scheduler: {mode: auto, max_parallel: 1}

runner:
  _target_: examples.language_model.train.Trainer
  model: {context: 32, width: 64, num_layers: 1, dropout: 0.1}
  learning_rates: [6e-3]
  num_steps: 40
  batch_size: 16
