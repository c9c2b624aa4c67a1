"""The commands that start a new run from what another has left."""

import json
from typing import Annotated

from cyclopts import Parameter

from prefect_reprise.cli.output import CredentialsOption, DetachFlag, ElementsOption, JsonFlag, Output


def fork(
    run: str,
    /,
    *overrides: str,
    element: ElementsOption = None,
    from_step: int | None = None,
    new_code: bool = False,
    script_args: Annotated[str, Parameter(show=False)] = "[]",
    credentials: CredentialsOption = None,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> int:
    """Start a new run from a checkpoint: to train longer, with other values, or on other ranks.

    Parameters
    ----------
    run
        A run folder, a run id or the record's s3:// address.
    overrides
        Changes to its config. What follows -- is added to a script's arguments.
    element
        Fork only these elements, as in 2,5.
    from_step
        Start from the checkpoint of this step, and not from the newest.
    new_code
        Run the project's code as it is today, and not the parent's.
    """
    from prefect_reprise.cli.start import start_derived
    from prefect_reprise.tasks.runs.fork import plan_fork
    from prefect_reprise.tasks.runs.origin import Origin

    origin, arguments = Origin(run, overrides, credentials), json.loads(script_args)
    return start_derived(
        lambda: plan_fork(
            origin, elements=element or (), from_step=from_step, new_code=new_code, script_args=arguments
        ),
        Output(as_json),
        detach=detach,
    )


def reduce(
    run: str,
    /,
    *overrides: str,
    credentials: CredentialsOption = None,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> int:
    """Run today's reducer over the finished elements of a run, as a new run.

    Parameters
    ----------
    run
        A run folder, a run id or the record's s3:// address.
    overrides
        New values for reducer.* and job.*.
    """
    from prefect_reprise.cli.start import start_derived
    from prefect_reprise.tasks.runs.origin import Origin
    from prefect_reprise.tasks.runs.reduction import plan_reduction

    return start_derived(
        lambda: plan_reduction(Origin(run, overrides, credentials)), Output(as_json), detach=detach
    )
