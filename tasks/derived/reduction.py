"""Reductions: new runs that take their parent's finished elements, and run today's reducer over them."""

import os
import re
import shutil
from dataclasses import replace
from typing import Any

from prefect_reprise.tasks.derived.configs import derive_configs
from prefect_reprise.tasks.derived.create import create_child, open_parent, todays_project
from prefect_reprise.tasks.reruns.continuation import enter_past_attempts
from prefect_reprise.tasks.reruns.origin import Origin
from prefect_reprise.tasks.reruns.records import Record, is_needed_to_compare
from rank_runtime.config.elements import Config, Configs
from rank_runtime.errors import BadInput
from rank_runtime.fence.earlier import Earlier
from rank_runtime.fence.walk import make_folders
from rank_runtime.record import contents
from rank_runtime.record.folder import REDUCER, RunFolder
from rank_runtime.record.journal import place_of
from rank_runtime.record.ledger import Ledger, add_note
from rank_runtime.record.outputs import all_outputs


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

        def inherit(run: RunFolder, earlier: Earlier) -> dict[str, Any]:
            _copy_outputs(record, run, list(finished))
            _show_outside_outputs(parent, run, earlier)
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


def _copy_outputs(record: Record, run: RunFolder, elements: list[int]) -> None:
    """They are copies and not links, since a reducer may overwrite what it reads."""
    parent = record.folder
    files = contents.results(parent)
    for element in elements:
        files += (
            path
            for path in contents.journaled_files(parent, element)
            if path.is_relative_to(parent.root / "work")
        )
        files += [*contents.outputs(parent, element), *contents.runner_checkpoints(parent, element)]
        files += [
            *parent.metrics(element, 0).parent.glob("*"),
            *parent.cluster_env(element, 0).parent.glob("*.yaml"),
        ]
    copies = {run.root / path.relative_to(parent.root): path for path in files}
    size, free = sum(path.stat().st_size for path in copies.values()), shutil.disk_usage(run.root).free
    if size > free:
        raise BadInput(
            f"The reducer gets a copy of the run's results, {size / 1e9:.1f} GB, and {run.root.parent} has "
            f"{free / 1e9:.1f} GB free. See `reprise clean`, or name another job.run_dir."
        )
    for copy, path in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, copy)


def _show_outside_outputs(parent: RunFolder, run: RunFolder, earlier: Earlier) -> None:
    """Let the reducer read them where they lie. It gets a copy only of those that it changes."""
    outputs = [each for each in all_outputs(parent) if place_of(each.name) and each.element != REDUCER]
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
            make_folders(str(run.outside), os.path.dirname(place))
            shutil.copy2(output.path, f"{run.outside}{place}")
