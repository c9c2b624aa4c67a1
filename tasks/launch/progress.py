"""How far a running attempt has come. With the `dask` launcher, this is what the job's Dask worker runs."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass

import psutil

from rank_runtime.record.folder import AttemptFolder
from rank_runtime.record.heartbeat import Heartbeat, read_heartbeat
from rank_runtime.record.logs import LogFollower

_CPU_SAMPLE_S = 0.2


@dataclass(frozen=True)
class Progress:
    """Rank 0's new output, and its step."""

    lines: list[str]
    log: LogFollower
    """Pass this to the next call. It knows where the lines ended, also when a Dask worker has read them."""
    step: int | None
    num_steps: int | None
    usage: str = ""
    """Rank 0's memory and CPU load, which can be seen only on its node."""


def read_progress(folder: AttemptFolder, log: LogFollower, *, on_its_node: bool) -> Progress:
    """Read rank 0's files. Other hosts may see them late, since a shared file system caches on both ends."""
    heartbeat = read_heartbeat(folder.heartbeat(0)) or Heartbeat()
    usage = _describe_usage(heartbeat.pid) if on_its_node and heartbeat.pid else ""
    return Progress(log.new_lines(), log, heartbeat.step, heartbeat.num_steps, usage)


def _describe_usage(pid: int) -> str:
    with suppress(psutil.Error):
        rank = psutil.Process(pid)
        # In a container, or where task 0 is not on the job's first node, the id may be a stranger's.
        if rank.environ().get("SLURM_JOB_ID") == os.environ.get("SLURM_JOB_ID"):
            node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
            memory_gb, load = rank.memory_info().rss / 2**30, rank.cpu_percent(_CPU_SAMPLE_S)
            return f"Rank 0 on {node} uses {memory_gb:.1f} GB of host memory and {load:.0f}% of a core."
    return ""
