"""`python -m prefect_reprise.schedule.job FOLDER`: queue the successor, launch what is due, and tell Prefect.

It does not wait for the runs, which end by themselves, as any run does that has no flow.
"""

import sys
import time
from pathlib import Path
from typing import Any

from prefect_reprise.schedule.chain import jobs_of, queue_job
from prefect_reprise.schedule.folder import Launch, ScheduleFolder
from prefect_reprise.schedule.report import report
from prefect_reprise.schedule.timetable import Schedule, read_schedules
from prefect_reprise.services.connection import has_user_configured_server
from prefect_reprise.tasks.pipeline import finish
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.history import origin_of
from prefect_reprise.tasks.runs.launch import plan_run
from prefect_reprise.tasks.runs.plan import RunPlan
from prefect_reprise.tasks.runs.rerun import RerunOptions, plan_rerun
from rank_runtime.backoff import Backoff
from rank_runtime.errors import BadInput, RepriseError
from rank_runtime.slurm.commands import SlurmError

_LOOK_AGAIN_AFTER_S = 1800
_SUBMIT_TIMEOUT_S = 600


def main(folder: ScheduleFolder) -> None:
    """One turn of the schedule. A launch that was due several times since the last turn happens once."""
    if not folder.is_on:
        return
    state, now = folder.state(), time.time()
    project, reports = Path(state["project"]), has_user_configured_server()
    try:
        schedules = read_schedules(project)
    except BadInput as error:  # The file may be in the middle of an edit, which must not end the chain.
        _log(str(error))
        _queue_successor(folder, state, now + _LOOK_AGAIN_AFTER_S)
        return
    due = [each for each in schedules if each.next_after(state["done_until"]) <= now]
    times = [each.next_after(now) for each in schedules]
    unfinished = folder.unfinished_runs()
    if not times or due or unfinished or (reports and any(folder.unreported())):
        times.append(now + _LOOK_AGAIN_AFTER_S)
    _queue_successor(folder, state, min(times))
    if folder.is_on:
        folder.set_state(folder.state() | {"done_until": now})
    for each in due:
        _launch(each, project, folder, due=each.next_after(state["done_until"]))
    for run in unfinished:  # As a flow would: a job may have been put off, or lost, or may wait for ever.
        finish(run)
    if reports:
        report([folder])


def _log(text: str) -> None:
    print(time.strftime("%F %T"), text, flush=True)


def _queue_successor(folder: ScheduleFolder, state: dict[str, Any], begin: float) -> None:
    """This comes first, so that no failure of a launch can end the chain."""
    deadline, backoff = time.monotonic() + _SUBMIT_TIMEOUT_S, Backoff(5, 60, share=0.5)
    while time.monotonic() < deadline:
        try:
            # There is one already if this job was requeued, or if `sbatch` gave no answer.
            if not any(job.state == "PENDING" for job in jobs_of(folder)):
                _log(f"the next job is {queue_job(folder, state['options'], begin=begin)}")
            return
        except SlurmError as error:
            problem = (
                f"The schedule of {state['project']} has ended. Run `reprise schedule` there again. {error}"
            )
            backoff.sleep()
    _log(problem)
    folder.add_launch(Launch("train", "schedule", time.time(), error=problem))


def _launch(schedule: Schedule, project: Path, folder: ScheduleFolder, *, due: float) -> None:
    try:
        run = create_run(_plan(schedule, project))
    except (RepriseError, OSError) as error:
        _log(f"{schedule.name}: {error}")
        folder.add_launch(Launch(schedule.flow, schedule.name, due, error=str(error)))
        return
    _log(f"{schedule.name}: run {run.facts.run_id} is in {run.root}")
    folder.add_launch(Launch(schedule.flow, schedule.name, due, run_folder=str(run.root)))
    finish(run, after=None)


def _plan(schedule: Schedule, project: Path) -> RunPlan:
    request, given = schedule.request(project), schedule.parameters
    if schedule.flow == "train":
        return plan_run(request)
    options = RerunOptions(
        **{name: given[name] for name in vars(RerunOptions()) if given.get(name) is not None}
    )
    return plan_rerun(origin_of(given.get("run"), request, baseline=bool(given.get("baseline"))), options)


if __name__ == "__main__":
    main(ScheduleFolder(Path(sys.argv[1])))
