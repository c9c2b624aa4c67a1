"""What a run has written: the journals of its writes, and which of its files belong to its record."""
