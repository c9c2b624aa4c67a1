"""Comparing two runs: whether they are the same, where they first differ, and what changed. Start with `compare.py`."""
