"""Backends: what differs between a workstation, a Slurm batch job and an interactive Slurm job."""

import math
import os
import re
import socket
import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from rank_runtime.backoff import Backoff
from rank_runtime.config.schema import Shape
from rank_runtime.slurm import cluster, commands
from rank_runtime.slurm.cluster import LOOPBACK
from rank_runtime.slurm.commands import JobStatus, SlurmError
from rank_runtime.supervisor.slots.channels import Channel, PythonCommand
from rank_runtime.supervisor.slots.fork_server import may_fork_slots

_GPU_BINDING = ("GPUS_PER_TASK", "TRES_PER_TASK", "TRES_BIND")


class Backend:
    """How a supervisor starts slots, asks for its job's status and requeues. This base class is a workstation."""

    restart = 0
    nodes = socket.gethostname()

    def open_channels(self, shape: Shape, python: PythonCommand, variables: dict[str, str]) -> list[Channel]:
        """Start the slots. `variables` come from `fork_server.warm_up_variables`, and are empty for cold slots."""
        if may_fork_slots(variables, shape):
            return Channel.spawn_forked([*python.of_slot, "0"], variables, shape.world_size)
        return [Channel.spawn([*python.of_slot, str(rank)], variables) for rank in range(shape.world_size)]

    def rendezvous(self) -> dict[str, Any]:
        """Return the `address` at which the ranks reach rank 0, or else the `peers` that its host is to face."""
        return {"address": LOOPBACK}

    def has_all_ranks_here(self, shape: Shape) -> bool:
        """Whether all ranks run on the supervisor's own host."""
        return True

    @property
    def signals_ranks(self) -> bool:
        """Whether a signal from the scheduler that has reached a slot has also reached its rank."""
        return False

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

    def _srun(self, shape: Shape, python: PythonCommand, *extra_options: str) -> list[str]:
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
        # With `--gpus-per-task`, each rank would see only its own GPU, and NCCL could not reach the others on the node.
        # `--gpu-bind=none` is no cure: Slurm 22.05 then shows every GPU, those of other jobs included.
        has_own_gpu = "SLURM_GPUS_PER_TASK" in os.environ or "gres/gpu" in os.environ.get(
            "SLURM_TRES_PER_TASK", ""
        )
        is_bound = has_own_gpu and not shape.slurm.options.keys() & {"gpu-bind", "tres-bind"}
        unbound = ["env", *(f"--unset=SLURM_{name}" for name in _GPU_BINDING)] if is_bound else []
        return [
            *unbound,
            "srun",
            *options,
            *extra_options,
            *python.srun_options,
            *shape.slurm.srun_args,
            *python.of_slot,
        ]

    def rendezvous(self) -> dict[str, Any]:
        return self._rendezvous

    @cached_property
    def _rendezvous(self) -> dict[str, Any]:
        is_one_node = not re.search(r"[,\[]", self.nodes)
        return {"address": LOOPBACK} if is_one_node else {"peers": cluster.peer_addresses(self.nodes)}

    @cached_property
    def signals_ranks(self) -> bool:
        return cluster.signals_children_of_tasks()

    def status(self) -> JobStatus | None:
        with suppress(SlurmError):
            return commands.job_status(self._job_id)
        return None


class SlurmJob(_SlurmBackend):
    """A batch job that Reprise has submitted. It starts its slots with one `srun`, and can requeue itself."""

    def __init__(self) -> None:
        super().__init__()
        self.restart = int(os.environ.get("SLURM_RESTART_COUNT", 0))

    def open_channels(self, shape: Shape, python: PythonCommand, variables: dict[str, str]) -> list[Channel]:
        options = ["--overlap"] * (shape.num_seats > 1)
        if options and (mem_mb := int(os.environ.get("SLURM_MEM_PER_NODE", 0))):
            # Where Slurm confines memory, it then kills the element that takes too much, and no neighbour.
            options.append(f"--mem={max(1, mem_mb // shape.num_seats)}M")
        return [Channel.spawn(self._srun(shape, python, *options), variables)]

    def has_all_ranks_here(self, shape: Shape) -> bool:
        return shape.num_nodes == 1

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @cached_property
    def _deadline(self) -> float:
        status = self.status()
        return (
            math.inf if not status or status.seconds_left is None else time.monotonic() + status.seconds_left
        )

    def requeue(self, *, timeout_s: float) -> bool:
        deadline, backoff = time.monotonic() + timeout_s, Backoff(2, 15, share=0.5)
        while not (status := self.status()) and time.monotonic() < deadline:
            backoff.sleep()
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
        nodes = commands.host_names(self.nodes)
        self.nodes = ",".join(nodes[lane * num_nodes : (lane + 1) * num_nodes] or nodes[:num_nodes])

    def open_channels(self, shape: Shape, python: PythonCommand, variables: dict[str, str]) -> list[Channel]:
        cpus = [f"--cpus-per-task={shape.slurm.cpus_per_task}"] if shape.slurm.cpus_per_task else []
        # The user's shell may itself be a step that holds all the resources.
        return [
            Channel.spawn(
                self._srun(shape, python, f"--nodelist={self.nodes}", "--overlap", *cpus), variables
            )
        ]

    def has_all_ranks_here(self, shape: Shape) -> bool:
        return False

    def status(self) -> JobStatus | None:
        status = super().status()
        return status and replace(status, restart_count=self.restart)

    def requeue(self, *, timeout_s: float) -> bool:
        status = self.status()
        return status is None or status.state != "RUNNING"
