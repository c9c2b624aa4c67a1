job:
  store: {url: "s3://records/released"}

script:
  file: script.py
  args: [--count, 5]
