"""The one door to Slurm's commands."""
