"""Checking metrics, and writing rows of them without making the step wait."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rank_runtime.record.files import write_atomically
from rank_runtime.record.notes import save_notes
from rank_runtime.record.rows import (
    OBSERVED,
    Row,
    current_rows,
    decode_row,
    encode_row,
    has_own_step,
    position,
    read_rows,
    storable_number,
)
from rank_runtime.secrets import redact

NOT_FINITE = frozenset({"nan", "inf", "-inf"})
"""The strings that stand for these numbers in a row, since JSON cannot hold them."""
_PLAIN = (float, int, str, type(None))


_FLUSH_EVERY_S = 1.0


def checked_metric(name: str, value: Any) -> Any:
    """Return `value` as a row stores it, or raise TypeError. A GPU tensor stays one, since reading it would wait."""
    plain = value
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        # As for `float(value)`, all ranks must log a value that they have yet to sum.
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        if value.is_cuda and not value.is_complex():
            return value.detach().reshape(()).clone()  # A CUDA graph's next replay writes over its outputs.
        plain = value.item()
    elif isinstance(value, np.generic | np.ndarray) and value.size == 1:
        plain = value.item()
    if isinstance(plain, _PLAIN):
        return redact(plain) if isinstance(plain, str) else storable_number(plain)
    found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
    raise TypeError(f"rt.log({name}=...) takes a number, text or a one-element tensor, but got {found}")


class RowWriter:
    """Appends rows to a file from a background thread. A step appears once, however often it has run."""

    def __init__(
        self,
        path: Path,
        on_flush: Callable[[list[Row]], None] | None = None,
        before_writing: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_flush` gets the rows of each flush, and `before_writing` is called before each append."""
        self._before_writing = before_writing
        self._path = path
        self._on_flush = on_flush
        self._waiting: list[Row | Callable[[], Row]] = []
        self._unwritten = b""
        self._lock = threading.Lock()
        self._size = 0
        self._has_earlier_rows = path.exists()
        # Rows without a step come from the code around the loop, which runs again in every attempt.
        self._drop(lambda row: row["step"] is None, b'"step":null')
        threading.Thread(target=self._flush_periodically, name="reprise-rows", daemon=True).start()

    def loop_begins_at(self, step: int, num_steps_to_return: int = 0) -> list[Row]:
        """Drop the rows from `step` on, which will be written again, and return those of the first few steps."""

        def is_in_loop(row: Row) -> bool:
            return not has_own_step(row) and position(row) is not None

        dropped = self._drop(
            lambda row: is_in_loop(row) and (position(row) or 0) >= step,
            # The loop's rows are in order, so the time of a resume need not grow with their number.
            is_before=lambda row: is_in_loop(row) and OBSERVED not in row and (position(row) or 0) < step,
        )
        return [row for row in dropped if (position(row) or 0) < step + num_steps_to_return]

    def drop(self, is_unwanted: Callable[[Row], bool], containing: bytes = b"") -> None:
        """Remove rows from the file, whichever attempt has added them. Only lines `containing` those bytes are read."""
        self.flush()
        self._has_earlier_rows = self._path.exists()
        self._drop(is_unwanted, containing)

    def add(self, row: Row | Callable[[], Row]) -> None:
        """Queue a row, or a function that returns one. The function is called at the flush, and may wait for a GPU."""
        self._waiting.append(row)

    def flush(self) -> None:
        with self._lock:
            rows = [row() if callable(row) else row for row in self._waiting[:]]
            del self._waiting[: len(rows)]
            self._unwritten += b"".join(map(encode_row, rows))
            if self._on_flush:
                self._on_flush(rows)
            if self._unwritten:
                self._append()

    def close(self) -> None:
        """Flush, and drop the rows that a later attempt has replaced. Call it when the attempt has succeeded."""
        self.flush()
        if self._has_earlier_rows and any(map(has_own_step, read_rows(self._path, b'"attempt"'))):
            with self._lock:
                self._replace(b"".join(map(encode_row, current_rows(self._path))))

    def _drop(
        self,
        is_unwanted: Callable[[Row], bool],
        containing: bytes = b"",
        is_before: Callable[[Row], bool] = lambda _row: False,
    ) -> list[Row]:
        """Search from the end, up to the first row that `is_before` all unwanted ones. Return those, in order."""
        if not self._has_earlier_rows:
            return []
        with self._lock:
            data, kept, dropped = self._path.read_bytes(), [], []
            start = end = data.rfind(b"\n") + 1
            while start and (found := data.rfind(containing, 0, start - 1)) >= 0:
                start, stop = data.rfind(b"\n", 0, found) + 1, data.index(b"\n", found) + 1
                if is_before(row := decode_row(data[start:stop], self._path)):
                    break
                if is_unwanted(row):
                    kept.append(data[stop:end])
                    dropped.append(row)
                    end = start
            self._replace(b"".join([data[:end], *reversed(kept)]))
        return dropped[::-1]

    def _replace(self, kept: bytes) -> None:
        if len(kept) != self._path.stat().st_size:
            write_atomically(self._path, kept)
        self._size = len(kept)

    def _append(self) -> None:
        self._before_writing()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(self._size)  # This overwrites any partial row that a full disk has left.
            file.write(self._unwritten)
        self._size += len(self._unwritten)
        self._unwritten = b""

    def _flush_periodically(self) -> None:
        while True:
            time.sleep(_FLUSH_EVERY_S)
            # The rows stay queued, so a lasting error is raised when the training thread flushes.
            with suppress(OSError, RuntimeError):
                self.flush()
            save_notes()
