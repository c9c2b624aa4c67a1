"""The `bisect` flow: open both runs → (prepare a trial → train it → judge it), again and again → report."""

from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger
from prefect.states import Cancelled, Completed, Failed

from prefect_reprise.flows import artifacts
from prefect_reprise.flows.decorators import entry_point, uncached_task
from prefect_reprise.flows.flow_run import FLOW_OPTIONS, attach_bisection, attached_bisection
from prefect_reprise.flows.naming import identify_refused
from prefect_reprise.flows.steps import run_steps
from prefect_reprise.flows.stopping import stopping_on_request
from prefect_reprise.tasks.bisection import trials
from prefect_reprise.tasks.bisection.case import Case, create_bisection, runs_to_bisect
from prefect_reprise.tasks.bisection.causes import Search
from prefect_reprise.tasks.bisection.finding import Finding, describe, store_finding
from prefect_reprise.tasks.bisection.folder import BisectionFolder
from prefect_reprise.tasks.bisection.trials import BisectionCancelled, Candidate, Trial
from prefect_reprise.tasks.config.overrides import split_boxes
from prefect_reprise.tasks.config.request import Request
from rank_runtime.errors import RepriseError
from rank_runtime.record.folder import RunFolder


@flow(name="bisect", **FLOW_OPTIONS)
@entry_point
def bisect(
    good: str | None = None,
    bad: str | None = None,
    config: str | None = None,
    overrides: list[str] | None = None,
    project_dir: str | None = None,
    folder: str | None = None,
) -> Any:
    """Find what has made one run differ from another. A retry keeps the trials that are done.

    Args:
        good: A run folder, a run id or a record's s3:// address.
        bad: The run that has regressed, or has other bits.
        config: In place of the two: a config file, whose job's latest regression and last pass are taken.
        overrides: Changes for all trials, such as job.scheduler.slurm.partition=short.
        project_dir: The user's project. By default, the folder in which the flow starts.
        folder: A bisection that `reprise bisect` has prepared. Leave it empty otherwise.
    """
    request = Request(config or "", split_boxes(overrides), project_dir)
    try:
        case = open_runs(good, bad, request, existing=attached_bisection() or folder)
    except RepriseError:
        identify_refused(request, bad)
        raise
    attach_bisection(case.folder, case.bad.record.folder)
    done: list[Trial] = []

    def train(candidate: Candidate) -> Trial:
        number = case.folder.number_of(candidate.name)
        run = prepare_trial(case, number, candidate, wait_for=done[-1:])
        with stopping_on_request(run):
            results = run_steps(run, only_training=True)
        done.append(judge_trial(case, number, candidate.name, wait_for=results))
        return done[-1]

    try:
        finding = Search(case, train).find_cause()
    except RepriseError as error:
        finding = Finding(None, str(error), exit_code=error.exit_code)
        if isinstance(error, BisectionCancelled):
            store_finding(case.folder, finding)
            return Cancelled(message=f"{error} Retry goes on with it.")
    result = report(case, finding, wait_for=done[-1:])
    return (
        Completed(message=describe(result), data=result)
        if finding.cause
        else Failed(message=describe(result))
    )


@uncached_task("open runs")
def open_runs(good: str | None, bad: str | None, request: Request, existing: str | None) -> Case:
    """Check the two runs and decide what to look for, unless that is done."""
    folder = (
        BisectionFolder(Path(existing)) if existing else create_bisection(*runs_to_bisect(good, bad, request))
    )
    get_run_logger().info("Looking for %s, in %s", folder.plan["goal"]["text"], folder.root)
    return Case(folder)


@uncached_task("prepare trial", run_name="prepare trial {number}")
def prepare_trial(case: Case, number: int, candidate: Candidate) -> RunFolder:
    """Make a run of the candidate's code and config, in its environment."""
    get_run_logger().info("Trial %d: %s", number, candidate.name)
    return trials.create_trial(case, candidate)


@uncached_task("judge trial", run_name="judge trial {number}")
def judge_trial(case: Case, number: int, name: str) -> Trial:
    """Say whether the trial is like the good run or like the bad one."""
    trial = trials.judge_trial(case, name)
    get_run_logger().info("Trial %d: %s", number, trial.problem or ("bad" if trial.is_bad else "good"))
    return trial


@uncached_task("report")
def report(case: Case, finding: Finding) -> dict[str, Any]:
    """Store the result in the bisection's folder, show it, and emit its event."""
    result, answer = store_finding(case.folder, finding), str(finding.cause or "unknown")
    get_run_logger().info("%s", describe(result))
    artifacts.emit_job_event(f"reprise.bisection.{answer}", case.bad.record.folder.facts.job_path, result)
    lines = [*describe(result).splitlines(), f"The trials looked for {result['goal']}:"]
    lines += (f"  {each['name']}: {each['outcome']}" for each in result["trials"])
    artifacts.show_text("reprise-bisection", "The cause", answer, lines)
    return result
