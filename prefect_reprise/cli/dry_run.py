"""`reprise run --dry-run`, which shows what would be launched."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from prefect_reprise.cli.output import Output, print_error
from prefect_reprise.cli.tables import table
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.config.site import Site
from prefect_reprise.tasks.runs.launch import draft_plan
from prefect_reprise.tasks.runs.plan import RunPlan
from prefect_reprise.tasks.schedulers import batch_script
from prefect_reprise.tasks.schedulers.wanted import array_dependency, reducer_dependency
from rank_runtime.config.elements import Configs, Stage
from rank_runtime.config.trees import node_at
from rank_runtime.record.entries import Allocation
from rank_runtime.record.files import to_yaml
from rank_runtime.record.folder import RunFolder


def show_dry_run(request: Request, output: Output) -> None:
    """Print the resolved configs and the batch scripts."""
    site = Site()
    plan = draft_plan(request, site)
    configs, scripts = plan.configs, _batch_scripts(plan, site)
    for warning in plan.warnings:
        print_error(f"warning: {warning}")
    if output.as_json:
        each = ((index, configs.of(index)) for index in configs.indices)
        elements = [
            {"index": index, "tags": config["job"]["tags"], "config": config} for index, config in each
        ]
        output.result({"elements": elements, "scripts": scripts})
        return
    indices = list(configs.indices)
    output.say(
        f"# {len(indices)} element(s) of {plan.job.scheduler.world_size} rank(s). The first has this config:"
    )
    output.say(to_yaml(configs.first))
    if configs.changes:
        _show_differences(configs, output)
    output.say("\n".join(scripts))


def _batch_scripts(plan: RunPlan, site: Site) -> list[str]:
    job = plan.job
    run = RunFolder(Path(job.run_dir, job.timestamp_id or "RUN_ID"))
    if job.scheduler.launcher_in_effect not in ("dask", "sbatch"):
        return []
    allocations, job_ids = [Allocation(number=0, generation=0)], list[str]()
    if job.scheduler.launcher == "sbatch" and job.scheduler.elements_per_job == 1:
        allocations, number = [], 0
        for elements in _in_arrays(list(plan.configs.indices), site.slurm.array_size(job.scheduler.slurm)):
            dependency = array_dependency(job, job_ids)
            allocations.append(
                Allocation(number=number, generation=0, elements=elements, dependency=dependency)
            )
            job_ids.append(f"ARRAY_{len(job_ids)}")
            number += len(elements)
    if "reducer" in plan.configs.first:
        number = allocations[-1].number + len(allocations[-1].elements or [0])
        dependency = reducer_dependency(job_ids) or None
        allocations.append(
            Allocation(number=number, generation=0, stage=Stage.REDUCER, dependency=dependency)
        )
    return [
        batch_script.render(run, job, each, site.slurm.usable_partition(job.shape(each.stage).slurm))
        for each in allocations
    ]


def _in_arrays(elements: Sequence[int], size: int) -> Iterator[list[int]]:
    """Split the elements into job arrays of at most `size`."""
    return (list(elements[first : first + size]) for first in range(0, len(elements), size))


def _show_differences(configs: Configs, output: Output) -> None:
    paths = configs.varying_paths()

    def row(index: int) -> list[Any]:
        return [index, *(str(node_at(configs.of(index), path, "-")) for path in paths)]

    columns = ["element", *(".".join(map(str, path)) for path in paths)]
    output.console.print(table(columns, map(row, configs.indices)), soft_wrap=False)
    output.say("")
