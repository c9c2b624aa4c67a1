"""The schedules of a prefect.yaml, kept by a small Slurm job that queues its successor, with no daemon anywhere."""
