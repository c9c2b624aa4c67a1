"""A seat's share of the cores and the GPUs of a job that trains several elements side by side."""

import json
import os

SHARE_VARIABLE = "REPRISE_SHARE"
"""It has the seat's number, the number of seats, and an element's number of ranks."""


def gpus_of(seat: int, world_size: int, devices: list[str]) -> list[str]:
    """The seats take the GPUs in turn, and begin again with the first."""
    return [devices[(seat * world_size + rank) % len(devices)] for rank in range(world_size)]


def take_share() -> None:
    """Narrow a slot to its share, so that its ranks see as many cores and GPUs as they would alone."""
    if (share := os.environ.pop(SHARE_VARIABLE, None)) is None or "SLURM_PROCID" not in os.environ:
        return
    seat, num_seats, world_size = json.loads(share)
    devices = [each for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each]
    if len(devices) >= world_size:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus_of(seat, world_size, devices))
    cores, granted = sorted(os.sched_getaffinity(0)), int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
    os.environ["SLURM_CPUS_PER_TASK"] = str(size := max(1, granted // num_seats))
    if (
        len(cores) == granted >= num_seats
    ):  # Otherwise Slurm has not bound the task, and the cores are the node's.
        os.sched_setaffinity(0, cores[seat * size : (seat + 1) * size])
