"""The commands that start or continue a run."""

import time
from typing import Annotated

from cyclopts import Parameter

from flows.cli.output import CredentialsOption, JsonFlag, Output
from rank_runtime.errors import BadInput

Several = Annotated[list[str] | None, Parameter(consume_multiple=True)]


def run(
    *arguments: Annotated[str, Parameter(name="CONFIG OVERRIDE")],
    config: Annotated[str | None, Parameter(name=["--config", "-c"])] = None,
    config_files: Several = None,
    array: str | None = None,
    subset: Several = None,
    tags: Several = None,
    dry_run: bool = False,
    detach: bool = False,
    as_json: JsonFlag = False,
) -> int:
    """Train a config: snapshot the code, run every element, then the reducer.

    Parameters
    ----------
    arguments
        The config file, then overrides such as job.seed=1.
    config
        The config file, if it is not the first argument.
    config_files
        Further files, laid over the config in this order.
    array
        A sweep file, which sets the elements.
    subset
        Only these elements, counted from 0, as in 0,3.
    tags
        Added to job.tags.
    dry_run
        Show the config and the batch scripts. Writes nothing, and needs no cluster.
    detach
        Return once the run is queued.
    """
    from flows.cli.dry_run import show_dry_run
    from flows.cli.watching import FlowProcess, follow
    from tasks.config.request import Request
    from tasks.config.sweeps import parse_subset
    from tasks.plan import make_plan
    from tasks.snapshot.create import create_run

    overrides = list(arguments)
    if config is None and not overrides:
        raise BadInput("Name a config file, as in `reprise run train.yaml`.")
    request = Request(
        config or overrides.pop(0),
        overrides,
        None,
        tags or [],
        config_files or [],
        array,
        parse_subset(subset or []),
    )
    output, began = Output(as_json), time.time()
    if dry_run:
        show_dry_run(request, output)
        return 0
    folder = create_run(make_plan(request))
    output.say(f"Run {folder.facts.run_id} is in {folder.root}")
    return follow(folder, FlowProcess(folder), output, since=began, detach=detach)


def resume(
    run: str,
    /,
    *overrides: str,
    credentials: CredentialsOption = None,
    detach: bool = False,
    as_json: JsonFlag = False,
) -> int:
    """Go on with a run: finished elements are kept, running ones adopted, and the rest started.

    Parameters
    ----------
    run
        A run folder, a run id, or the record's s3:// address, which on another machine starts a new run.
    overrides
        New values for job.scheduler.slurm.* and job.recovery.*.
    detach
        Return once the run is queued.
    """
    from flows.cli.watching import FlowProcess, follow
    from rank_runtime.record.ledger import Ledger
    from rank_runtime.record.presence import local_process
    from tasks import control
    from tasks.runs import find_run, look_up_run

    output, began = Output(as_json), time.time()
    if run.startswith("s3://") and not look_up_run(run):
        from tasks.reruns.continuation import create_continuation
        from tasks.reruns.origin import Origin

        folder = create_continuation(Origin(run, overrides, credentials))
        output.say(f"Run {folder.facts.run_id} goes on from {run}, in {folder.root}")
        return follow(folder, FlowProcess(folder), output, since=began, detach=detach)
    folder = find_run(run)
    ledger = Ledger(folder)
    # A flow on another host may have just died. A second flow does no harm.
    has_flow_here = any(map(local_process, folder.flow_presences()))
    is_attended = has_flow_here and not (ledger.run_state().is_final or ledger.is_cancelled)
    control.reattach(folder, overrides)
    return follow(folder, None if is_attended else FlowProcess(folder), output, since=began, detach=detach)
