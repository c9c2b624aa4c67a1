"""The commands that need only the run folder and Slurm."""

from typing import Annotated

from cyclopts import Parameter

from prefect_reprise.cli.output import CredentialsOption, ElementsOption, JsonFlag, Output
from rank_runtime.backoff import Backoff
from rank_runtime.config.elements import Stage
from rank_runtime.errors import BadInput


def status(run: str, /, *, credentials: CredentialsOption = None, as_json: JsonFlag = False) -> int:
    """Show where a run stands.

    Parameters
    ----------
    run
        A run folder, a run id or the record's s3:// address.
    """
    from prefect_reprise.cli.tables import elements_table, queued_jobs, survived_faults, warnings
    from prefect_reprise.tasks.results.reader import open_run

    output, summary = Output(as_json), open_run(run, credentials).summary()
    if as_json:
        output.result(summary.as_json())
        return 0
    run_id = summary.run_id
    if summary.reason:
        output.say(summary.reason)
    has_regressed = summary.regression is not None and summary.regression.verdict == "regressed"
    state = summary.state + ", but has regressed" * has_regressed
    output.say(f"Run {run_id} of {summary.job_path}: {state}\nFolder: {summary.run_dir}")
    output.say(f"Record: {summary.record or 'local only'}")
    output.console.print(elements_table(summary), soft_wrap=False)
    if summary.time:
        output.say(summary.time.describe())
    if summary.wandb:
        output.say(f"W&B: {summary.wandb}")
    if summary.verdict:
        output.say(f"Verdict on {summary.rerun_of}: {summary.verdict}")
    if summary.regression:
        output.say(summary.regression.describe(run_id))
    for line in [
        *summary.describe_evaluations(),
        *queued_jobs(summary),
        *survived_faults(summary),
        *warnings(summary),
    ]:
        output.say(line)
    if unsynced := summary.unsynced:
        output.say(
            f"Not on S3 yet: {len(unsynced)} file(s), such as {unsynced[0]}. `reprise sync {run_id}` sends them."
        )
    if summary.state == "failed" and summary.hint:
        output.say(summary.hint)
    if summary.state in ("pending", "running") and summary.has_flow is False:
        resume = f"`reprise resume {run_id}`"
        what = (
            f"What is left waits for {resume}"
            if summary.needs_resume
            else f"Its jobs go on, and {resume} starts one"
        )
        output.say(f"No flow is watching this run. {what}.")
    return 0


def logs(
    run: str,
    /,
    *,
    element: Annotated[str, Parameter(name=["--element", "-e"])] = "0",
    rank: Annotated[int, Parameter(name=["--rank", "-r"])] = 0,
    follow: Annotated[bool, Parameter(name=["--follow", "-f"])] = False,
) -> int:
    """Print what a rank has printed, attempt after attempt.

    Parameters
    ----------
    run
        A run folder or a run id.
    element
        An element's index, or "reducer".
    rank
        The rank within it.
    follow
        Keep printing until the element is over.
    """
    from prefect_reprise.cli.output import print_error
    from prefect_reprise.tasks.control import describe_elements
    from prefect_reprise.tasks.find import find_run
    from rank_runtime.config.elements import REDUCER
    from rank_runtime.record.binding import current_job_config
    from rank_runtime.record.entries import Outcome
    from rank_runtime.record.ledger import Ledger
    from rank_runtime.record.logs import LogFollower

    ledger = Ledger(folder := find_run(run))
    index = REDUCER if element == "reducer" else int(element) if element.isdecimal() else None
    if index is None or index not in folder.elements_and_reducer:
        reducer = " and reducer" if folder.facts.has_reducer else ""
        raise BadInput(f"--element {element}: this run has {describe_elements(folder)}{reducer}.")
    if rank not in range(world_size := current_job_config(ledger).shape(Stage.of(index)).world_size):
        raise BadInput(f"--rank {rank}: this element has ranks 0 to {world_size - 1}.")
    attempt, log = 0, LogFollower(folder.attempt(index, 0).log(rank))
    backoff = Backoff(0.3, 5)
    while True:
        is_finished = ledger.get(Outcome, index, attempt) is not None
        while lines := log.new_lines(is_finished=is_finished or not follow):
            print("\n".join(lines), flush=True)
            backoff.reset()
        if is_finished and ledger.num_attempts(index) > attempt + 1:
            attempt += 1
            log = LogFollower(folder.attempt(index, attempt).log(rank))
            print_error(f"--- attempt {attempt} ---")
        elif not follow or ledger.state(index).is_final or ledger.run_state().is_final:
            return 0
        else:
            backoff.sleep()
            ledger.refresh()


def cancel(run: str, /, *, element: ElementsOption = None, as_json: JsonFlag = False) -> int:
    """Stop a run. Its ranks save first, so that `reprise resume` can go on from there.

    Parameters
    ----------
    run
        A run folder or a run id.
    element
        Cancel only these elements, as in 2,5. The others go on.
    """
    from prefect_reprise.tasks import control
    from prefect_reprise.tasks.find import find_run
    from prefect_reprise.tasks.status import summary as report

    output, folder = Output(as_json), find_run(run)
    if element:
        control.cancel_elements(folder, element)
    else:
        control.cancel(folder)
    summary = report.status(folder)
    if element:
        for row in (row for row in summary.elements if row.index in element):
            revive = f"`reprise resume {summary.run_id} --element {row.index}` goes on with it"
            state = "has already succeeded" if row.state == "succeeded" else f"is cancelled. {revive}"
            output.say(f"Element {row.index} {state}.")
    elif summary.state == "succeeded":
        output.say(f"Run {summary.run_id} has already succeeded.")
    else:
        output.say(f"Run {summary.run_id} is cancelled. `reprise resume {summary.run_id}` goes on with it.")
    output.result(summary.as_json())
    return 0


def sync(run: str, /, *, quick: bool = False, as_json: JsonFlag = False) -> int:
    """Repair a run's folder and its S3 copy, each from the other, by the recorded digests.

    Parameters
    ----------
    run
        A run folder or a run id.
    quick
        Trust the digests that are stored with the objects, and read none back.
    """
    from prefect_reprise.tasks import repair
    from prefect_reprise.tasks.find import find_run
    from prefect_reprise.tasks.status import summary as report
    from rank_runtime.s3.mirror import UploadCheck

    output, folder = Output(as_json), find_run(run)
    repairs = repair.sync(folder, UploadCheck.STORED_DIGEST if quick else UploadCheck.CONTENT)
    summary = report.status(find_run(str(folder.root)))
    for names, text in (
        (repairs.restored, "Restored {} missing or damaged file(s) from S3"),
        (repairs.repaired, "Repaired {} missing or damaged object(s)"),
        (repairs.lost, "Neither the folder nor S3 has {} file(s) as recorded"),
    ):
        if names:
            output.say(f"{text.format(len(names))}: {', '.join(names[:5])}")
    if repairs.restored and folder.replaced.exists():
        output.say(f"What stood in their place is in {folder.replaced}.")
    if repairs.lost:
        output.result(summary.as_json() | vars(repairs))
        return 1
    if summary.state in ("pending", "running"):
        output.say(
            f"{folder.facts.record} has what the run has written so far, but for files that are in use."
        )
    else:
        how = "by the stored digests; no object was read back" if quick else "and its objects were read back"
        output.say(f"{folder.facts.record} is level with the folder, {how}.")
    output.result(summary.as_json() | vars(repairs))
    return 0
