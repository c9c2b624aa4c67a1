"""The schema of a config, and how the configs of elements and ranks differ."""
