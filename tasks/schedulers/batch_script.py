"""The batch script of an allocation: directives, the user's setup lines, and one command."""

import math
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence

from rank_runtime.config.elements import Stage
from rank_runtime.config.schema import Job, Shape
from rank_runtime.errors import BadInput
from rank_runtime.record.entries import Allocation
from rank_runtime.record.folder import RunFolder
from rank_runtime.slurm.cluster import Partition
from rank_runtime.slurm.environment import for_another_job

_CUDA_MEM_GB = 80
_CUDA_CPUS_PER_RANK = 8
_RESERVED_OPTIONS = {
    "nodes": "set job.scheduler.num_nodes",
    "ntasks": "set job.scheduler.ranks_per_node",
    "ntasks-per-node": "set job.scheduler.ranks_per_node",
    "array": "set job.scheduler.num_array_jobs",
    "job-name": "set job.run_name",
    "signal": "set job.scheduler.slurm.signal_lead_s",
    "time": "set job.scheduler.slurm.time",
    "partition": "set job.scheduler.slurm.partition",
    **dict.fromkeys(["output", "error", "open-mode", "chdir"], "the logs are in the run folder"),
    **dict.fromkeys(["wrap", "wait", "test-only", "clusters"], "leave it out"),
}
# Variables beat directives, so only those are passed on that sites use for defaults, and only as defaults.
_SITE_DEFAULTS = ("account", "partition", "qos", "reservation", "constraint")


def job_name(run: RunFolder, run_name: str, allocation: int) -> str:
    """The Slurm job's name, by which the job can be found even if its id was lost."""
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', run_name)[:40]}.{run.job_label}.{allocation}"


def python_command(module: str, run: RunFolder, allocation: Allocation) -> list[str]:
    return [sys.executable, "-P", "-m", module, str(run.root), str(allocation.number)]


def check_options(job: Job) -> None:
    """Refuse Slurm options that are Reprise's to set, or that cannot work."""
    for shape in (job.scheduler, job.scheduler.for_reducer(), job.scheduler.for_evaluator()):
        for name in shape.slurm.options.keys() & _RESERVED_OPTIONS.keys():
            raise BadInput(
                f"job.scheduler.slurm.additional_parameters.{name} is Reprise's to set: {_RESERVED_OPTIONS[name]}."
            )
    for stage in (Stage.ARRAY, Stage.REDUCER):
        shape = job.shape(stage)
        gpus = shape.slurm.gpus_per_node
        is_on_gpus = shape.mode == "slurm" and job.device_for(stage) == "cuda"
        if is_on_gpus and gpus is not None and gpus < shape.ranks_per_node:
            raise BadInput(
                f"gpus_per_node={gpus}: each of the {shape.ranks_per_node} ranks on a node needs a GPU. "
                "Ask for more, lower ranks_per_node, or set job.device_type=cpu."
            )
    if job.scheduler.mode == "slurm" and re.search(r"[\\\x00-\x1f]", job.run_dir):
        raise BadInput(
            f"job.run_dir={job.run_dir!r}: Slurm cannot log to a path with a backslash or a newline."
        )


def _resources(shape: Shape, device_type: str, partition: Partition | None) -> dict[str, object]:
    slurm, extra = shape.slurm, shape.slurm.options
    mem_mb = None if slurm.mem_gb is None else math.ceil(slurm.mem_gb * 1024)
    cpus, gpus = slurm.cpus_per_task, slurm.gpus_per_node
    if device_type == "cuda":
        if mem_mb is None and not any(name.startswith("mem-per-") for name in extra):
            mem_mb = min(_CUDA_MEM_GB * 1024, partition.mem_mb if partition else sys.maxsize)
        if cpus is None and "cpus-per-gpu" not in extra:
            fitting = max(1, partition.cpus_per_node // shape.ranks_per_node) if partition else sys.maxsize
            cpus = min(_CUDA_CPUS_PER_RANK, fitting)
        if gpus is None and not slurm.asks_for_gpus:
            gpus = shape.ranks_per_node
    if shape.num_seats > 1 and "cpus-per-gpu" not in extra:
        fitting = partition.cpus_per_node // shape.ranks_per_node if partition else sys.maxsize
        cpus = max(cpus or 1, min((cpus or 1) * shape.num_seats, fitting))
    minutes = (partition and partition.max_minutes) or None if slurm.minutes is None else slurm.minutes
    return {
        "time": minutes,
        "cpus-per-task": cpus,
        "mem": f"{mem_mb}M" if mem_mb else mem_mb,
        "gpus-per-node": gpus or None,
    }


def request(job: Job, partition: Partition | None, stage: Stage) -> dict[str, object]:
    """The sbatch options that say what a job needs."""
    shape = job.shape(stage)
    return {
        "nodes": shape.num_nodes,
        "ntasks-per-node": shape.ranks_per_node,
        **_resources(shape, job.device_for(stage), partition),
        **{
            name: getattr(shape.slurm, name)
            for name in ("partition", "account", "qos", "constraint", "exclude")
        },
        "export": "ALL",
        **shape.slurm.options,
    }


def render(
    run: RunFolder,
    job: Job,
    allocation: Allocation,
    partition: Partition | None,
    bad_nodes: Sequence[str] = (),
) -> str:
    """The whole batch script. This function is pure, so a dry run shows what Slurm would get."""
    shape = job.shape(allocation.stage)
    needs = request(job, partition, allocation.stage)
    if allocation.mem_mb:
        needs["mem"] = f"{min(allocation.mem_mb, partition.mem_mb if partition else sys.maxsize)}M"
    throttle = f"%{shape.max_parallel}" if shape.max_parallel else ""
    log = str(run.allocation_log(allocation.number, "\0" if allocation.elements else None))
    dependencies = [str(each) for each in (allocation.dependency, needs.get("dependency")) if each]
    options = {
        "job-name": job_name(run, job.run_name, allocation.number),
        "array": allocation.elements and f"0-{len(allocation.elements) - 1}{throttle}",
        # The warning before the time limit. With no `B:`, it goes to the slots and ranks. A preemption sends TERM.
        "signal": f"USR2@{shape.slurm.signal_lead_s}",
        "requeue": True,
        "chdir": run.root,
        "output": log.replace("%", "%%").replace("\0", "%a"),
        "open-mode": "append",
        "kill-on-invalid-dep": allocation.dependency and "yes",
        **needs,
        "dependency": ",".join(dependencies) or None,
        "exclude": ",".join(str(each) for each in (needs["exclude"], *bad_nodes) if each) or None,
    }
    setup = ["set -e", *shape.slurm.setup] if shape.slurm.setup else []
    return assemble(options, setup, python_command("prefect_reprise.tasks.batch_job", run, allocation))


def assemble(options: Mapping[str, object], lines: list[str], command: list[str]) -> str:
    """Join directives, setup lines and the one command into a script."""
    directives = (
        _directive(name, value) for name, value in options.items() if value is not None and value is not False
    )
    return "\n".join(["#!/bin/bash", *directives, "", *lines, f"exec {shlex.join(command)}", ""])


def _directive(name: str, value: object) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    text = str(value)
    if not re.fullmatch(r"[\w@%+=:,./-]+", text):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH --{name}={text}"


def submit_environment(script: str, env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The environment for `sbatch`, without the variables of a job that this process may be in."""
    defaults = (f"SBATCH_{name.upper()}" for name in _SITE_DEFAULTS if f"\n#SBATCH --{name}=" not in script)
    return for_another_job(env) | {name: env[name] for name in defaults if name in env}
