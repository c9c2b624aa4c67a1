"""Judging a finished run against the baseline of its job."""
