"""Slurm's commands for jobs. Output is asked for by field, since the JSON schemas differ between versions."""

import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rank_runtime.errors import RepriseError
from rank_runtime.slurm.environment import without_job_variables
from rank_runtime.slurm.units import parse_seconds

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
# These are Slurm's own words. A site's submit plugin may well end a final refusal with "try again".
_NO_ANSWER = re.compile(
    r"Socket timed out|Connection (timed out|refused|reset|failure)|Unable to contact|Zero Bytes were|in standby mode"
    r"|Unexpected (message|missing socket)|Message (send|receive) failure|endpoint is not connected|Rate limit exceeded"
    r"|is shutting down",
    re.IGNORECASE,
)
_QUEUE_IS_FULL = re.compile(rb"temporarily unable to accept job|job queue full")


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


def run_slurm(*argv: str, env: Mapping[str, str] | None = None, timeout_s: float = 60) -> str:
    """Run a Slurm command, and return its output. Raises SlurmNoAnswer if its effect is unknown, else SlurmError."""
    try:
        done = subprocess.run(
            argv,
            executable=shutil.which(argv[0]),  # `env` may have the PATH of a launch long ago.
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
    except subprocess.TimeoutExpired as timeout:
        if _QUEUE_IS_FULL.search(timeout.stderr or b""):  # sbatch itself goes on trying for two minutes.
            raise SlurmError("The controller holds as many jobs as its MaxJobCount allows.") from None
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


def submit_test_only(script: str, env: Mapping[str, str]) -> None:
    """Raise what `submit` would raise for a script with this text, without queueing anything."""
    with tempfile.NamedTemporaryFile("w", suffix=".sbatch", errors="surrogateescape") as file:
        file.write(script)
        file.flush()
        run_slurm("sbatch", "--test-only", file.name, env=env)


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


def cancel(job_ids: Iterable[str], *, only_asks: bool = False) -> None:
    """With `only_asks`, each batch script gets SIGTERM, and Slurm does not kill the job after `KillWait`."""
    remaining = iter(job_ids)
    while batch := list(islice(remaining, 1000)):
        run_slurm("scancel", "--quiet", *["--batch", "--signal=TERM"] * only_asks, *batch)


def requeue(job_id: str) -> None:
    """Requeue a job. Slurm signals it before this returns, so a job that requeues itself must save first."""
    run_slurm("scontrol", "requeue", job_id)


def host_names(node_list: str) -> list[str]:
    """Expand a list such as n[1-3],n7."""
    return run_slurm("scontrol", "show", "hostnames", node_list).split()
