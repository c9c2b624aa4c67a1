"""The CUDA calls that Reprise makes from its background threads.

While a CUDA graph is captured in the default mode, no thread may wait for an event or pin memory: such a call
invalidates the capture. A thread can exempt itself, which is safe for work that is not part of the graph.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

_CAPTURE_MODE_RELAXED = 2
_REGISTER_PORTABLE = 1


@cache
def _exchange_capture_mode() -> Callable[[Any], int]:
    """Return the driver's function that sets a thread's capture mode. Torch does not expose it."""
    if torch.version.hip:
        return ctypes.CDLL("libamdhip64.so").hipThreadExchangeStreamCaptureMode
    return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode


@contextmanager
def _exempt_from_capture(device: torch.device) -> Iterator[None]:
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    _exchange_capture_mode()(ctypes.pointer(mode))
    try:
        with torch.cuda.device(device):  # A new thread would otherwise open a context on GPU 0.
            yield
    finally:
        _exchange_capture_mode()(ctypes.pointer(mode))


class _HostCopy:
    """An asynchronous copy of a GPU tensor into pinned host memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.has_been_read = False
        self._device = tensor.device
        self._memory = tensor.detach().to("cpu", non_blocking=True)
        self._has_arrived = torch.cuda.Event(blocking=True)
        self._has_arrived.record(torch.cuda.current_stream(self._device))

    def read(self) -> Any:
        if not self.has_been_read:
            with _exempt_from_capture(self._device):
                self._has_arrived.synchronize()
            self._values, self.has_been_read = self._memory.tolist(), True
        return self._values

    def free(self) -> None:
        del self._memory, self._has_arrived


# Freeing pinned memory records an event on the stream that used it, which may be capturing by then. So copies are
# freed only in `read_later`, which the training thread calls while it captures nothing.
_unfreed: deque[_HostCopy] = deque()
_unfreed_lock = threading.Lock()


def read_later(tensor: torch.Tensor) -> Callable[[], Any]:
    """Start copying a small tensor to the host, without waiting for the GPU.

    The returned function waits for the copy and returns its values. Any thread may call it.
    """
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A GPU value cannot be recorded while a CUDA graph is being captured, since it has none yet. "
            "Call rt.log after the graph's replay."
        )
    copy = _HostCopy(tensor)
    with _unfreed_lock:
        while _unfreed and _unfreed[0].has_been_read:
            _unfreed.popleft().free()
        _unfreed.append(copy)
    return copy.read


def pin(memory: torch.Tensor, device: torch.device) -> bool:
    """Pin existing host memory, and return whether that worked.

    Torch's own pinned allocations would be rounded up to a power of two.
    """
    with _exempt_from_capture(device):
        return not int(
            torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _REGISTER_PORTABLE)
        )


def unpin(memory: torch.Tensor, device: torch.device) -> None:
    with _exempt_from_capture(device):
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
