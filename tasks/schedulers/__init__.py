"""Where a run's supervisors start, and keeping enough of them alive.

Start at `scheduler.py`, then `dispatcher.py`. `slurm.scheduler_of` picks a run's scheduler.
"""
