"""The one training loop, which `rt` and the frameworks share. Start at `rank.py`, then `loop.py`."""
