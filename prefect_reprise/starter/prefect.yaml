# `reprise up` deploys these. Paths are relative to the folder in which it is run.
deployments:
  - name: nightly
    description: Trains train.yaml, on Slurm where there is one.
    entrypoint: prefect_reprise.train
    parameters:
      config: train.yaml
    schedules:
      - cron: "0 2 * * *"
    work_pool:
      name: reprise

  - name: nightly
    description: Trains the latest successful run again, and fails unless it comes out the same.
    entrypoint: prefect_reprise.reproduce
    parameters:
      config: train.yaml
    schedules:
      - cron: "0 4 * * *"
    work_pool:
      name: reprise
