"""Exact checkpoints of the objects given to `rt.track`. Start at `manager`, which uses the other modules."""
