"""Trials: runs that mix the code, the config and the environment of a bisection's two runs."""

import shutil
from dataclasses import dataclass

from prefect_reprise.tasks import control
from prefect_reprise.tasks.bisection.case import Case
from prefect_reprise.tasks.bisection.commits import Version
from prefect_reprise.tasks.bisection.configs import ElementConfigs
from prefect_reprise.tasks.bisection.folder import BisectionFolder
from prefect_reprise.tasks.environments.description import Environment
from prefect_reprise.tasks.publish import finish_record
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.code import RecordedCode
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.earlier_files import earlier_files
from prefect_reprise.tasks.runs.origin import plan_like
from prefect_reprise.tasks.runs.plan import Lineage, RunPlan
from prefect_reprise.tasks.runs.rerun import in_environment, rebuild_environment
from prefect_reprise.tasks.status.summary import describe_failure
from rank_runtime.config.elements import Configs
from rank_runtime.config.trees import merged
from rank_runtime.errors import RepriseError
from rank_runtime.record.facts import Part, Rerun
from rank_runtime.record.files import read_json, write_json
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.s3.store import job_url

# A NaN is a result to be judged, and no reason to skip a commit.
_IN_EVERY_TRIAL = {"job": {"recovery": {"on_nan": "warn"}}}
_WORDS = {True: "bad", False: "good", None: "skipped"}


class BisectionCancelled(RepriseError):
    """The user has stopped the bisection, or one of its trials."""


@dataclass(frozen=True)
class Candidate:
    """What one trial is made of."""

    name: str
    code: Version
    configs: ElementConfigs
    environment: Environment


@dataclass(frozen=True)
class Trial:
    """A candidate that has been trained and judged."""

    record: Record
    is_bad: bool | None
    """None if it did not run, and then `problem` says why."""
    problem: str | None


def create_trial(case: Case, candidate: Candidate) -> RunFolder:
    """Return the trial's run, ready to train. On a retry it is the one that the last try has made."""
    if case.folder.cancel_marker.exists():
        raise BisectionCancelled("The bisection was cancelled.")
    number = case.folder.number_of(candidate.name)
    if (run := case.folder.trial(number)).facts_file.exists():
        if not case.folder.outcome_file(number).exists():
            control.resume(run)
        return run
    shutil.rmtree(run.root, ignore_errors=True)
    case.folder.say(f"Trial {number}: {candidate.name}")
    return create_run(plan_trial(case, candidate, number))


def plan_trial(case: Case, candidate: Candidate, number: int) -> RunPlan:
    other, own = (case.bad, case.good) if candidate.code is case.commits.good else (case.good, case.bad)
    good, bad, run = case.good.record.folder.facts, case.bad.record.folder.facts, case.folder.trial(number)
    rebuilt = rebuild_environment(own.record, candidate.environment)
    for text in rebuilt.shortfalls:
        case.folder.say(f"  Not rebuilt: {text}")
    elements = ((element, merged(config, _IN_EVERY_TRIAL)) for element, config in candidate.configs.items())
    configs, inputs = (
        in_environment(Configs.from_elements(elements), rebuilt),
        case.good.inputs | case.bad.inputs,
    )

    plan = plan_like(own.record, configs, inputs, f"reprise bisect {good.run_id} {bad.run_id}", run)
    tree = None if candidate.code.record else case.commits.tree(candidate.code)
    plan.code = RecordedCode(own.record, tree, candidate.code.commit, other.record.folder.facts.input_links)
    plan.part = Part(end_step=case.goal.end_step, only_element=case.goal.only_element)
    plan.start_from.earlier = earlier_files(run, [case.good.record, case.bad.record], configs, inputs)
    plan.lineage = Lineage(
        rerun=Rerun(
            case.folder.plan["good"]["name"], good.run_id, replay=number, not_rebuilt=rebuilt.shortfalls
        ),
        store_address=bad.record and f"{job_url(bad.record)}/job_runs/{run.root.name}",
        runtime_version=bad.runtime_version,  # A trial is to repeat its bits.
    )
    return plan


def judge_trial(case: Case, name: str) -> Trial:
    """Judge a trial that is over, store the outcome, and free its checkpoints."""
    number = case.folder.number_of(name)
    run, path = case.folder.trial(number), case.folder.outcome_file(number)
    if not path.exists():
        ledger = Ledger(run)
        if ledger.is_cancelled:
            raise BisectionCancelled("The bisection was cancelled.")
        if (
            ledger.halt
        ):  # Slurm has refused the job, or the disk is full. The next trial would fare no better.
            raise RepriseError(f"Trial {number} cannot run: {ledger.halt.reason}")
        finish_record(run)
        is_bad, problem = None, describe_failure(ledger, with_detail=False)
        if ledger.run_state() is State.SUCCEEDED:
            is_bad = case.goal.is_bad(case.good.record, Record(run), case.bad.configs)
            problem = "it has given nothing to judge" if is_bad is None else None
        outcome = {"run_id": run.facts.run_id, "name": name, "outcome": _WORDS[is_bad], "problem": problem}
        write_json(path, outcome)
        case.folder.say(f"  {_WORDS[is_bad]}{f', since {problem}' if problem else ''}")
        for element in run.elements:
            for step in (checkpoints := run.checkpoints(element)).steps():
                shutil.rmtree(checkpoints.at(step))
    outcome = read_json(path)
    return Trial(Record(run), {"bad": True, "good": False}.get(outcome["outcome"]), outcome["problem"])


def cancel_bisection(folder: BisectionFolder) -> None:
    """Stop the trial that is running, and let no other start."""
    folder.cancel_marker.touch()
    for facts_file in folder.trials.glob("*/run.json"):
        if not Ledger(run := RunFolder(facts_file.parent)).run_state().is_final:
            control.cancel(run)
