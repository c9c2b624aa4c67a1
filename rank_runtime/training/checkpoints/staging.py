"""The copy for which training stalls. Everything after it happens in the background."""

from dataclasses import dataclass, field
from typing import Any

import torch

from rank_runtime.training.checkpoints import sharded
from rank_runtime.training.checkpoints.trees import map_leaves, storable


@dataclass
class Staged:
    state: Any = None
    sharded: dict[str, Any] = field(default_factory=dict)


class Stage:
    """Keeps its buffers, since touching fresh memory costs more than the copy does."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[str, torch.Tensor] = {}

    def copy(self, state: Any) -> Staged:
        """The result is valid until the next call."""
        staged = Staged()
        earlier, self._buffers = self._buffers, {}

        def copy_leaf(path: str, leaf: Any) -> Any:
            if sharded.is_sharded(leaf):
                staged.sharded[path] = leaf.detach().to("cpu", copy=True)
                return sharded.marker(leaf)
            if not isinstance(leaf, torch.Tensor):
                return storable(path, leaf)
            if leaf.layout != torch.strided or leaf.is_quantized or path in self._buffers:
                return leaf.detach().to("cpu", copy=True)
            buffer = earlier.get(path)
            if buffer is None or (buffer.shape, buffer.dtype) != (leaf.shape, leaf.dtype):
                buffer = torch.empty_like(leaf, device="cpu", pin_memory=leaf.is_cuda, requires_grad=False)
            self._buffers[path] = buffer.copy_(leaf.detach(), non_blocking=True)
            return buffer

        staged.state = map_leaves(copy_leaf, state)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return staged
