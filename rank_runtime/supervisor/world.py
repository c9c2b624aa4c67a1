"""Detecting that torchrun, srun or mpirun has started this process, and which rank it is."""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rank_runtime.record.files import digest_of


@dataclass(frozen=True)
class World:
    """The group of processes that an external launcher has started, and this process's place in it."""

    rank: int = 0
    local_rank: int = 0
    size: int = 1
    local_size: int = 1
    key: str = ""
    """Identifies the group: it is the same in all its processes, and differs between groups that run at once."""

    @property
    def num_nodes(self) -> int:
        return 1 if self.size % self.local_size else self.size // self.local_size


# Each row names a launcher's variables for rank, local rank, size and local size, and then those that identify
# the launch. The innermost launcher comes first, as torchrun is in `srun torchrun`.
_LAUNCHERS = (
    ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID"),
    (
        *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE")),
        "PMIX_NAMESPACE OMPI_MCA_orte_precondition_transports",
    ),
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE", "MPI_LOCALNRANKS", "PMI_KVSNAME"),
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_ID"),
)


def find_world(env: Mapping[str, str] = os.environ) -> World | None:
    """Return this process's world, or None if no launcher started it as a rank."""
    for *names, identity in _LAUNCHERS:
        if not all(name in env for name in names[:3]):
            continue
        rank, local_rank, size = (int(env[name]) for name in names[:3])
        local_size = int(env.get(names[3], str(size)).replace("(", ",").partition(",")[0])
        if is_called_by_a_rank(names[1]) or (names[0] == "SLURM_PROCID" and _is_interactive_shell(env, size)):
            return None
        key_parts = [env.get(name, "") for name in ["SLURM_JOB_ID", *identity.split()]]
        key_parts += [socket.gethostname()] if local_size == size else []
        key_parts += [str(os.getppid())] if names[0] == "PMI_RANK" and local_size == size else []
        return World(rank, local_rank, size, local_size, digest_of(repr([size, key_parts]).encode()))
    return None


def _is_interactive_shell(env: Mapping[str, str], size: int) -> bool:
    has_terminal = "SLURM_PTY_PORT" in env and psutil.Process().terminal() is not None
    return has_terminal or (size == 1 and env.get("SLURM_TASK_PID") != str(os.getpid()))


def is_called_by_a_rank(variable: str) -> bool:
    """True if this process inherited `variable` from training code, which may submit jobs such as evaluations."""
    with suppress(psutil.Error, OSError):
        for parent in psutil.Process().parents():
            if variable not in parent.environ():
                return False
            if b"libtorch" in Path(f"/proc/{parent.pid}/maps").read_bytes():
                return True
    return False
