"""Backends: what differs between a workstation, a Slurm batch job and an interactive Slurm job."""

import math
import os
import socket
import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from rank_runtime.config.schema import Scheduler
from rank_runtime.slurm import commands
from rank_runtime.slurm.commands import JobStatus, SlurmError
from rank_runtime.slurm.network import LOOPBACK, address_facing
from rank_runtime.supervisor.channels import Channel, slot_argv
from rank_runtime.supervisor.fork_server import may_fork_slots


class Backend:
    """How a supervisor starts slots, asks for its job's status and requeues. This base class is a workstation."""

    restart = 0
    nodes = socket.gethostname()

    def open_channels(self, shape: Scheduler, variables: dict[str, str]) -> list[Channel]:
        """Start the slots. `variables` come from `fork_server.warm_up_variables`, and are empty for cold slots."""
        if may_fork_slots(variables, shape):
            return Channel.spawn_forked([*slot_argv(shape), "0"], variables, shape.world_size)
        return [Channel.spawn([*slot_argv(shape), str(rank)], variables) for rank in range(shape.world_size)]

    def first_node_address(self) -> str:
        """Return the address at which the ranks reach rank 0."""
        return LOOPBACK

    def status(self) -> JobStatus | None:
        """Return the job's status, or None if there is no scheduler or it does not answer."""
        return None

    def seconds_left(self) -> float:
        return math.inf

    def requeue(self, *, timeout_s: float) -> bool:
        """Ask for the allocation to be started again. Returns False if work can continue in place instead."""
        return False


class _SlurmBackend(Backend):
    def __init__(self) -> None:
        env = os.environ
        is_member = "SLURM_ARRAY_TASK_ID" in env
        self._job_id = (
            f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if is_member else env["SLURM_JOB_ID"]
        )
        self.nodes = env["SLURM_JOB_NODELIST"]

    def _srun(self, shape: Scheduler, *extra_options: str) -> list[str]:
        options = [
            f"--nodes={shape.num_nodes}",
            f"--ntasks={shape.world_size}",
            f"--ntasks-per-node={shape.ranks_per_node}",
            "--export=ALL",
            "--input=all",
            "--kill-on-bad-exit=1",
            *([f"--mpi={shape.mpi}"] if shape.mpi else []),
        ]
        if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # Since 22.05 srun does not inherit it.
            options.append(f"--cpus-per-task={cpus}")
        return ["srun", *options, *extra_options, *shape.slurm.srun_args, *slot_argv(shape)]

    def status(self) -> JobStatus | None:
        with suppress(SlurmError):
            return commands.job_status(self._job_id)
        return None


class SlurmJob(_SlurmBackend):
    """A batch job that Reprise has submitted. It starts its slots with one `srun`, and can requeue itself."""

    def __init__(self) -> None:
        super().__init__()
        self.restart = int(os.environ.get("SLURM_RESTART_COUNT", 0))

    def open_channels(self, shape: Scheduler, variables: dict[str, str]) -> list[Channel]:
        return [Channel.spawn(self._srun(shape), variables)]

    def first_node_address(self) -> str:
        return self._address

    @cached_property
    def _address(self) -> str:
        # The batch script runs on the first node, as rank 0 does.
        return LOOPBACK if os.environ.get("SLURM_JOB_NUM_NODES") == "1" else address_facing_job(self.nodes)

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @cached_property
    def _deadline(self) -> float:
        status = self.status()
        return (
            math.inf if not status or status.seconds_left is None else time.monotonic() + status.seconds_left
        )

    def requeue(self, *, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not (status := self.status()) and time.monotonic() < deadline:
            time.sleep(2)
        # In any other state Slurm is already ending or requeueing it, and a requeue would revive a cancelled job.
        if status and status.state == "RUNNING" and status.restart_count == self.restart:
            try:
                commands.requeue(self._job_id)
            except SlurmError as error:
                print(f"Could not requeue, so the flow will ask for a new job: {error}", flush=True)
        return True


class InteractiveJob(_SlurmBackend):
    """A job from the user's own `salloc`. The supervisor may be on a login node, and never requeues the job."""

    def __init__(self, lane: int, num_nodes: int) -> None:
        super().__init__()
        nodes = list(commands.node_addresses(f"--nodes={self.nodes}").items())
        self._addresses = dict(nodes[lane * num_nodes : (lane + 1) * num_nodes] or nodes[:num_nodes])
        self.nodes = ",".join(self._addresses)

    def open_channels(self, shape: Scheduler, variables: dict[str, str]) -> list[Channel]:
        cpus = [f"--cpus-per-task={shape.slurm.cpus_per_task}"] if shape.slurm.cpus_per_task else []
        # The user's shell may itself be a step that holds all the resources.
        return [Channel.spawn(self._srun(shape, f"--nodelist={self.nodes}", "--overlap", *cpus), variables)]

    def first_node_address(self) -> str:
        return next(iter(self._addresses.values()))

    def status(self) -> JobStatus | None:
        status = super().status()
        return status and replace(status, restart_count=self.restart)

    def requeue(self, *, timeout_s: float) -> bool:
        status = self.status()
        return status is None or status.state != "RUNNING"


def address_facing_job(node_list: str) -> str:
    """Return this host's address on the route to the nodes in `node_list`."""
    with suppress(SlurmError):
        return address_facing(list(commands.node_addresses(f"--nodes={node_list}").values())[-2:])
    return socket.getfqdn()
