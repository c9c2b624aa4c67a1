"""The host buffers into which a checkpoint is copied, and the check that a node has room for them."""

import ctypes
import math
import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from rank_runtime.distributed import cuda
from rank_runtime.distributed.exchange import Exchange
from rank_runtime.distributed.process_group import node_name

_MAX_STAGING_FRACTION = 0.8
# For each version of cgroups: the controller's name, its mount, the limit's file, and the counters of the
# memory that cannot be reclaimed. The plain usage includes the page cache, and is always near the limit.
_CGROUPS = (
    ("", "", "memory.max", ("anon", "shmem")),
    ("memory", "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


@dataclass
class _Buffer:
    memory: torch.Tensor
    pinned_for: torch.device | None


class HostBuffers:
    """Host memory for each large tensor of the state, allocated in the background and reused by every save.

    Only the training thread may call the methods.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, _Buffer] = {}
        self._worker: threading.Thread | None = None
        # Memory that is unmapped while it is pinned would take the copies meant for the next at its address.
        weakref.finalize(self, _free_in, os.getpid(), self._buffers).atexit = False

    @property
    def are_in_use(self) -> bool:
        return self._worker is not None

    def bytes_missing(self, tensors: dict[str, torch.Tensor]) -> int:
        self.wait()
        return sum(tensor.nbytes for path, tensor in tensors.items() if not self._fits(path, tensor))

    def reserve(self, tensors: dict[str, torch.Tensor], paths_to_keep: set[str]) -> None:
        """Start allocating the buffers that `tensors` lack, and freeing those whose paths are gone."""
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
        """Return the buffer of `path`, viewed with the shape and memory format of `tensor`."""
        # Kernels are chosen by memory format, so a restored tensor must have the one that it had.
        strides = torch.empty_like(tensor, device="meta").stride()
        return self._buffers[path].memory.view(tensor.dtype).as_strided(tensor.shape, strides)

    def _fits(self, path: str, tensor: torch.Tensor) -> bool:
        return path in self._buffers and self._buffers[path].memory.nbytes == tensor.nbytes

    def _replace(self, stale: list[str], missing: dict[str, tuple[int, torch.device | None]]) -> None:
        _free({path: self._buffers.pop(path) for path in stale})
        with suppress(OSError):  # A save that finds buffers missing writes without them.
            for path, (num_bytes, gpu) in missing.items():
                memory = _allocate(num_bytes)
                # If pinning fails, the copy is slower and no less correct.
                self._buffers[path] = _Buffer(memory, gpu if gpu and cuda.pin(memory, gpu) else None)


def _free_in(pid: int, buffers: dict[str, _Buffer]) -> None:
    _free(buffers if os.getpid() == pid else {})


def _free(buffers: dict[str, _Buffer]) -> None:
    for each in buffers.values():
        if each.pinned_for:
            cuda.unpin(each.memory, each.pinned_for)


def _allocate(num_bytes: int) -> torch.Tensor:
    mapping = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    # A DataLoader worker that is forked later would otherwise get a copy of all pinned pages.
    mapping.madvise(mmap.MADV_DONTFORK)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    # The first touch of a page costs more than a copy into it, so it is done here, in the background.
    ctypes.memset(memory.data_ptr(), 0, num_bytes)
    return memory


@dataclass(frozen=True)
class MemoryShortfall:
    """A node that has too little free memory for its ranks' buffers."""

    node: str
    needed_bytes: int
    free_bytes: int


def find_shortfall(needed_bytes: int, exchange: Exchange) -> MemoryShortfall | None:
    """Return the shortfall of this rank's node, or None if the buffers of all its ranks fit. All ranks call it.

    It errs on the safe side, since a rank that allocates too much gets killed.
    """
    node = node_name()
    usage = psutil.Process().memory_info()
    free = min([psutil.virtual_memory().available, *free_in_cgroups()]) if needed_bytes else math.inf
    everyone = exchange.gather([node, needed_bytes, usage.rss - usage.shared, free])
    _, needs, usages, frees = zip(*(each for each in everyone if each[0] == node), strict=True)
    # Some sites enforce a job's memory request by polling, with no cgroup. If the ranks already use more than
    # the request, it is evidently not enforced.
    left_of_request = (int(os.environ.get("SLURM_MEM_PER_NODE") or 0) << 20) - sum(usages)
    free = max(0, min(*frees, left_of_request if left_of_request > 0 else math.inf))
    return MemoryShortfall(node, sum(needs), int(free)) if sum(needs) > _MAX_STAGING_FRACTION * free else None


def free_in_cgroups(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """Yield the bytes that are left under each memory limit, from the rank's own cgroup up to the root.

    Slurm sets its limit on the job's cgroup, some levels above the rank's.
    """
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = dict(line.split(":", 2)[1:] for line in lines)
    for controller, mount, limit_file, counters in _CGROUPS:
        own = Path(groups.get(controller, "/").lstrip("/"))
        for folder in (root / mount / group for group in (own, *own.parents)):
            with suppress(OSError, ValueError, KeyError):  # The group is missing, or its limit is "max".
                usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit_file).read_text()) - sum(int(usage[name]) for name in counters)
