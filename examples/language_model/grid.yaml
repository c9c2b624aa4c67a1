# reprise run examples/language_model/small.yaml --array examples/language_model/grid.yaml
grid:
  - - {tags: [narrow], config: {runner.model.width: 32}}
    - {tags: [wide], config: {runner.model.width: 64}}
  - - {tags: [plain], config: {runner.model.dropout: 0.0}}
    - {tags: [dropout], config: {runner.model.dropout: 0.2}}
