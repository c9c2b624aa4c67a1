"""The state that a training can reach, found by one walk of its objects and restored in place."""
