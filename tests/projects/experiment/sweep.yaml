grid:
  - - {tags: [small]}
    - {tags: [big], config_files: [configs/big.yaml]}
  - - {tags: [first], config: {agent: {size: 3}}}
    - {tags: [second]}
