"""Filtering environment variables, so that a new job inherits nothing of the job or flow that submits it."""

import os
from collections.abc import Mapping

_PREFIXES = (
    *("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SALLOC_", "SQUEUE_", "SINFO_", "SCANCEL_"),
    *("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "TORCHELASTIC_", "PREFECT_"),
)
_RANK_VARIABLES = {
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "MASTER_ADDR", "MASTER_PORT"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
}
# These name the devices and the scratch folder of the enclosing job, which the next one does not get.
_JOB_RESOURCES = {
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
    "TMPDIR",
}
_CLUSTER_SETTINGS = ("SLURM_CONF", "SLURM_JWT", "SLURM_PMIX_DIRECT_CONN")


def is_of_the_job(name: str) -> bool:
    """True for a variable that Slurm, a launcher or a flow sets, or that names a job's own devices."""
    return name.startswith(_PREFIXES) or name in _RANK_VARIABLES or name in _JOB_RESOURCES


def without_job_variables(env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return `env` without the variables of an enclosing Slurm job, rank or flow."""
    return {
        name: value
        for name, value in env.items()
        if name.startswith(_CLUSTER_SETTINGS) or not (name.startswith(_PREFIXES) or name in _RANK_VARIABLES)
    }


def for_another_job(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` as a new Slurm job should inherit it."""
    left_out = _JOB_RESOURCES if "SLURM_JOB_ID" in env else set()
    return {name: value for name, value in without_job_variables(env).items() if name not in left_out}


def allocation_variables(env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the variables that `srun` needs to start a step in the current job, and none of an enclosing step."""
    wanted = ("SLURM_JOB_", "SLURM_ARRAY_", "SLURM_CLUSTER_NAME", "SLURM_CPUS_PER_TASK", "SLURM_GPUS_PER_")
    return {name: value for name, value in env.items() if name.startswith(wanted)}
