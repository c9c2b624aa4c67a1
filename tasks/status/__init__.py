"""Read-only views of a run folder, for the terminal and for Prefect."""
