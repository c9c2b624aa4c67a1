"""The code that runs inside a rank, around the user's own.

Start at `main`, the entry point. It runs `start_up`, which calls the user's code through `runner` or `script`.
That code calls `api` (`rt`), which works on the process's `Rank` and its `Loop`.
"""
