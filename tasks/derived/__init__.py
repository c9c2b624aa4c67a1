"""Runs that start from what a parent has left: forks from its checkpoints, and reductions from its results."""
