"""The commands that end in a verdict."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from prefect_reprise.cli.output import CredentialsOption, JsonFlag, Output

if TYPE_CHECKING:
    from prefect_reprise.tasks.models.verdict import Verdict


def rerun(
    run: str,
    /,
    *overrides: str,
    steps: int | None = None,
    from_step: int | None = None,
    tolerance: float | None = None,
    locate: bool = False,
    interrupt_at: int | None = None,
    rebuild: bool = False,
    credentials: CredentialsOption = None,
    detach: bool = False,
    as_json: JsonFlag = False,
) -> int:
    """Train a run again from its record, and say whether it comes out the same.

    Parameters
    ----------
    run
        A run folder, a run id or the record's s3:// address.
    overrides
        Changes for the rerun, such as another partition, or job.inputs for data that has moved.
    steps
        Check only this many steps.
    from_step
        Start from the stored checkpoint of this step.
    tolerance
        For other hardware: the relative difference to allow. The verdict is then at best "close".
    locate
        After a divergence, replay twice to find the first module that differs.
    interrupt_at
        Kill the rerun after this step, to show whether the code resumes exactly.
    rebuild
        Build the recorded Python environment with uv, and rerun in that.
    detach
        Return once the rerun is queued.
    """
    from prefect_reprise.cli.start import start_derived
    from prefect_reprise.tasks.models.verdict import Verdict
    from prefect_reprise.tasks.runs.origin import Origin
    from prefect_reprise.tasks.runs.rerun import RerunOptions, plan_rerun
    from rank_runtime.errors import Unverifiable

    output, origin = Output(as_json), Origin(run, overrides, credentials)
    options = RerunOptions(steps, from_step, tolerance, interrupt_at, locate, rebuild)
    if rebuild:
        output.say("Rebuilding the recorded environment, which may take some minutes the first time.")
    try:
        return start_derived(lambda: plan_rerun(origin, options), output, detach=detach)
    except Unverifiable as error:
        return _print_verdict(Verdict.unverifiable(error), output)


def compare(
    first: str,
    second: str,
    /,
    *,
    tolerance: float | None = None,
    ignore: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    credentials: CredentialsOption = None,
    as_json: JsonFlag = False,
) -> int:
    """Say whether two runs came out the same, where they first differ, and what changed.

    Parameters
    ----------
    first
        A run folder, a run id or the record's s3:// address.
    second
        Another.
    tolerance
        The relative difference to allow. The verdict is then at best "close".
    ignore
        Patterns to leave out, beside those of job.verify.ignore.
    """
    from prefect_reprise.tasks.records import open_record
    from prefect_reprise.tasks.verify.compare import compare as compare_records
    from rank_runtime.errors import BadInput

    if tolerance is not None and not tolerance >= 0:
        raise BadInput(f"--tolerance {tolerance}: it must be 0 or more.")
    before, after = (open_record(name, Path(tempfile.gettempdir()), credentials) for name in (first, second))
    if before.folder.facts.run_id == after.folder.facts.run_id:
        raise BadInput(f"Both are run {before.folder.facts.run_id}. To check it, use `reprise rerun`.")
    return _print_verdict(compare_records(before, after, tolerance, ignore or ()), Output(as_json))


def _print_verdict(verdict: "Verdict", output: Output) -> int:
    output.say(verdict.describe())
    output.result(verdict.as_json())
    return verdict.exit_code
