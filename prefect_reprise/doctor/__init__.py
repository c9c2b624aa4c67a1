"""Finding, before the wait in the queue, what would fail after it."""
