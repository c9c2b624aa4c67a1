"""Reading log files that are still being written."""

import math
import os
from pathlib import Path

_BLOCK_BYTES = 1 << 20
_MAX_LINE_BYTES = 16 << 20


def tail(path: Path, num_lines: int = 15, *, start: int = 0) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(start, path.stat().st_size - 16_384))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-num_lines:])
    except OSError:
        return ""


class LogFollower:
    """Returns the lines that have been added to a log since the last call, as `tail -f` does."""

    def __init__(self, path: Path, max_bytes: float = math.inf) -> None:
        """If more than `max_bytes` are new, the older ones are skipped."""
        self._max_bytes = max_bytes
        self._path = path
        self._offset = 0

    def new_lines(self, *, is_finished: bool = False) -> list[str]:
        """Return the next lines, about a megabyte at most. Call it until it returns none."""
        try:
            # Opened anew each time, because that is when NFS looks for new data.
            with self._path.open("rb") as file:
                self._offset = int(max(self._offset, file.seek(0, os.SEEK_END) - self._max_bytes))
                file.seek(self._offset)
                data = file.read(_BLOCK_BYTES) + file.readline(_MAX_LINE_BYTES)
        except FileNotFoundError:
            return []
        is_cut = len(data) >= _BLOCK_BYTES + _MAX_LINE_BYTES
        if is_cut or not is_finished:
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1] or (data if is_cut else b"")
        self._offset += len(data)
        return data.decode(errors="replace").splitlines()
