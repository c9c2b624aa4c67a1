defaults:
  - optimizer: sgd
  - _self_

seed: 0
lr: 0.05
epochs: 4
num_steps: ${times:${epochs},10}
