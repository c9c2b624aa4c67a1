name: debug
dump_dir: dumps
steps: 100_000
data:
  root: ???
  sources: {wiki.v1.2: 1.0}
eval: ${not.for.us}
