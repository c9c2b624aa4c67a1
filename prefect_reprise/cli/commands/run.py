"""The commands that start or continue a run."""

import json
import os
import re
import time
from typing import Annotated

from cyclopts import Parameter

from prefect_reprise.cli.output import CredentialsOption, DetachFlag, ElementsOption, JsonFlag, Output
from rank_runtime.errors import BadInput

Several = Annotated[list[str] | None, Parameter(consume_multiple=True)]
DryRunFlag = Annotated[
    bool, Parameter(help="Show the config and the batch scripts. Writes nothing, and needs no cluster.")
]
_TASK_ID = "SLURM_ARRAY_TASK_ID"


def run(
    *arguments: Annotated[str, Parameter(name="CONFIG OVERRIDE")],
    config: Annotated[str | None, Parameter(name=["--config", "-c"])] = None,
    multirun: Annotated[bool, Parameter(name=["--multirun", "-m"])] = False,
    config_files: Several = None,
    array: str | None = None,
    subset: Several = None,
    tags: Several = None,
    dry_run: DryRunFlag = False,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
    script_args: Annotated[str, Parameter(show=False)] = "[]",
) -> int:
    """Train a config or a script: snapshot the code, run every element, then the reducer.

    Parameters
    ----------
    arguments
        The config file or a Python script, then overrides such as job.seed=1. What follows -- goes to the script.
    config
        The config file, if it is not the first argument.
    multirun
        Sweep over overrides such as runner.lr=1,2 or job.seed='range(3)', as Hydra does.
    config_files
        Further files, merged over the config in this order.
    array
        A sweep file, which sets the elements.
    subset
        Only these elements, counted from 0, as in 0,3.
    tags
        Added to job.tags.
    """
    from prefect_reprise.cli.flow_process import FlowProcess
    from rank_runtime.supervisor.world import find_world

    world = find_world()
    # The first job waits for it, so it starts before our imports.
    flow = None if world or dry_run else FlowProcess()

    from prefect_reprise.cli.start import start
    from prefect_reprise.tasks.config.request import Request
    from prefect_reprise.tasks.config.sweeps import parse_subset

    overrides = list(arguments)
    if config is None and not overrides:
        raise BadInput("Name a config file or a script, as in `reprise run train.yaml`.")
    for tag in (tag for tag in tags or () if re.match(r"[+~]*\w+(\.\w+)+=", tag)):
        raise BadInput(f"--tags has taken {tag} for a tag. Put overrides before --tags.")
    request = Request(
        config or overrides.pop(0),
        overrides,
        None,
        tags or [],
        config_files or [],
        array,
        parse_subset(subset or []),
        world,
        json.loads(script_args),
        multirun=multirun,
    )
    return start(request, Output(as_json), dry_run=dry_run, detach=detach, flow=flow)


def stool(
    *arguments: Annotated[str, Parameter(name="KEY=VALUE")],
    dry_run: DryRunFlag = False,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> int:
    """Launch a script from stool's command line, as in config=debug.yaml nodes=2.

    Parameters
    ----------
    arguments
        stool's keys, and any job.* key.
    """
    from prefect_reprise.cli.output import confirm
    from prefect_reprise.cli.start import start
    from prefect_reprise.tasks.compat.dump_folders import prepare_dump_folder
    from prefect_reprise.tasks.compat.stool import StoolRequest

    request, output = StoolRequest.from_arguments(arguments), Output(as_json)

    def before_creating() -> None:
        if moved := prepare_dump_folder(request, confirm):
            output.say(f"What was in {request.folder} is now in {moved}")

    return start(
        request,
        output,
        dry_run=dry_run or request.options.dry_run,
        detach=detach,
        before_creating=before_creating,
    )


def launch(
    *,
    config_files: Annotated[Several, Parameter(name=["--config_files", "--config-files"])] = None,
    config: Several = None,
    array: str | None = None,
    subset: Several = None,
    tags: Several = None,
    job_type: Annotated[str | None, Parameter(name=["--job_type", "--job-type"])] = None,
    entry: str = "experiment.Experiment",
    dry_run: DryRunFlag = False,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> int:
    """Run an experiment class from layered configs, as the MPI sweep launcher does.

    Parameters
    ----------
    config_files
        Files that are merged over configs/default.yaml, in this order.
    config
        KEY=VALUE, above all files.
    array
        A sweep file, which sets the elements.
    subset
        Only these elements, counted from 0.
    tags
        Added to job.tags.
    job_type
        For W&B.
    entry
        The class, if not experiment.Experiment.
    """
    from prefect_reprise.cli.start import start
    from prefect_reprise.tasks.compat.mpi_launcher import DEFAULT_FILE, ExperimentRequest
    from prefect_reprise.tasks.config.sweeps import parse_subset
    from rank_runtime.supervisor.world import World, find_world, is_called_by_a_rank

    world = find_world()
    # A command that a rank calls inherits the array task id of that rank's job, and must ignore it.
    task_id = os.environ.get(_TASK_ID) if world or not is_called_by_a_rank(_TASK_ID) else None
    request = ExperimentRequest(
        DEFAULT_FILE,
        config or [],
        tags=tags or [],
        config_files=config_files or [],
        array=array,
        subset=parse_subset(subset or []),
        world=world or (World(key=f"alone-{os.getpid()}") if task_id else None),
        entry=entry,
        job_type=job_type,
    )
    request = request.for_array_task(int(task_id)) if task_id else request
    return start(request, Output(as_json), dry_run=dry_run, detach=detach)


def resume(
    run: str,
    /,
    *overrides: str,
    element: ElementsOption = None,
    credentials: CredentialsOption = None,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> int:
    """Go on with a run: finished elements are kept, running ones adopted, and the rest started.

    Parameters
    ----------
    run
        A run folder, a run id, or the record's s3:// address, which on another machine starts a new run.
    overrides
        New values for job.scheduler.slurm.* and job.recovery.*.
    element
        Also go on with these, which `cancel --element` has stopped.
    """
    from prefect_reprise.cli.flow_process import FlowProcess
    from prefect_reprise.cli.follow import follow
    from prefect_reprise.tasks import control
    from prefect_reprise.tasks.compat.dump_folders import refuse_if_in_use
    from prefect_reprise.tasks.find import find_run, look_up_run
    from rank_runtime.record.evaluations import is_evaluating
    from rank_runtime.record.ledger import Ledger
    from rank_runtime.record.pid_files import local_process

    output, began = Output(as_json), time.time()
    if run.startswith("s3://") and not look_up_run(run):
        from prefect_reprise.tasks.runs.continuation import plan_continuation
        from prefect_reprise.tasks.runs.create import create_run
        from prefect_reprise.tasks.runs.origin import Origin

        folder = create_run(plan_continuation(Origin(run, overrides, credentials), element or ()))
        output.say(f"Run {folder.facts.run_id} goes on from {run}, in {folder.root}")
        return follow(folder, output, since=began, detach=detach, flow=FlowProcess())
    control.refuse_evaluations(folder := find_run(run))
    if folder.facts.launcher == "external":
        from prefect_reprise.cli.start import resume_as_rank

        return resume_as_rank(folder, overrides, element or (), output)
    if folder.dump.is_symlink():
        refuse_if_in_use(folder.dump.resolve(), except_by=folder)
    ledger = Ledger(folder)
    # A flow on another host may have just died. A second flow does no harm.
    has_flow_here = any(map(local_process, folder.flow_pid_files()))
    is_watched = (
        has_flow_here
        and not ledger.is_cancelled
        and (not ledger.run_state().is_final or is_evaluating(folder))
    )
    control.resume(folder, overrides, element or ())
    return follow(folder, output, since=began, detach=detach, flow=None if is_watched else FlowProcess())


def add(run: str, /, *overrides: str, detach: DetachFlag = False, as_json: JsonFlag = False) -> int:
    """Give a sweep more elements, while it runs or after its end. They train from the same snapshot.

    Parameters
    ----------
    run
        A run folder or a run id.
    overrides
        The new values, as in runner.lr=0.3,1. Each is crossed with the sweep's other axes.
    """
    from prefect_reprise.cli.start import add_and_follow
    from prefect_reprise.tasks.find import find_run

    if not overrides:
        raise BadInput("Name the values to add, as in `reprise add RUN runner.lr=0.3,1`.")
    return add_and_follow(find_run(run), overrides, Output(as_json), detach=detach)
