"""What differs between a supervisor in a Slurm job and one on a workstation."""

import math
import os
import socket
import time
from contextlib import suppress
from functools import cached_property
from typing import Protocol

from rank_runtime.record.schema import Scheduler
from rank_runtime.slurm import commands
from rank_runtime.slurm.commands import JobStatus, SlurmError
from rank_runtime.slurm.network import LOOPBACK, address_facing
from rank_runtime.supervisor.slots import SLOT_COMMAND


class Site(Protocol):
    restart: int
    nodes: str

    def slot_commands(self, shape: Scheduler) -> list[list[str]]: ...

    def first_node_address(self) -> str: ...

    def status(self) -> JobStatus | None:
        """None where there is no scheduler, or it does not answer."""

    def seconds_left(self) -> float: ...

    def requeue(self, *, patience_s: float) -> bool:
        """Give the allocation up to be started again. False means that work can go on right here."""


class Workstation:
    restart = 0
    nodes = socket.gethostname()

    def slot_commands(self, shape: Scheduler) -> list[list[str]]:
        return [[*SLOT_COMMAND, str(rank)] for rank in range(shape.world_size)]

    def first_node_address(self) -> str:
        return LOOPBACK

    def status(self) -> JobStatus | None:
        return None

    def seconds_left(self) -> float:
        return math.inf

    def requeue(self, *, patience_s: float) -> bool:
        return False


class SlurmJob:
    def __init__(self) -> None:
        self._job_id = os.environ["SLURM_JOB_ID"]
        self.restart = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self.nodes = os.environ["SLURM_JOB_NODELIST"]

    def slot_commands(self, shape: Scheduler) -> list[list[str]]:
        options = [
            f"--nodes={shape.num_nodes}",
            f"--ntasks={shape.world_size}",
            f"--ntasks-per-node={shape.ranks_per_node}",
            "--export=ALL",
            "--input=all",
            "--kill-on-bad-exit=1",
        ]
        if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # Since 22.05 srun does not inherit it.
            options.append(f"--cpus-per-task={cpus}")
        return [["srun", *options, *shape.slurm.srun_args, *SLOT_COMMAND]]

    def first_node_address(self) -> str:
        return self._address

    @cached_property
    def _address(self) -> str:
        if os.environ.get("SLURM_JOB_NUM_NODES") == "1":
            return LOOPBACK
        with suppress(SlurmError):  # The batch script runs on the first node, as rank 0 does.
            return address_facing(commands.node_addresses(f"--nodes={self.nodes}")[-2:])
        return socket.getfqdn()

    def status(self) -> JobStatus | None:
        with suppress(SlurmError):
            return commands.job_status(self._job_id)
        return None

    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    @cached_property
    def _end(self) -> float:
        status = self.status()
        return (
            math.inf if not status or status.seconds_left is None else time.monotonic() + status.seconds_left
        )

    def requeue(self, *, patience_s: float) -> bool:
        deadline = time.monotonic() + patience_s
        while not (status := self.status()) and time.monotonic() < deadline:
            time.sleep(2)
        # In any other state Slurm has a plan of its own, and a requeue would revive a job that was cancelled.
        if status and status.state == "RUNNING" and status.restart_count == self.restart:
            try:
                commands.requeue(self._job_id)
            except SlurmError as error:
                print(f"Could not requeue, so the flow will ask for a new job: {error}", flush=True)
        return True
