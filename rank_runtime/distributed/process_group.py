"""The rank's device, and the process groups that connect it to the other ranks."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Self

import psutil
import torch
import torch.distributed as dist

from rank_runtime.errors import BadInput
from rank_runtime.slurm.cluster import address_facing, is_loopback
from rank_runtime.supervisor.bad_nodes import NO_USABLE_GPU


@dataclass(frozen=True)
class Placement:
    """A rank's position in the job and on its node, from the variables that torchrun also sets."""

    rank: int
    local_rank: int
    world_size: int

    @classmethod
    def from_environment(cls) -> Self:
        env = os.environ
        return cls(int(env.get("RANK", 0)), int(env.get("LOCAL_RANK", 0)), int(env.get("WORLD_SIZE", 1)))


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def device_index(local_rank: int, num_visible: int) -> int:
    """Return the index of this rank's GPU. A rank sees all its node's GPUs or, if Slurm binds them, only its own."""
    if num_visible == 0:
        raise BadInput("job.device_type is cuda, but this rank sees no GPU. Ask for GPUs, or use cpu.")
    if 1 < num_visible <= local_rank:
        raise BadInput(
            f"local rank {local_rank} needs a GPU of its own, but the node shows {num_visible}. "
            "Lower job.scheduler.ranks_per_node, or ask for more GPUs."
        )
    return 0 if num_visible == 1 else local_rank


def device_for(device_type: str, local_rank: int) -> torch.device:
    """Return the device that is meant for this rank. It does not start CUDA."""
    if device_type == "cpu":
        return torch.device("cpu")
    num_visible = torch.cuda.device_count()
    if not num_visible and torch.backends.cuda.is_built() and os.environ.get("SLURM_STEP_GPUS"):
        raise RuntimeError(NO_USABLE_GPU)
    return torch.device("cuda", device_index(local_rank, num_visible))


def choose_device(device_type: str, local_rank: int) -> torch.device:
    if (device := device_for(device_type, local_rank)).type == "cuda":
        torch.cuda.set_device(device)
    return device


def choose_gloo_interface() -> None:
    """Set GLOO_SOCKET_IFNAME to the interface that leads to rank 0, unless gloo's default works.

    By default gloo offers its peers the address of this host's name, which may not resolve, or only to loopback.
    """
    facing = address_facing([os.environ["MASTER_ADDR"]])
    with suppress(OSError):
        if not is_loopback(facing) and not is_loopback(socket.gethostbyname(socket.gethostname())):
            return
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == facing for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def tcp_store(place: Placement, timeout: timedelta) -> dist.Store:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    # Left alone, torch would listen on every interface even for ranks that all share this host.
    binds_loopback = place.rank == 0 and is_loopback(address)
    listener = socket.create_server((address, port), backlog=4096).detach() if binds_loopback else None
    return dist.TCPStore(address, port, place.world_size, place.rank == 0, timeout, master_listen_fd=listener)


def file_store(place: Placement, path: Path) -> dist.Store:
    return dist.FileStore(str(path), place.world_size)


def backend_for(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def join(place: Placement, device: torch.device, store: dist.Store | None, timeout: timedelta) -> None:
    """Initialize the default process group. Without a store, it uses MASTER_ADDR and MASTER_PORT."""
    is_cuda = device.type == "cuda"
    dist.init_process_group(
        backend_for(device),
        store=store,
        rank=place.rank,
        world_size=place.world_size,
        timeout=timeout,
        device_id=device if is_cuda else None,
    )


def make_graph_parallel_groups(size: int | None) -> tuple[dist.ProcessGroup | None, dist.ProcessGroup | None]:
    """Return this rank's graph group and its data group. All ranks call it.

    `size` consecutive ranks share a graph. The ranks with the same position in their graph groups form a data group.
    """
    if size is None:
        return None, None
    ranks = range(dist.get_world_size())
    graph, _ = dist.new_subgroups_by_enumeration(
        [list(ranks[first : first + size]) for first in ranks[::size]]
    )
    data, _ = dist.new_subgroups_by_enumeration([list(ranks[first::size]) for first in range(size)])
    return graph, data
