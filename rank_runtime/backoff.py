"""Waiting that asks less and less often, since Slurm's controller and the file servers are shared with a whole site."""

import time

_SHARE_OF_THE_WAIT = 1 / 20


class Backoff:
    """Pauses that grow with the time since the last `reset`. So they add a small share to any wait, however long."""

    def __init__(self, shortest_s: float, longest_s: float, share: float = _SHARE_OF_THE_WAIT) -> None:
        self._shortest_s, self._longest_s, self._share = shortest_s, longest_s, share
        self._quiet_since = time.monotonic()
        self._last_due = float("-inf")

    def reset(self) -> None:
        """Call when something has happened, and more may follow."""
        self._quiet_since = time.monotonic()

    @property
    def pause_s(self) -> float:
        quiet_s = time.monotonic() - self._quiet_since
        return min(max(self._shortest_s, self._share * quiet_s), self._longest_s)

    def sleep(self) -> None:
        time.sleep(self.pause_s)

    def is_due(self) -> bool:
        """For a loop that must not sleep: True once for each pause, beginning with the first call."""
        if time.monotonic() - self._last_due < self.pause_s:
            return False
        self._last_due = time.monotonic()
        return True
