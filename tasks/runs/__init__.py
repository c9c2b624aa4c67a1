"""Making run folders. `plan.py` says what a run is made of, and `create.py` makes it.

The plans come from `launch`, `rerun`, `fork`, `reduction` and `continuation`, and from `bisection.trials`.
"""
