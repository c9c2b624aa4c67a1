"""Starting, continuing and ending the chain of Slurm jobs that keeps a project's schedules."""

import math
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect_reprise.schedule.folder import ScheduleFolder
from prefect_reprise.schedule.timetable import Schedule, read_schedules
from prefect_reprise.tasks.config.overrides import apply_overrides, parse_override
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.config.validation import validate_job
from prefect_reprise.tasks.find import reprise_home, user_name
from prefect_reprise.tasks.runs.launch import draft_plan
from prefect_reprise.tasks.schedulers import batch_script
from rank_runtime.config.elements import Stage
from rank_runtime.config.trees import merged
from rank_runtime.errors import BadInput
from rank_runtime.record.files import write_atomically
from rank_runtime.slurm import commands
from rank_runtime.slurm.commands import JobStatus, SlurmError
from rank_runtime.slurm.reasons import explain_pending, fix_for_pending, fix_for_refusal

_MINUTES = 30
_SMALL_JOB = {"cpus_per_task": 1, "mem_gb": 4}


def turn_on(project: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Queue the first job, in place of any that waits. `overrides` change what the small job asks Slurm for."""
    if not (schedules := read_schedules(project)):
        raise BadInput(f"{project / 'prefect.yaml'} has no active schedule.")
    folder, now = ScheduleFolder.of(project), time.time()
    options = _options(project, schedules, overrides)
    earlier = jobs_of(folder)
    try:
        job_id = queue_job(folder, options, begin=min(each.next_after(now) for each in schedules))
    except SlurmError as error:
        raise BadInput(f"Slurm rejected {folder.script}:\n{error}\n{fix_for_refusal(str(error))}") from None
    folder.set_state({"project": str(project), "options": options, "done_until": now})
    commands.cancel(job.job_id for job in earlier if job.state == "PENDING")
    return {
        "job_id": job_id,
        "log": str(folder.log),
        "next": [{"name": each.name, "time": each.next_after(now)} for each in schedules],
    }


def turn_off(project: Path) -> bool:
    """Returns whether there was a schedule. Runs that it has launched go on."""
    folder = ScheduleFolder.of(project)
    was_on = folder.is_on
    folder.turn_off()
    commands.cancel(job.job_id for job in jobs_of(folder) if job.state == "PENDING")
    return was_on


def describe_schedule(project: Path) -> str:
    """Say who keeps the schedules of a project for which they are turned on."""
    problem = None
    with suppress(SlurmError):
        jobs = jobs_of(ScheduleFolder.of(project))
        stuck = (explain_pending(job.reason) for job in jobs if fix_for_pending(job.reason, None))
        problem = next((f"would wait for ever: {each}" for each in stuck), None) if jobs else "is gone"
    if problem:
        return (
            f"warning: Nothing keeps this project's schedules, since its Slurm job {problem}. Run `reprise schedule`, "
            "or `reprise schedule --off` and `reprise up` to leave them to Prefect."
        )
    return "Slurm keeps this project's schedules, so they are paused in Prefect."


def jobs_of(folder: ScheduleFolder) -> list[JobStatus]:
    return [job for job in commands.jobs_of(user_name()) if job.name == folder.job_name and not job.is_final]


def _options(project: Path, schedules: Sequence[Schedule], overrides: Sequence[str]) -> dict[str, object]:
    """The job goes where the first config's do, but asks for little."""
    site = Site()
    requests = (each.request(project) for each in schedules if each.parameters.get("config"))
    if not (jobs := [draft_plan(request, site).job for request in requests]):
        raise BadInput(
            "No scheduled deployment has a `config`, from which to take the account and the partition."
        )
    for job in (job for job in jobs if job.scheduler.launcher_in_effect not in ("dask", "sbatch")):
        raise BadInput(
            f"{job.path} would train inside the small job that launches it. Set job.scheduler.mode=slurm."
        )
    for text in (text for text in overrides if not text.lstrip("+").startswith("job.scheduler.slurm.")):
        raise BadInput(
            f"{text}: only job.scheduler.slurm.* applies to the small job. The runs' go into prefect.yaml."
        )
    place = jobs[0].scheduler.slurm.model_dump(include={"partition", "account", "qos"})
    partition = site.slurm.usable_partition(jobs[0].scheduler.slurm)
    minutes = min(_MINUTES, partition.max_minutes or _MINUTES) if partition else _MINUTES
    small = {
        "run_name": "schedule",
        "device_type": "cpu",
        "scheduler": {"slurm": place | _SMALL_JOB | {"time": minutes}},
    }
    changes = apply_overrides({}, map(parse_override, overrides)).get("job", {})
    return batch_script.request(validate_job(merged(small, changes)), None, Stage.ARRAY)


def queue_job(folder: ScheduleFolder, options: dict[str, object], *, begin: float) -> str:
    """Submit a job that starts at `begin` or later, with this process's environment."""
    own = {
        "job-name": folder.job_name,
        "begin": f"now+{max(0, math.ceil(begin - time.time()))}",  # A date would be read in the cluster's time zone.
        "requeue": True,
        "chdir": folder.root,
        "output": str(folder.log).replace("%", "%%"),
        "open-mode": "append",
    }
    script = batch_script.assemble(
        options | own, [], [sys.executable, "-P", "-m", "prefect_reprise.schedule.job", str(folder.root)]
    )
    write_atomically(folder.script, script)
    # Unlike a run's jobs, this one may report to the user's Prefect server.
    prefect = {name: value for name, value in os.environ.items() if name.startswith("PREFECT_")}
    env = batch_script.submit_environment(script) | prefect | {"REPRISE_HOME": str(reprise_home())}
    return commands.submit(folder.script, env)
