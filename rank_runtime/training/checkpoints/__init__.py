"""Exact checkpoints of what `rt.track` names."""
