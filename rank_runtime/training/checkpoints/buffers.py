"""The host memory into which checkpoints are copied. It is made in the background, and used again and again."""

import ctypes
import mmap
import threading
from contextlib import suppress
from dataclasses import dataclass

import torch

from rank_runtime.training import cuda


@dataclass
class _Buffer:
    memory: torch.Tensor
    pinned_for: torch.device | None


class HostBuffers:
    """One buffer for each path in the state. Only the training thread calls the methods."""

    def __init__(self) -> None:
        self._buffers: dict[str, _Buffer] = {}
        self._worker: threading.Thread | None = None

    @property
    def are_in_use(self) -> bool:
        return self._worker is not None

    def bytes_missing(self, tensors: dict[str, torch.Tensor]) -> int:
        self.wait()
        return sum(tensor.nbytes for path, tensor in tensors.items() if not self._fits(path, tensor))

    def reserve(self, tensors: dict[str, torch.Tensor], paths_to_keep: set[str]) -> None:
        """Start to make the buffers that `tensors` lack, and to free those of paths that are gone."""
        self.wait()
        missing = {
            path: (tensor.nbytes, tensor.device if tensor.is_cuda else None)
            for path, tensor in tensors.items()
            if not self._fits(path, tensor)
        }
        stale = [path for path in self._buffers if path in missing or path not in paths_to_keep]
        self._worker = threading.Thread(
            target=self._replace, args=(stale, missing), name="reprise-buffers", daemon=True
        )
        self._worker.start()

    def wait(self) -> None:
        if self._worker:
            self._worker.join()

    def like(self, path: str, tensor: torch.Tensor) -> torch.Tensor:
        """The buffer of `path`, with the shape and memory format of `tensor`."""
        # Kernels are chosen by memory format, so a restored tensor must have the one that it had.
        strides = torch.empty_like(tensor, device="meta").stride()
        return self._buffers[path].memory.view(tensor.dtype).as_strided(tensor.shape, strides)

    def _fits(self, path: str, tensor: torch.Tensor) -> bool:
        return path in self._buffers and self._buffers[path].memory.nbytes == tensor.nbytes

    def _replace(self, stale: list[str], missing: dict[str, tuple[int, torch.device | None]]) -> None:
        for path in stale:
            if gpu := self._buffers[path].pinned_for:
                cuda.unpin(self._buffers[path].memory, gpu)
            del self._buffers[path]
        with suppress(OSError):  # The save finds buffers missing, and does without.
            for path, (num_bytes, gpu) in missing.items():
                memory = _allocate(num_bytes)
                # If pinning fails, the copy is slower and no less correct.
                self._buffers[path] = _Buffer(memory, gpu if gpu and cuda.pin(memory, gpu) else None)


def _allocate(num_bytes: int) -> torch.Tensor:
    mapping = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    # A DataLoader worker that is forked later would otherwise get a copy of all pinned pages.
    mapping.madvise(mmap.MADV_DONTFORK)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    ctypes.memset(
        memory.data_ptr(), 0, num_bytes
    )  # The first touch of a page costs more than a copy into it.
    return memory
