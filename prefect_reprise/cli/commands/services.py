"""The commands that start and stop Prefect's own processes."""

from pathlib import Path

from prefect_reprise.cli.output import JsonFlag, Output


def up(*, pool: str = "reprise", as_json: JsonFlag = False) -> int:
    """Start the Prefect server, work pool and worker, and deploy this folder's prefect.yaml.

    Parameters
    ----------
    pool
        The work pool, if not "reprise". On a shared server, each person needs their own.
    """
    from prefect_reprise.services import up_down

    output, facts = Output(as_json), up_down.up(Path.cwd(), pool)
    if facts["ui_url"]:
        output.say(f"Prefect UI: {facts['ui_url']} (private; its password is in {facts['password_file']})")
        output.say("The `prefect` command now uses it, through the profile 'reprise'.")
    else:
        output.say(f"Prefect server: {facts['api_url']}")
    output.say(f"A worker serves the pool '{facts['work_pool']}'.")
    for name in facts["deployments"]:
        output.say(f"Deployed: prefect deployment run {name}")
    for notice in facts["notices"]:
        output.say(notice)
    for run_id in facts["reconnected"]:
        output.say(f"Run {run_id} had lost its flow, and gets a new one.")
    if not Path("prefect.yaml").exists():
        output.say("There is no prefect.yaml here, so nothing new was deployed.")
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
            f"warning: {len(running)} run(s) go on training: {', '.join(running[:5])}. The UI stands still, and a job "
            "that is not queued yet may wait, until `reprise up`. `reprise cancel` stops a run."
        )
    output.result({"stopped": stopped, "running": running})
    return 0
