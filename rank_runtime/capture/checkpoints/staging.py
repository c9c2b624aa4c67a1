"""The staging of a rank's state: its copy to host memory, from which a checkpoint is written in the background."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from rank_runtime.capture.checkpoints.memory import HostBuffers
from rank_runtime.capture.tensor_access import identity
from rank_runtime.capture.trees import MARK, leaves, map_leaves, storable

_SMALLEST_BUFFER_BYTES = 64 << 10


class RankPart:
    """The part of a checkpoint that this rank writes. It refers to the live tensors, and makes snapshots of them."""

    def __init__(self, state: Any) -> None:
        self._state = state
        found = leaves(state)
        self.paths = set(found)
        written = {path: leaf.detach() for path, leaf in found.items() if isinstance(leaf, torch.Tensor)}
        self._plain = {path: tensor for path, tensor in written.items() if is_plain(tensor)}
        self._first_paths: dict[Hashable, str] = {}  # Tied weights have several paths.
        for path, tensor in self._plain.items():
            self._first_paths.setdefault(identity(tensor), path)
        distinct = ((path, self._plain[path]) for path in self._first_paths.values())
        self.large = {path: tensor for path, tensor in distinct if tensor.nbytes >= _SMALLEST_BUFFER_BYTES}
        """The tensors that need a buffer to be staged."""
        arrays = (leaf.nbytes for leaf in found.values() if isinstance(leaf, np.ndarray))
        self.array_bytes = sum(size for size in arrays if size >= _SMALLEST_BUFFER_BYTES)
        """The size of the large NumPy arrays, which get no buffer and are copied to fresh memory at each save."""

    def stage(self, buffers: HostBuffers) -> Any:
        """Copy the state to the host while training waits. The snapshot is valid until the buffers are next used."""
        copies = {
            path: buffers.like(path, tensor).copy_(tensor, non_blocking=True)
            for path, tensor in self.large.items()
        }

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            path = self._first_paths.get(identity(tensor)) if is_plain(tensor) else None
            return copies[path] if path in copies else tensor.to("cpu", copy=True)

        snapshot = self._snapshot(copy, is_staged=True)
        for gpu in {tensor.device for tensor in self.large.values() if tensor.is_cuda}:
            torch.cuda.current_stream(gpu).synchronize()
        return snapshot

    def in_place(self) -> Any:
        """Return a snapshot that refers to the live tensors, to be written before training goes on.

        `torch.save` writes whole storages, so views of a much larger storage are copied.
        """
        views = defaultdict(list)
        for path in self._first_paths.values():
            views[self._plain[path].untyped_storage().data_ptr()].append(self._plain[path])
        can_stay = {address for address, tensors in views.items() if _fill_their_storage(tensors)}

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            stays = is_plain(tensor) and tensor.untyped_storage().data_ptr() in can_stay
            return tensor if stays else tensor.to("cpu", copy=True)

        return self._snapshot(keep, is_staged=False)

    def _snapshot(self, take: Callable[[torch.Tensor], torch.Tensor], *, is_staged: bool) -> Any:
        storages = {tensor.untyped_storage().data_ptr() for tensor in self._plain.values()}

        def take_leaf(path: str, leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return take(leaf.detach())
            if isinstance(leaf, np.ndarray):  # `torch.save` refuses an array and a tensor on the same memory.
                return storable(path, leaf, shares_memory=not is_staged and leaf.ctypes.data not in storages)
            return leaf if isinstance(leaf, dict) and MARK in leaf else storable(path, leaf)

        return map_leaves(take_leaf, self._state)


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_quantized


def _fill_their_storage(views: list[torch.Tensor]) -> bool:
    has_one_dtype = len({view.dtype for view in views}) == 1  # `torch.save` refuses mixed ones.
    return has_one_dtype and 2 * sum(view.nbytes for view in views) >= views[0].untyped_storage().nbytes()
