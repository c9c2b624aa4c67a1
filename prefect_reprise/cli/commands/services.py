"""The commands that start and stop Prefect's own processes, or keep the schedules without them."""

import time
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from prefect_reprise.cli.output import JsonFlag, Output


def up(*, pool: str = "reprise", as_json: JsonFlag = False) -> int:
    """Start the Prefect server, work pool and worker, and deploy this folder's prefect.yaml.

    Parameters
    ----------
    pool
        The work pool, if not "reprise". On a shared server, each person needs their own.
    """
    from prefect_reprise.schedule.chain import describe_schedule
    from prefect_reprise.schedule.folder import ScheduleFolder
    from prefect_reprise.schedule.report import report
    from prefect_reprise.services import up_down

    output = Output(as_json)
    scheduled = [Path(each.state()["project"]) for each in ScheduleFolder.all() if each.is_on]
    facts = up_down.up(Path.cwd(), pool, kept_by_slurm=scheduled)
    if Path.cwd() in scheduled:
        facts["notices"].append(describe_schedule(Path.cwd()))
    if facts["ui_url"]:
        output.say(f"Prefect UI: {facts['ui_url']} (private; its password is in {facts['password_file']})")
        output.say(
            "The `prefect` command would send that password to your proxy. "
            f"To use it, run `{facts['proxy_fix']}` and `reprise up`."
            if facts["proxy_fix"]
            else "The `prefect` command now uses it, through the profile 'reprise'."
        )
    else:
        output.say(f"Prefect server: {facts['api_url']}")
    output.say(f"A worker on {facts['worker_host']} serves the pool '{facts['work_pool']}'.")
    for name in facts["deployments"]:
        output.say(f"Deployed: prefect deployment run {name}")
    for notice in facts["notices"]:
        output.say(notice)
    for run_id in facts["reconnected"]:
        output.say(f"Run {run_id} had lost its flow, and gets a new one.")
    if not Path("prefect.yaml").exists():
        output.say("There is no prefect.yaml here, so nothing new was deployed.")
    facts["reported"] = report(ScheduleFolder.all())
    for name in facts["reported"]:
        output.say(f"Added to the history: {name}")
    output.result(facts)
    return 0


def down(*, as_json: JsonFlag = False) -> int:
    """Stop the worker and the server that Reprise started. Training goes on."""
    from prefect_reprise.services import up_down

    output, (stopped, running) = Output(as_json), up_down.down()
    output.say(
        f"Stopped the Prefect {' and '.join(stopped)}."
        if stopped
        else "Nothing that Reprise started is running."
    )
    if running:
        output.say(
            f"warning: {len(running)} run(s) go on training: {', '.join(running[:5])}. The UI stands still "
            "until `reprise up`. `reprise cancel` stops a run."
        )
    output.result({"stopped": stopped, "running": running})
    return 0


def schedule(
    *overrides: Annotated[str, Parameter(name="OVERRIDE")], off: bool = False, as_json: JsonFlag = False
) -> int:
    """Have Slurm keep the schedules of this folder's prefect.yaml, with no process on a login node.

    Parameters
    ----------
    overrides
        job.scheduler.slurm.* for the small job that launches the runs, such as a partition without GPUs.
    off
        End that. Runs that have been launched go on.
    """
    from prefect_reprise.schedule import chain
    from prefect_reprise.services.daemons import Daemon

    output, worker = Output(as_json), Daemon("worker")
    if off:
        was_on = chain.turn_off(Path.cwd())
        output.say(
            "Slurm no longer keeps this folder's schedules."
            if was_on
            else "Slurm keeps no schedule of this folder."
        )
        output.result({"job_id": None, "log": None, "next": []})
        return 0
    facts = chain.turn_on(Path.cwd(), overrides)
    for each in facts["next"]:
        output.say(
            f"{each['name']} runs next at {time.strftime('%F %H:%M %Z', time.localtime(each['time']))}."
        )
    output.say(
        f"Slurm job {facts['job_id']} waits for the first, and queues its successor. They log to {facts['log']}"
    )
    if worker.is_running or worker.other_host:
        output.say(
            "warning: A Prefect worker is up, and would run them too. Run `reprise up` here, or `reprise down`."
        )
    output.result(facts)
    return 0
