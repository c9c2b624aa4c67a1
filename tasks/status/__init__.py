"""Views of the run folder, for the terminal and for Prefect."""
