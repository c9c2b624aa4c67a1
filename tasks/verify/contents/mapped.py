"""Files as memory maps, which are read a piece at a time."""

import io
import mmap
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

_PIECE_BYTES = 4 << 20
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_num_bytes_read = 0


def map_file(file: IO[bytes]) -> memoryview:
    if not file.seek(0, io.SEEK_END):
        return memoryview(b"")
    _maps.add(mapped := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return memoryview(mapped)


def unpacked(stream: IO[bytes]) -> memoryview:
    """Map what a stream gives, by way of a temporary file."""
    if len(start := stream.read(_PIECE_BYTES)) < _PIECE_BYTES:
        return memoryview(start)
    with tempfile.TemporaryFile() as file:
        file.write(start)
        shutil.copyfileobj(stream, file)
        return map_file(file)


def _after_reading(num_bytes: int) -> None:
    """The pages that have been read count as the process's memory, until it gives them back."""
    global _num_bytes_read
    if (_num_bytes_read := _num_bytes_read + num_bytes) >= _PIECE_BYTES:
        _num_bytes_read = 0
        for each in _maps:
            each.madvise(mmap.MADV_DONTNEED)


def pieces_of_array(array: np.ndarray) -> Iterator[np.ndarray]:
    flat, length = array.reshape(-1) if array.flags.c_contiguous else array.flat, _PIECE_BYTES // 8
    for start in range(0, array.size, length):
        yield (piece := flat[start : start + length])
        _after_reading(piece.nbytes)


def pieces_of_text(data: memoryview) -> Iterator[bytes]:
    """They end with a line where they can, so that a path or a secret lies in one piece."""
    with reader(data) as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece + file.readline(_PIECE_BYTES)


def reader(data: memoryview) -> IO[bytes]:
    """Unlike `io.BytesIO`, it makes no copy."""
    return io.BufferedReader(_View(data))


class _View(io.RawIOBase):
    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._data))[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = len(piece := self._data[self._position : self._position + len(buffer)])
        buffer[:count], self._position = piece, self._position + count
        _after_reading(count)
        return count
