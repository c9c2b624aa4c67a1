"""Finding what makes one run differ from another, by training mixtures of the two. Start at `causes.py`."""
