"""Public training scripts, unedited, under `python` and under Reprise with a preemption and a kill."""
