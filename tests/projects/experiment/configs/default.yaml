call: train
uses_mpi: false
template: ${left.alone}
agent:
  _target_: not.for.hydra
  size: 1
  layers: [1, 2, 3]
  env:
    mpi_split: [{name: a}, {name: b}, {name: c}]
