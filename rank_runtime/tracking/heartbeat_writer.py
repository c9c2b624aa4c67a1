"""Keeping a rank's heartbeat file current."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rank_runtime.record.heartbeat import Heartbeat


class HeartbeatWriter:
    def __init__(self, path: Path | None) -> None:
        self.heartbeat = Heartbeat(pid=os.getpid())
        self._file = None if path is None else os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        self._count: Callable[[], int] | None = None
        self.write()

    def beat(self, *, is_watched: bool = True) -> None:
        self.heartbeat.num_beats += 1
        self.heartbeat.is_watched = is_watched
        self.write()

    def beat_at_step(self, step: int) -> None:
        heartbeat = self.heartbeat
        heartbeat.step, heartbeat.step_began_at, heartbeat.is_watched = step, time.time(), True
        heartbeat.num_beats += 1
        self._overwrite(heartbeat.encode_head())

    def write(self) -> None:
        self._overwrite(self.heartbeat.encode())

    def _overwrite(self, start: bytes) -> None:
        if self._file is not None:
            try:  # noqa: SIM105  # `suppress` would cost as much as the write.
                os.pwrite(self._file, start, 0)
            except OSError:
                pass

    def count_collectives(self, group: object) -> None:
        """In a stall, the rank that has entered the fewest is the one that the others wait for."""
        # Torch has no public name for this. Without it, a stall is placed by step alone.
        self._count = getattr(group, "_get_sequence_number_for_group", None)

        def count_periodically() -> None:
            while self._count:
                self.heartbeat.num_collectives = self.num_collectives()
                self.write()
                time.sleep(0.5)

        threading.Thread(target=count_periodically, name="reprise-heartbeat", daemon=True).start()

    def num_collectives(self) -> int:
        with suppress(RuntimeError):
            return self._count() if self._count else 0
        return 0

    def record_lag(self, mine: int, furthest: int) -> None:
        self.heartbeat.num_looks += 1
        self.heartbeat.num_looks_behind += mine < furthest
