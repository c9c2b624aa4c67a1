"""Recording the Python environment of a run, and building it again."""
