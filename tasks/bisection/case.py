"""The two runs of a bisection: checking them, storing them in its folder, and opening them again."""

import secrets
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.bisection.commits import Commits
from prefect_reprise.tasks.bisection.configs import ElementConfigs
from prefect_reprise.tasks.bisection.folder import BisectionFolder
from prefect_reprise.tasks.bisection.goal import Goal, goal_in_files, goal_in_training, has_result
from prefect_reprise.tasks.config.inline_secrets import load_inline_secrets
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.environments.description import Environment
from prefect_reprise.tasks.find import look_up_run
from prefect_reprise.tasks.records import (
    Record,
    is_address,
    is_needed_to_compare,
    is_needed_to_compare_training,
)
from prefect_reprise.tasks.runs.history import history_of, last_passed
from prefect_reprise.tasks.runs.launch import draft_plan
from prefect_reprise.tasks.runs.origin import Origin, find_inputs
from prefect_reprise.tasks.runs.rerun import check_repeatable
from rank_runtime.config.elements import Configs
from rank_runtime.config.schema import job_of
from rank_runtime.errors import BadInput, Unverifiable
from rank_runtime.record.files import with_version, write_yaml
from rank_runtime.record.folder import RunFolder

_SIDES = ("good", "bad")


@dataclass(frozen=True)
class Side:
    """One of the two runs."""

    record: Record
    configs: Configs
    """With the bisection's overrides."""
    inputs: dict[str, Path]
    environment: Environment


class Case:
    """All that the search and its trials need to know."""

    def __init__(self, folder: BisectionFolder) -> None:
        self.folder = folder
        self.good, self.bad = map(self._open, _SIDES)
        self.goal = Goal(**folder.plan["goal"])
        shutil.rmtree(folder.trees, ignore_errors=True)  # An earlier try may have left one half written.
        self.commits = Commits(self.good.record, self.bad.record, Path(folder.plan["project"]), folder.trees)

    def __repr__(self) -> str:
        return f"Case({self.folder!r})"

    def _open(self, side: str) -> Side:
        stored = self.folder.plan[side]
        run = RunFolder(Path(stored["folder"]))
        load_inline_secrets(run)
        inputs = {name: Path(path) for name, path in stored["inputs"].items()}
        return Side(Record(run), Configs(**stored["configs"]), inputs, Environment.of_run(run))

    @property
    def elements(self) -> list[int]:
        """The elements that a trial trains."""
        if self.goal.only_element is not None:
            return [self.goal.only_element]
        return sorted({*self.good.record.folder.elements} & {*self.bad.record.folder.elements})

    def configs_of(self, side: Side) -> ElementConfigs:
        return {element: side.configs.of(element) for element in self.elements}


def runs_to_bisect(good: str | None, bad: str | None, request: Request) -> tuple[Origin, Origin]:
    """Return the runs that the `bisect` flow is given: two by name, or a job's last pass and next regression."""
    if good and bad:  # The form has filled in `config` too.
        return Origin(good, request.overrides, None, request.project_dir), Origin(
            bad, request.overrides, None, request.project_dir
        )
    if good or bad or not request.config:
        raise BadInput("Give `good` and `bad`, or else `config`, whose job's latest regression is bisected.")
    job = draft_plan(request, Site()).job
    history = {entry.run_id: entry for entry in history_of(job)}
    regressed = [
        each for each in history.values() if each.regression == "regressed" and each.baseline in history
    ]
    if not regressed:
        raise BadInput(
            f"No run of {job.path} in {job.store.url or job.run_dir} has regressed against a baseline."
        )
    latest = sorted(regressed, key=lambda entry: not entry.is_experiment)[-1]
    earlier = [each for each in history.values() if each.timestamp < latest.timestamp]
    overrides = [f"job.run_dir={job.run_dir}", *request.overrides]
    first, second = (
        Origin(entry.reproduce_dir, overrides, job.store.credentials, request.project_dir)
        for entry in (last_passed(earlier, history[str(latest.baseline)]), latest)
    )
    return first, second


def create_bisection(good: Origin, bad: Origin) -> BisectionFolder:
    """Check the two runs, decide what to look for, and make the folder. Nothing is trained yet."""
    origins = [_here_if_possible(good), _here_if_possible(bad)]
    for wanted in (is_needed_to_compare_training, is_needed_to_compare):
        opened = [origin.open(wanted, rebuilds=True) for origin in origins]
        (before, _), (after, configs) = opened
        _check(before, after)
        needs_files = wanted is is_needed_to_compare
        if goal := goal_in_files(before, after) if needs_files else goal_in_training(before, after, configs):
            return _write_folder(goal, origins, opened)
    raise BadInput(
        f"There is nothing to bisect: {bad.name} breaks no limit, and does not differ from {good.name}."
    )


def _here_if_possible(origin: Origin) -> Origin:
    run = look_up_run(origin.name) if is_address(origin.name) else None
    return Origin(str(run.root), origin.overrides, origin.credentials, origin.project_dir) if run else origin


def _check(good: Record, bad: Record) -> None:
    good_id, bad_id = good.folder.facts.run_id, bad.folder.facts.run_id
    if good_id == bad_id:
        raise BadInput(f"Both are run {good_id}. Name the good run, and then the bad one.")
    if (state := good.summary.state) != "succeeded":
        raise BadInput(f"The good run, {good_id}, is {state}. Name one that has succeeded.")
    if (state := bad.summary.state) in ("pending", "running"):
        raise BadInput(f"The bad run, {bad_id}, is {state}. Wait for its end, or cancel it.")
    if state == "failed" and not has_result(bad):
        raise BadInput(f"The bad run, {bad_id}, has no result to search for: {bad.summary.reason}")
    if {*good.folder.elements}.isdisjoint(bad.folder.elements):
        raise BadInput(f"Runs {good_id} and {bad_id} have no element in common.")


def _write_folder(
    goal: Goal, origins: Sequence[Origin], opened: Sequence[tuple[Record, Configs]]
) -> BisectionFolder:
    name = f"bisect-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    folder = BisectionFolder(Path(job_of(opened[1][1].first).run_dir).resolve() / name)
    plan: dict[str, Any] = {"goal": asdict(goal), "project": str(origins[1].project)}
    for side, origin, (record, configs) in zip(_SIDES, origins, opened, strict=True):
        check_repeatable(origin.name, record, configs)
        if record.folder.facts.fork:
            raise BadInput(
                f"{origin.name} is a fork, and a bisection trains from step 0. Name runs that did."
            )
        inputs = find_inputs(record, job_of(configs.first), origin, Unverifiable)
        plan[side] = {
            "name": origin.name,
            "folder": str(folder.fetched(side) if is_address(origin.name) else record.folder.root),
            "configs": asdict(configs),
            "inputs": {name: str(path) for name, path in inputs.items()},
        }
    try:
        folder.root.mkdir(parents=True)
    except OSError as error:
        raise BadInput(
            f"{folder.root}: {error.strerror}. Name a job.run_dir that you can write to."
        ) from None
    (folder.root / ".gitignore").write_text("*\n")
    for side, origin, (record, _) in zip(_SIDES, origins, opened, strict=True):
        if is_address(origin.name):
            shutil.move(record.folder.root, folder.fetched(side))
    write_yaml(folder.plan_file, with_version(plan))
    return folder
