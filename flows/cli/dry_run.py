"""`reprise run --dry-run`."""

from pathlib import Path

from flows.cli.output import Output
from rank_runtime.record.files import to_yaml
from rank_runtime.record.folder import RunFolder
from tasks.config.site import Site
from tasks.launchers import batch_script
from tasks.plan import Request, draft_plan


def show_dry_run(request: Request, output: Output) -> None:
    site = Site()
    plan = draft_plan(request, site)
    job = plan.job
    run = RunFolder(Path(job.run_dir, "RUN_ID"))
    stages = [False, *([True] if "reducer" in plan.config else [])] if job.scheduler.mode == "slurm" else []
    scripts = [
        batch_script.render(
            run,
            job,
            number,
            for_reducer=is_reducer,
            partition=site.partition(job.shape(for_reducer=is_reducer).slurm),
        )
        for number, is_reducer in enumerate(stages)
    ]
    indices = range(job.scheduler.num_array_jobs)
    if output.as_json:
        elements = [{"index": index, "tags": job.tags, "config": plan.config} for index in indices]
        output.result({"elements": elements, "scripts": scripts})
        return
    output.say(f"# {len(indices)} element(s) of {job.scheduler.world_size} rank(s), each with this config:")
    output.say("\n".join([to_yaml(plan.config), *scripts]))
