"""Reductions: new runs that take their parent's finished elements, and run today's reducer over them."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.derived.configs import derive_configs
from prefect_reprise.tasks.derived.create import create_child, open_parent, todays_project
from prefect_reprise.tasks.outputs.outputs import outputs_of
from prefect_reprise.tasks.reruns.continuation import enter_past_attempts
from prefect_reprise.tasks.reruns.origin import Origin
from prefect_reprise.tasks.reruns.records import Record, is_needed_to_compare
from rank_runtime.config.elements import Config, Configs
from rank_runtime.errors import BadInput
from rank_runtime.record import contents
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, add_note


def create_reduction(origin: Origin) -> RunFolder:
    """Create the folder of a reduction, with copies of what the parent's finished elements have written."""
    for text in origin.overrides:
        if text.lstrip("+~").startswith(("runner", "script")):
            raise BadInput(
                f"{text}: nothing is trained again, so only reducer.* and job.* can change. See `reprise fork`."
            )
    with open_parent(origin, is_needed_to_compare) as (record, stored):
        parent, today = record.folder, todays_project(origin, record)
        finished = {row["index"]: row for row in record.summary["elements"] if row["state"] == "succeeded"}
        if not finished or (parent.facts.rerun and parent.facts.rerun.is_partial):
            raise BadInput(
                f"No element of {parent.facts.run_id} has trained to its end, so there is nothing to reduce."
            )
        derived = derive_configs(origin, record, stored, list(finished), today)
        if "reducer" not in derived.configs.first:
            raise BadInput(
                "The config has no reducer. Add one to it, or pass +reducer._target_=module.Class."
            )

        def as_trained(index: int) -> Config:
            return stored.of(index) | {key: derived.configs.of(index)[key] for key in ("job", "reducer")}

        configs = Configs.from_elements((index, as_trained(index)) for index in finished)

        def inherit(run: RunFolder, own_places: dict[str, str]) -> dict[str, Any]:
            _copy_outputs(record, run, list(finished), own_places)
            if len(finished) < len(parent.elements):
                text = (
                    f"Only {len(finished)} of {len(parent.elements)} elements have succeeded. "
                    "The reducer finds their indices in rt.context().elements."
                )
                add_note(run, "partial", text)
            return {"is_reduction": True}

        derived = replace(derived, configs=configs, warnings=[])
        run = create_child(origin, record, derived, origin.command("reduce"), today, inherit)
        ledger = Ledger(run)
        for index, row in finished.items():
            enter_past_attempts(ledger, index, row["attempts"], has_succeeded=True)
    return run


def _copy_outputs(record: Record, run: RunFolder, elements: list[int], own_places: dict[str, str]) -> None:
    """They are copies and not links, since a reducer may overwrite what it reads."""
    parent = record.folder
    files = contents.results(parent)
    for element in elements:
        files += [*contents.outputs(parent, element), *contents.runner_checkpoints(parent, element)]
        files += [
            *parent.metrics(element, 0).parent.glob("*"),
            *parent.cluster_env(element, 0).parent.glob("*.yaml"),
        ]
    copies = {run.root / path.relative_to(parent.root): path for path in files}
    for output in outputs_of(parent, record.end, {}).outputs:
        own = own_places.get(output.place, output.path.replace(parent.facts.run_id, run.root.name))
        for name in output.files if own != output.path else ():
            if not (path := output.intact(name)):
                raise BadInput(
                    f"{output.path}{name}, which the run wrote, has since been changed or deleted."
                )
            copies[Path(own + name)] = path
    size, free = sum(path.stat().st_size for path in copies.values()), shutil.disk_usage(run.root).free
    if size > free:
        raise BadInput(
            f"The reducer gets a copy of the run's results, {size / 1e9:.1f} GB, and {run.root.parent} has "
            f"{free / 1e9:.1f} GB free. See `reprise clean`, or name another job.run_dir."
        )
    for copy, path in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, copy)
