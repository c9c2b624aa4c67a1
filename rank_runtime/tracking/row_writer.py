"""Writing a rank's rows off the training thread, so that each step stands once however often it was run."""

import math
import os
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from rank_runtime.record.files import write_atomically
from rank_runtime.record.rows import Row, encode_row, read_rows

_FLUSH_EVERY_S = 1.0


class RowWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._waiting: deque[Row] = deque()
        self._unwritten = b""
        self._lock = threading.Lock()
        self._first_step: float | None = None
        self._size: int | None = None
        """Of the file, once the rows that this attempt repeats are gone from it."""
        threading.Thread(target=self._keep_flushing, name="reprise-rows", daemon=True).start()

    def begin_at(self, step: float) -> None:
        """This attempt goes on from `step`. Only the first call counts."""
        if self._first_step is None:
            self._first_step = step

    def add(self, row: Row) -> None:
        """Its values may be tensors, which are read later."""
        self._waiting.append(row)

    def flush(self) -> None:
        with self._lock:
            if self._first_step is None and self._size is None and self._path.exists():
                return  # Which of the earlier rows stay is not known yet.
            rows = [self._waiting.popleft() for _ in range(len(self._waiting))]
            self._unwritten += b"".join(encode_row(_plain(row)) for row in rows)
            if self._size is None:
                self._drop_repeated_rows()
            if self._unwritten:
                self._append()

    def close(self) -> None:
        """At the end of an attempt that succeeded."""
        self.begin_at(math.inf)
        self.flush()

    def _drop_repeated_rows(self) -> None:
        # Rows without a step come from outside the loop, which every attempt runs again.
        kept = b"".join(
            encode_row(row)
            for row in read_rows(self._path)
            if row["step"] is not None and row["step"] < (self._first_step or 0)
        )
        if self._path.exists():
            write_atomically(self._path, kept)
        self._size = len(kept)

    def _append(self) -> None:
        assert self._size is not None
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(self._size)  # Over whatever a write that hit a full disk left.
            file.write(self._unwritten)
        self._size += len(self._unwritten)
        self._unwritten = b""

    def _keep_flushing(self) -> None:
        while True:
            time.sleep(_FLUSH_EVERY_S)
            with suppress(OSError):
                self.flush()


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, torch.Tensor):
        value = value.item()
    # JSON has no spelling for these; float() reads the words back.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
