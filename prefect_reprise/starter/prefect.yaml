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
    description: Trains the latest nightly run again, and fails unless it comes out the same.
    entrypoint: prefect_reprise.reproduce
    parameters:
      config: train.yaml
    schedules:
      - cron: "0 4 * * *"
      # To see an upgrade's effect, also replay the start of the baseline in today's environment:
      # - cron: "0 5 * * 1"
      #   parameters: {baseline: true, steps: 50}
    work_pool:
      name: reprise

  - name: nightly
    description: Finds the cause of the latest regression. It has no schedule.
    entrypoint: prefect_reprise.bisect
    parameters:
      config: train.yaml
    work_pool:
      name: reprise
