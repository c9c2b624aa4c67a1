"""The steps that forks and reductions share: opening the parent, and making the new run's folder."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefect_reprise.tasks import git
from prefect_reprise.tasks.config.references import redact_argument
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.derived.configs import DerivedConfigs, is_job_override
from prefect_reprise.tasks.plan import Plan, check_code_exists
from prefect_reprise.tasks.reruns.earlier_files import earlier_files
from prefect_reprise.tasks.reruns.origin import Origin, complete_derived_run, find_inputs
from prefect_reprise.tasks.reruns.records import Record, is_address
from prefect_reprise.tasks.runs import new_run_folder
from prefect_reprise.tasks.snapshot.create import create_run
from rank_runtime.config.elements import Configs
from rank_runtime.config.paths import absolute
from rank_runtime.config.schema import job_of
from rank_runtime.config.trees import merged
from rank_runtime.errors import BadInput, Unverifiable
from rank_runtime.fence.earlier import Earlier
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import add_note


@contextmanager
def open_parent(origin: Origin, wanted: Callable[[str], bool]) -> Iterator[tuple[Record, Configs]]:
    """Yield the parent's record, and its configs with the overrides of `job`."""
    with_job_overrides = replace(origin, overrides=list(filter(is_job_override, origin.overrides)))
    try:
        with with_job_overrides.open(wanted) as (record, configs):
            yield record, configs
    except Unverifiable as error:  # There is no verdict to give here, so it is a refusal.
        raise BadInput(str(error).replace("a rerun", "the new run")) from None


def todays_project(origin: Origin, record: Record) -> Path:
    """Return the current folder if it has the parent's config or script, else the folder of the parent's launch."""
    facts, name = record.folder.facts, read_yaml(record.folder.launch_info_file)["args_cfg_path"]
    launched_in = Path(facts.live_root, facts.start_folder)
    is_here = name and not Path(name).is_absolute() and (origin.project / name).exists()
    if not is_here and not launched_in.is_dir():
        raise BadInput(
            f"Today's code is not here: {origin.project} has no {name}. Go to the project's folder."
        )
    return origin.project if is_here else launched_in


def create_child(
    origin: Origin,
    record: Record,
    derived: DerivedConfigs,
    command: str,
    today: Path | None,
    inherit: Callable[[RunFolder, Earlier], dict[str, Any]],
) -> RunFolder:
    """Create the run, with the code in `today` or else the parent's.

    `inherit` gets the new folder and its view of the outside, adds the parent's files, and returns more facts.
    """
    parent, configs = record.folder, derived.configs
    inputs = find_inputs(record, job_of(configs.first), origin, BadInput)
    launch = read_yaml(parent.launch_info_file)
    launch |= {"cmd": command, "deployment": None, "is_scheduled": False, "is_experiment": True}
    launch["args_override"] = [*launch["args_override"], *map(redact_argument, origin.overrides)]

    def inherit_all(run: RunFolder) -> dict[str, Any]:
        for number, text in enumerate(derived.warnings):
            add_note(run, f"derived-{number}", text)
        run.restrict_to(parent.root.stat().st_mode if parent.ledger.exists() else 0o700)
        if parent.base_config_file.exists():
            shutil.copyfile(parent.base_config_file, run.base_config_file)
        facts = inherit(run, earlier := earlier_files(run, [record], configs, inputs))
        earlier.store(run)
        return facts | {
            "parent": origin.name if is_address(origin.name) else str(parent.root),
            "launch_info": launch,
            "runtime_version": parent.facts.runtime_version,
        }

    if today:
        return create_run(_plan_in(today, configs, launch["args_cfg_path"]), inherit_all)
    with new_run_folder(Path(job_of(configs.first).run_dir)) as run:
        complete_derived_run(run, record, configs, inputs, command, **inherit_all(run))
    return run


def _plan_in(project: Path, configs: Configs, config_name: str) -> Plan:
    configs = configs.mapped(lambda config: merged(config, {"job": {"code": {"git": None}}}))
    code = job_of(configs.first).code
    root = absolute(code.root, project).resolve() if code.root else git.work_tree(project)
    plan = Plan(configs, [], Request(config_name or "", project_dir=str(project)), root or project, None)
    check_code_exists(plan)
    return plan
