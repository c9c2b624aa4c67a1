"""Reductions: new runs that take their parent's finished elements, and run today's reducer over them."""

import os
import re
import shutil
from pathlib import Path

from prefect_reprise.tasks.records import is_needed_to_compare
from prefect_reprise.tasks.runs.child import open_parent, plan_child, refusing, todays_project
from prefect_reprise.tasks.runs.child_configs import DerivedConfigs, derive_configs
from prefect_reprise.tasks.runs.origin import Origin
from prefect_reprise.tasks.runs.plan import RunPlan
from rank_runtime.config.elements import Config, Configs
from rank_runtime.config.paths import nearest_folder
from rank_runtime.errors import BadInput
from rank_runtime.outputs import contents
from rank_runtime.outputs.journal import place_of
from rank_runtime.outputs.written import all_outputs
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import State


@refusing()
def plan_reduction(origin: Origin) -> RunPlan:
    """The run gets copies of what the parent's finished elements have written."""
    for text in origin.overrides:
        if text.lstrip("+~").startswith(("runner", "script")):
            raise BadInput(
                f"{text}: nothing is trained again, so only reducer.* and job.* can change. See `reprise fork`."
            )
    record, stored = open_parent(origin, is_needed_to_compare)
    parent, today = record.folder, todays_project(origin, record)
    finished = {row.element: row for row in record.summary.elements if row.state is State.SUCCEEDED}
    if not finished or parent.facts.part.leaves_out_steps:
        raise BadInput(
            f"No element of {parent.facts.run_id} has trained to its end, so there is nothing to reduce."
        )
    derived = derive_configs(origin, record, stored, list(finished), today)
    if "reducer" not in derived.configs.first:
        raise BadInput("The config has no reducer. Add one to it, or pass +reducer._target_=module.Class.")

    def as_trained(index: int) -> Config:
        return stored.of(index) | {key: derived.configs.of(index)[key] for key in ("job", "reducer")}

    configs = Configs.from_elements((index, as_trained(index)) for index in finished)
    plan = plan_child(origin, record, DerivedConfigs(configs, []), origin.command("reduce"), today)
    plan.lineage.is_reduction = True
    _copy_outputs(parent, plan, list(finished))
    _show_outside_outputs(parent, plan, list(finished))
    for row in finished.values():
        plan.add_past_attempts(parent, row, has_succeeded=True)
    if len(finished) < len(parent.elements):
        plan.warnings.append(
            f"Only {len(finished)} of {len(parent.elements)} elements have succeeded. "
            "The reducer finds their indices in rt.context().elements."
        )
    return plan


def _copy_outputs(parent: RunFolder, plan: RunPlan, elements: list[int]) -> None:
    """They are copies and not links, since a reducer may overwrite what it reads."""
    run, outputs, wanted = plan.folder, all_outputs(parent), {None, *elements}
    others = {each.path for each in outputs} - {each.path for each in outputs if each.element in wanted}
    files = [path for path in contents.results(parent) if path not in others]
    for element in elements:
        files += (
            path
            for path in contents.journaled_files(parent, element)
            if path.is_relative_to(parent.root / "work")
        )
        files += [*contents.outputs(parent, element), *contents.runner_checkpoints(parent, element)]
        files += [
            *parent.evaluated(element).glob("*"),
            *parent.metrics(element, 0).parent.glob("*"),
            *parent.cluster_env(element, 0).parent.glob("*.yaml"),
        ]
    size = sum(path.stat().st_size for path in set(files))
    free = shutil.disk_usage(nearest_folder(run.root)).free
    if size > free:
        raise BadInput(
            f"The reducer gets a copy of the run's results, {size / 1e9:.1f} GB, and {run.root.parent} has "
            f"{free / 1e9:.1f} GB free. See `reprise clean`, or name another job.run_dir."
        )
    plan.start_from.copies += ((path, run.root / path.relative_to(parent.root)) for path in set(files))


def _show_outside_outputs(parent: RunFolder, plan: RunPlan, elements: list[int]) -> None:
    """Let the reducer read them where they lie. It gets a copy only of those that it changes."""
    run, earlier = plan.folder, plan.start_from.earlier
    assert earlier is not None
    wanted = {None, *elements}
    outputs = [each for each in all_outputs(parent) if place_of(each.name) and each.element in wanted]
    in_place = {
        each.name: each for each in outputs if each.path and not each.path.is_relative_to(parent.all_kept)
    }
    for output in {each.name: in_place.get(each.name, each) for each in outputs}.values():
        if not output.path:
            if output.is_link:  # A record on S3 has none.
                continue
            raise BadInput(f"{output.label}, which the run wrote, has since been changed or deleted.")
        place = re.sub(rf"\b{re.escape(parent.facts.run_id)}\b", run.root.name, output.label)
        earlier.reveal(place)
        earlier.folders.add(os.path.dirname(place))
        if parent.ledger.exists():
            earlier.restored[place] = (str(output.path), output.size)
        else:  # What was fetched is deleted afterwards.
            plan.start_from.copies.append((output.path, Path(f"{run.outside}{place}")))
