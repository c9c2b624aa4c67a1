"""A rank's process. `main` runs `start_up`, which calls the user's code through `runner` or `script`."""
