"""Slurm's commands. Output is asked for by field, since the JSON schemas differ between versions."""

import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from rank_runtime.errors import RepriseError
from rank_runtime.slurm.environment import without_job_variables
from rank_runtime.slurm.units import parse_minutes, parse_seconds

# Every state outside this set, unknown ones included, is a job that may still run.
_FINAL_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
    "GONE",
}
_NO_ANSWER = re.compile(
    r"timed out|unable to contact|temporarily|try again|connection|zero bytes|in standby|unexpected message",
    re.IGNORECASE,
)


class SlurmError(RepriseError):
    pass


class SlurmSilent(SlurmError):
    """No answer came, so the request may or may not have been carried out."""


@dataclass(frozen=True)
class JobStatus:
    job_id: str
    state: str
    """Slurm's word, or GONE for a job that it no longer lists."""
    reason: str = "None"
    restart_count: int = 0
    is_preempted: bool = False
    seconds_left: int | None = None

    @property
    def is_final(self) -> bool:
        return self.state in _FINAL_STATES


@dataclass(frozen=True)
class Partition:
    """The figures are those of its largest nodes."""

    name: str
    is_default: bool
    max_minutes: int
    """0 stands for no limit."""
    cpus_per_node: int
    mem_mb: int
    has_gpus: bool


def run_slurm(*argv: str, env: Mapping[str, str] | None = None, timeout_s: float = 60) -> str:
    try:
        done = subprocess.run(
            argv,
            env=without_job_variables() if env is None else env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
            # Ctrl-C and a TERM to the caller's group must not cut off a submission.
            start_new_session=True,
        )
    except FileNotFoundError:
        raise SlurmError(f"{argv[0]} is not on the PATH") from None
    except subprocess.TimeoutExpired:
        raise SlurmSilent(f"{shlex.join(argv)} gave no answer in {timeout_s:.0f} s") from None
    if done.returncode != 0:
        message = done.stderr.strip() or f"{argv[0]} exited with {done.returncode}"
        raise (SlurmSilent if done.returncode < 0 or _NO_ANSWER.search(message) else SlurmError)(message)
    return done.stdout


def submit(script: Path, env: Mapping[str, str]) -> str:
    output = run_slurm("sbatch", "--parsable", str(script), env=env)
    if not (match := re.search(r"^(\d+)(;.*)?$", output, re.MULTILINE)):
        raise SlurmSilent(f"sbatch printed no job id: {output.strip()}")
    return match[1]


def _squeue(selection: str, timeout_s: float) -> dict[str, JobStatus]:
    fields = ["JobID", "State", "Reason", "RestartCnt", "PreemptTime", "TimeLeft", "Name"]
    layout = ",".join(f"{field}:0|" for field in fields)
    output = run_slurm(
        "squeue", "--noheader", "--all", "--states=all", selection, f"--Format={layout}", timeout_s=timeout_s
    )
    jobs = {}
    for line in output.splitlines():
        columns = [column.strip() for column in line.removesuffix("|").split("|", len(fields) - 1)]
        if len(columns) == len(fields) and columns[3].isdigit():
            job_id, state, reason, restarts, preempted_at, left, name = columns
            is_preempted = preempted_at not in ("N/A", "None", "Unknown")
            jobs[name] = JobStatus(job_id, state, reason, int(restarts), is_preempted, parse_seconds(left))
    return jobs


def jobs_by_name(user: str) -> dict[str, JobStatus]:
    """All of a user's jobs that the controller remembers, in one call."""
    return _squeue(f"--user={user}", timeout_s=60)


def job_status(job_id: str) -> JobStatus:
    for status in _squeue(f"--jobs={job_id}", timeout_s=10).values():
        return status
    raise SlurmSilent(f"squeue does not list job {job_id}")


def cancel(job_ids: Iterable[str]) -> None:
    if job_ids := list(job_ids):
        run_slurm("scancel", "--quiet", *job_ids)


def requeue(job_id: str) -> None:
    """Slurm signals the job before this returns, so a job that requeues itself writes its records first."""
    run_slurm("scontrol", "requeue", job_id)


def partitions() -> dict[str, Partition]:
    rows: dict[str, list[list[str]]] = {}
    output = run_slurm("sinfo", "--noheader", "--all", "--exact", "--format=%P|%l|%c|%m|%G", timeout_s=30)
    for name, *columns in (line.split("|") for line in output.splitlines() if line.count("|") == 4):
        rows.setdefault(name, []).append(columns)
    found = [
        Partition(
            name=name.removesuffix("*"),
            is_default=name.endswith("*"),
            max_minutes=parse_minutes(kinds[0][0]),
            cpus_per_node=max(int(cpus.rstrip("+")) for _, cpus, _, _ in kinds),
            mem_mb=max(int(memory.rstrip("+")) for _, _, memory, _ in kinds),
            has_gpus=any("gpu" in gres for _, _, _, gres in kinds),
        )
        for name, kinds in rows.items()
    ]
    return {partition.name: partition for partition in found}


def node_addresses(*selection: str) -> list[str]:
    """The addresses by which Slurm reaches nodes. Their names need not resolve."""
    return run_slurm(
        "sinfo", "--noheader", "--all", "--Node", "--format=%o", *selection, timeout_s=30
    ).split()
