"""The supervisor: one small process per allocation that claims elements, runs their ranks and records the outcome.

Start with `supervisor.py`, whose docstring follows one run and one preemption through the other modules.
"""
