array:
  - {tags: [default]}
  - {tags: [no-search], config: {runner.options.find_unused_parameters: false}}
  - {tags: [static], config: {runner.options.static_graph: true}}
