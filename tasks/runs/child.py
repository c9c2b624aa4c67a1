"""What the plans of forks and reductions share. Unlike a rerun, such a run behaves as today's format does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from prefect_reprise.tasks.config.references import redact_argument
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.inputs import locate_inputs
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.child_configs import DerivedConfigs, is_job_override
from prefect_reprise.tasks.runs.code import ProjectCode
from prefect_reprise.tasks.runs.earlier_files import earlier_files
from prefect_reprise.tasks.runs.launch import check_code_exists
from prefect_reprise.tasks.runs.origin import Origin, find_inputs, plan_like
from prefect_reprise.tasks.runs.plan import Lineage, RunPlan
from rank_runtime.config.elements import Configs
from rank_runtime.config.schema import job_of
from rank_runtime.config.trees import merged
from rank_runtime.errors import BadInput, Unverifiable
from rank_runtime.record.files import read_yaml


@contextmanager
def refusing() -> Iterator[None]:
    """Where there is no verdict to give, what would make a rerun "unverifiable" is a refusal."""
    try:
        yield
    except Unverifiable as error:
        raise BadInput(str(error).replace("a rerun", "the new run")) from None


def open_parent(origin: Origin, wanted: Callable[[str], bool]) -> tuple[Record, Configs]:
    """Return the parent's record, and its configs with the overrides of `job`."""
    of_job = list(filter(is_job_override, origin.overrides))
    record, configs = replace(origin, overrides=of_job).open(wanted)
    if record.folder.facts.behaviour.always_fills_memory:
        todays = replace(origin, overrides=["job.fill_uninitialized_memory=false", *of_job])
        configs = todays.resolve_configs(configs, {})
    return record, configs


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


def plan_child(
    origin: Origin, record: Record, derived: DerivedConfigs, command: str, today: Path | None
) -> RunPlan:
    """Return the plan of a run with the code in `today`, or else the parent's. It has no checkpoint yet."""
    configs = derived.configs
    inputs = find_inputs(record, job_of(configs.first), origin, BadInput)
    plan = plan_like(record, configs, inputs, command)
    plan.lineage, plan.warnings = Lineage(parent=origin.name_of(record)), derived.warnings
    plan.start_from.links, plan.start_from.earlier = [], earlier_files(plan.folder, [record], configs, inputs)
    launch = plan.launch_info
    launch |= {"deployment": None, "is_scheduled": False, "is_experiment": True}
    launch["args_override"] = [*launch["args_override"], *map(redact_argument, origin.overrides)]
    if today:
        plan.configs = configs.mapped(lambda config: merged(config, {"job": {"code": {"git": None}}}))
        plan.code = ProjectCode.of(Request(launch["args_cfg_path"] or "", project_dir=str(today)), plan.job)
        check_code_exists(plan.configs, plan.code)
        plan.inputs = locate_inputs(plan.job.inputs, today)
    return plan
