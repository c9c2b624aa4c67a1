"""Freezing the user's code into the run folder."""
