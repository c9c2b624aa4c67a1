"""The commands for a run that has regressed: find the cause, or accept it."""

from prefect_reprise.cli.output import CredentialsOption, JsonFlag, Output
from rank_runtime.backoff import Backoff
from rank_runtime.errors import RepriseError


def accept(run: str, /, *, credentials: CredentialsOption = None, as_json: JsonFlag = False) -> int:
    """Make a run the baseline of its job, against which later runs are judged.

    Parameters
    ----------
    run
        A run folder, a run id or the record's s3:// address.
    """
    from prefect_reprise.tasks.regression.accept import accept as accept_run

    output, accepted = Output(as_json), accept_run(run, credentials)
    output.say(f"Run {accepted['run_id']} is now the baseline of {accepted['job_path']}.")
    output.result(accepted)
    return 0


def bisect(
    good: str,
    bad: str,
    /,
    *overrides: str,
    credentials: CredentialsOption = None,
    detach: bool = False,
    as_json: JsonFlag = False,
) -> int:
    """Find what has made one run differ from another: a commit, a config value, a package, an input, or chance.

    Parameters
    ----------
    good
        A run folder, a run id or the record's s3:// address.
    bad
        The run that has regressed, or has other bits.
    overrides
        Changes for all trials, such as another partition.
    detach
        Return at once, and let the search go on in the background.
    """
    from prefect_reprise.cli.flow_process import FlowProcess
    from prefect_reprise.tasks.bisection.case import create_bisection
    from prefect_reprise.tasks.bisection.finding import describe
    from prefect_reprise.tasks.bisection.trials import cancel_bisection
    from prefect_reprise.tasks.runs.origin import Origin
    from rank_runtime.record.files import check_version, read_json
    from rank_runtime.record.logs import LogFollower, tail

    output, flow = Output(as_json), FlowProcess()
    folder = create_bisection(Origin(good, overrides, credentials), Origin(bad, overrides, credentials))
    output.say(f"Looking for {folder.plan['goal']['text']}.\nThe trials are in {folder.root}")
    flow.start_in(folder.root)
    if detach:
        output.say(
            f"It goes on. {folder.progress_log} shows how far it is, and {folder.result_file.name} the end."
        )
        output.result({"folder": str(folder.root)})
        return 0
    log, backoff = LogFollower(folder.progress_log), Backoff(0.2, 5)
    try:
        while flow.is_running and not folder.result_file.exists():
            backoff.sleep()
            for line in log.new_lines():
                output.say(line)
                backoff.reset()
    except KeyboardInterrupt:
        output.say("Stopping. Retry in the Prefect UI goes on with it.")
        cancel_bisection(folder)
        raise
    flow.wait()
    for line in log.new_lines(is_finished=True):
        output.say(line)
    if not folder.result_file.exists():
        raise RepriseError(
            f"The flow ended before the search did. The end of {folder.flow_log}:\n{tail(folder.flow_log, 3)}"
        )
    result = check_version(read_json(folder.result_file), folder.result_file)
    output.say(describe(result))
    output.result(result)
    return int(result["exit_code"])
