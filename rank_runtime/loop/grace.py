"""Whether a step and a save fit between Slurm's signal and its kill. A run for which they do not saves more often."""

import math
import os
import threading
import time
from collections.abc import Callable

from rank_runtime.slurm import cluster

_MARGIN = 1.25
_MAX_STALLED_SHARE = 0.05
_SHORTEST_GRACE_S = 2
"""Slurm is asked only by a run that needs longer than this."""
_SLOW_DISK_BYTES_PER_S = 100e6


class Grace:
    """Rank 0 keeps it, since its wish to save counts for all."""

    def __init__(self, signal_lead_s: float, warn: Callable[[str], None]) -> None:
        self._signal_lead_s, self._warn = signal_lead_s, warn
        self._grace_s: float | None = None
        self._asking: threading.Thread | None = None
        self._step_began_at, self._steps_s = math.inf, (0.0, 0.0)
        self._has_warned = False

    def note_boundary(self, stalled_s: float) -> None:
        """`stalled_s` is how long all checkpoints have held up the loop."""
        now = time.monotonic() - stalled_s
        self._step_began_at, self._steps_s = now, (self._steps_s[1], max(0, now - self._step_began_at))

    def interval_s(self, last_save: tuple[float, float] | None, num_bytes: int) -> float:
        """Return the longest time between two saves. `last_save` has the stall, and the time to the commit."""
        step_s = min(self._steps_s)  # A single long one has compiled, or has validated.
        stall_s, save_s = last_save or (0, num_bytes / _SLOW_DISK_BYTES_PER_S)
        needed_s = _MARGIN * (step_s + save_s)
        if needed_s > _SHORTEST_GRACE_S and not self._asking and "SLURM_JOB_ID" in os.environ:
            self._asking = threading.Thread(target=self._ask, name="reprise-grace", daemon=True)
            self._asking.start()
            self._asking.join(1)
        if self._grace_s is None or needed_s <= self._grace_s:
            return math.inf
        if not last_save:  # One save shows how long they take.
            return max(step_s, save_s) / 2
        interval_s = max(save_s, stall_s / _MAX_STALLED_SHARE)
        if not self._has_warned:
            self._has_warned = True
            often = f"every {interval_s:.0f} s" if interval_s > step_s else "after each step"
            self._warn(
                f"a step takes {step_s:.1f} s and a save {save_s:.1f} s, which may not fit into the "
                f"{self._grace_s:.0f} s of grace between Slurm's signal and its kill. So it saves more often: {often}."
            )
        return interval_s

    def _ask(self) -> None:
        self._grace_s = min(cluster.grace_s(os.environ.get("SLURM_JOB_PARTITION", "")), self._signal_lead_s)
