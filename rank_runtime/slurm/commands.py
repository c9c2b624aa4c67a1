"""Slurm's commands. Output is asked for by field, since the JSON schemas differ between versions."""

import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rank_runtime.errors import RepriseError
from rank_runtime.slurm.environment import without_job_variables
from rank_runtime.slurm.units import parse_minutes, parse_seconds

DEFAULT_LARGEST_ARRAY = 1001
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
    """A Slurm command has failed."""


class SlurmNoAnswer(SlurmError):
    """No answer came, so the request may or may not have been carried out."""


@dataclass(frozen=True)
class JobStatus:
    """What `squeue` says about one job."""

    job_id: str
    """A member of an array has the form 12_3, since one member's plain id is also that of the whole array."""
    state: str
    """Slurm's name for the state, or GONE for a job that it no longer lists."""
    reason: str = "None"
    restart_count: int = 0
    is_preempted: bool = False
    seconds_left: int | None = None
    name: str = ""

    @property
    def is_final(self) -> bool:
        return self.state in _FINAL_STATES


@dataclass(frozen=True)
class Partition:
    """A Slurm partition. The CPU and memory figures are those of its largest nodes."""

    name: str
    is_default: bool
    max_minutes: int
    """0 stands for no limit."""
    cpus_per_node: int
    mem_mb: int
    has_gpus: bool


def run_slurm(*argv: str, env: Mapping[str, str] | None = None, timeout_s: float = 60) -> str:
    """Run a Slurm command, and return its output. Raises SlurmNoAnswer if its effect is unknown, else SlurmError."""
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
        raise SlurmNoAnswer(f"{shlex.join(argv)} gave no answer in {timeout_s:.0f} s") from None
    if done.returncode != 0:
        message = done.stderr.strip() or f"{argv[0]} exited with {done.returncode}"
        raise (SlurmNoAnswer if done.returncode < 0 or _NO_ANSWER.search(message) else SlurmError)(message)
    return done.stdout


def submit(script: Path, env: Mapping[str, str]) -> str:
    """Submit a batch script, and return the job id."""
    output = run_slurm("sbatch", "--parsable", str(script), env=env)
    if not (match := re.search(r"^(\d+)(;.*)?$", output, re.MULTILINE)):
        raise SlurmNoAnswer(f"sbatch printed no job id: {output.strip()}")
    return match[1]


def submit_test_only(script: Path, env: Mapping[str, str]) -> None:
    """Raise what `submit` would raise, without queueing anything."""
    run_slurm("sbatch", "--test-only", str(script), env=env)


def _squeue(selection: str, timeout_s: float) -> list[JobStatus]:
    fields = ["ArrayJobID", "ArrayTaskID", "State", "Reason", "RestartCnt", "TimeLeft", "PreemptTime", "Name"]
    layout = "--Format=" + ",".join(f"{field}:0|" for field in fields)
    options = ["--noheader", "--all", "--array", "--states=all", selection, layout]
    jobs = []
    for line in run_slurm("squeue", *options, timeout_s=timeout_s).splitlines():
        columns = [column.strip() for column in line.removesuffix("|").split("|", len(fields) - 1)]
        if len(columns) == len(fields) and columns[4].isdigit():
            job_id, index, state, reason, restarts, left, preempted_at, name = columns
            is_preempted = preempted_at not in ("N/A", "None", "Unknown")
            job_id += f"_{index}" if index.isdigit() else ""
            jobs.append(
                JobStatus(job_id, state, reason, int(restarts), is_preempted, parse_seconds(left), name)
            )
    return jobs


def jobs_of(user: str) -> list[JobStatus]:
    """Return all the user's jobs that the controller remembers, in one call."""
    return _squeue(f"--user={user}", timeout_s=60)


def job_status(job_id: str) -> JobStatus:
    for status in _squeue(f"--jobs={job_id}", timeout_s=10):
        return status
    raise SlurmNoAnswer(f"squeue does not list job {job_id}")


def cancel(job_ids: Iterable[str]) -> None:
    remaining = iter(job_ids)
    while batch := list(islice(remaining, 1000)):
        run_slurm("scancel", "--quiet", *batch)


def requeue(job_id: str) -> None:
    """Requeue a job. Slurm signals it before this returns, so a job that requeues itself must save first."""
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


def node_addresses(*selection: str) -> dict[str, str]:
    """Return each node's address by its name, in Slurm's order. The names themselves may not resolve."""
    output = run_slurm("sinfo", "--noheader", "--all", "--Node", "--format=%N %o", *selection, timeout_s=30)
    return {words[0]: words[1] for line in output.splitlines() if len(words := line.split()) == 2}


def settings() -> dict[str, str]:
    return dict(re.findall(r"^(\w+) *= *(.*)$", run_slurm("scontrol", "show", "config"), re.MULTILINE))


def largest_array() -> int:
    """Return the largest number of members that a job array may have on this cluster."""
    found = settings()
    limits = re.findall(r"max_array_tasks=(\d+)", found.get("SchedulerParameters", ""))
    return min(map(int, [found.get("MaxArraySize", DEFAULT_LARGEST_ARRAY), *limits]))
