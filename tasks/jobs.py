"""Querying and stopping a run's allocations, which needs neither Prefect nor Dask."""

import signal
from collections.abc import Collection
from contextlib import suppress

import psutil

from rank_runtime.record.entries import Allocation
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.pid_files import is_alive, local_process
from rank_runtime.slurm import commands
from rank_runtime.slurm.commands import JobStatus


def job_statuses(run: RunFolder, allocations: Collection[Allocation]) -> dict[int, JobStatus]:
    """The status of each allocation that Slurm, or this host, still knows, by its number.

    Raises SlurmError if Slurm does not answer. That says nothing about any job.
    """
    if not allocations:
        return {}
    numbers = {each.number for each in allocations}
    if not run.facts.submits_slurm_jobs:
        return {n: JobStatus("local", "RUNNING") for n in numbers if is_alive(run.supervisor_pid_file(n))}
    # By name, since the id of a job is lost when `sbatch` times out after queueing it.
    marker = f".{run.job_label}."
    ours = {
        int(submission) + int(job.job_id.partition("_")[2] or 0): job
        for job in commands.jobs_of(run.facts.user)
        if marker in job.name and (submission := job.name.rpartition(marker)[2]).isdecimal()
    }
    return {number: ours[number] for number in numbers & ours.keys()}


def stop_jobs(run: RunFolder, jobs: dict[int, JobStatus]) -> None:
    """Ask the allocations to end. Their ranks get SIGTERM, and save."""
    if run.facts.submits_slurm_jobs:
        commands.cancel(job.job_id for job in jobs.values() if not job.is_final)
        return
    for number in jobs:
        if process := local_process(run.supervisor_pid_file(number)):
            with suppress(psutil.Error):
                process.send_signal(signal.SIGTERM)


def stop_all_jobs(run: RunFolder) -> None:
    """Cancel the jobs of a run whose folder is gone. A supervisor notices that by itself, but a queued job cannot."""
    if run.facts.submits_slurm_jobs:
        with suppress(commands.SlurmError):
            ours = (job for job in commands.jobs_of(run.facts.user) if f".{run.job_label}." in job.name)
            commands.cancel(job.job_id for job in ours if not job.is_final)
