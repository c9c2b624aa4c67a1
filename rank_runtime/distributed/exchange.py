"""Collectives that carry JSON between ranks.

Torch's own object collectives are not used, since they would unpickle whatever an open port receives.
"""

import json
from collections import deque
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

OWN_GROUP = "reprise"
"""The description of the groups that are not the user's."""
_CPU = torch.device("cpu")
# The supervisor detects stalls. These collectives must not time out, since a peer may spend hours in one step.
_NO_TIMEOUT = timedelta(days=365)


class Exchange:
    """Broadcasts and gathers JSON values over one process group.

    Every rank must make the same calls in the same order, from one thread at a time. A framework that trains in one
    process makes no group, and would behave otherwise if it found one, so an exchange also works without.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, device: torch.device = _CPU) -> None:
        self.group = group
        self._device = device
        self._is_alone = group is None and not _has_peers()
        self.rank = 0 if self._is_alone else dist.get_rank(group)
        self.world_size = 1 if self._is_alone else dist.get_world_size(group)
        self._recent_handles: deque[dist.Work] = deque(maxlen=2)  # A method runs at most two collectives.

    @classmethod
    def on_new_group(cls) -> Self:
        """Return an exchange on a new gloo group, which cannot mix with the user's collectives. All ranks call it."""
        return cls(
            dist.new_group(backend="gloo", timeout=_NO_TIMEOUT, group_desc=OWN_GROUP)
            if _has_peers()
            else None
        )

    def broadcast(self, value: Any) -> Any:
        """Return rank 0's `value` on every rank."""
        if self._is_alone:
            return json.loads(json.dumps(value))
        payload = self._encode(value if self.rank == 0 else None)
        size = torch.tensor([len(payload)], device=self._device)
        self._wait(dist.broadcast(size, 0, self.group, async_op=True))
        if self.rank != 0:
            payload = payload.new_empty(int(size))
        self._wait(dist.broadcast(payload, 0, self.group, async_op=True))
        return _decode(payload)

    def gather(self, value: Any) -> list[Any]:
        """Return the list of all ranks' values on every rank."""
        if self._is_alone:
            return [self.broadcast(value)]
        payload = self._encode(value)
        (longest,) = self.all_reduce_max(len(payload))
        padded = torch.nn.functional.pad(payload, (0, longest - len(payload)), value=ord(" "))
        payloads = [torch.empty_like(padded) for _ in range(self.world_size)]
        self._wait(dist.all_gather(payloads, padded, self.group, async_op=True))
        return [_decode(each) for each in payloads]

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """Return the maximum of each number over all ranks."""
        tensor = torch.tensor(numbers, dtype=torch.int64, device=self._device)
        if not self._is_alone:
            self._wait(dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group, async_op=True))
        return tensor.tolist()

    def _wait(self, handle: dist.Work) -> None:
        # Unless we keep the handle, gloo's own thread frees the tensors, and takes the GIL to do so.
        # If Python has begun to shut down by then, that aborts a rank which has already finished.
        self._recent_handles.append(handle)
        handle.wait()

    def _encode(self, value: Any) -> torch.Tensor:
        return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(self._device)


def _has_peers() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def _decode(payload: torch.Tensor) -> Any:
    return json.loads(payload.cpu().numpy().tobytes())


def check_same_run(exchange: Exchange, run_id: str, config_digest: str) -> None:
    """Raise unless this rank has rank 0's run id and config. All ranks call it."""
    mine = {"run id": run_id, "config digest": config_digest}
    for name, theirs in exchange.broadcast(mine).items():
        if theirs != mine[name]:
            raise RuntimeError(
                f"rank {exchange.rank} has {name} {mine[name]}, but rank 0 has {theirs}. "
                "Every node must see the same run folder."
            )
