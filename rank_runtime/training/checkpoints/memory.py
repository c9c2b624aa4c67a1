"""Whether a node has the memory to stage a checkpoint. Guessing wrong gets a rank killed."""

import math
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rank_runtime.training.exchange import Exchange

_SHARE_FOR_STAGING = 0.8
# For each version of cgroups: the controller's name, its mount, the limit's file, and the counters of the
# memory that cannot be reclaimed. The plain usage includes the page cache, and is always near the limit.
_CGROUPS = (
    ("", "", "memory.max", ("anon", "shmem")),
    ("memory", "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


@dataclass(frozen=True)
class Shortage:
    node: str
    needed_bytes: int
    free_bytes: int


def find_shortage(needed_bytes: int, exchange: Exchange) -> Shortage | None:
    """For this rank's node, whose ranks' needs add up. All ranks call it, and those of a node get one answer."""
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    usage = psutil.Process().memory_info()
    free = min([psutil.virtual_memory().available, *free_in_cgroups()]) if needed_bytes else math.inf
    everyone = exchange.gather([node, needed_bytes, usage.rss - usage.shared, free])
    _, needs, usages, frees = zip(*(each for each in everyone if each[0] == node), strict=True)
    # Some sites enforce a job's request by polling, with no cgroup. One that is exceeded already is not enforced.
    left_of_request = (int(os.environ.get("SLURM_MEM_PER_NODE") or 0) << 20) - sum(usages)
    free = max(0, min(*frees, left_of_request if left_of_request > 0 else math.inf))
    return Shortage(node, sum(needs), int(free)) if sum(needs) > _SHARE_FOR_STAGING * free else None


def free_in_cgroups(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """What is left under each limit. Slurm sets it on the job, some levels above the rank's own group."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = dict(line.split(":", 2)[1:] for line in lines)
    for controller, mount, limit_file, counters in _CGROUPS:
        own = Path(groups.get(controller, "/").lstrip("/"))
        for folder in (root / mount / group for group in (own, *own.parents)):
            with suppress(OSError, ValueError, KeyError):  # No such group, or a limit of "max".
                usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit_file).read_text()) - sum(int(usage[name]) for name in counters)
