"""The commands that end in a verdict."""

import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from prefect_reprise.cli.output import CredentialsOption, JsonFlag, Output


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
    from prefect_reprise.cli.flow_process import FlowProcess
    from prefect_reprise.cli.follow import follow
    from prefect_reprise.tasks.reruns.origin import Origin
    from prefect_reprise.tasks.reruns.rerun import create_rerun
    from prefect_reprise.tasks.verify.verdict import Answer, Verdict
    from rank_runtime.errors import Unverifiable

    output, began = Output(as_json), time.time()
    if rebuild:
        output.say("Rebuilding the recorded environment, which may take some minutes the first time.")
    try:
        origin = Origin(run, overrides, credentials)
        folder = create_rerun(
            origin,
            steps=steps,
            from_step=from_step,
            tolerance=tolerance,
            locate=locate,
            interrupt_at=interrupt_at,
            rebuild=rebuild,
        )
    except Unverifiable as error:
        return _print_verdict(Verdict(Answer.UNVERIFIABLE, str(error)).as_json(), output)
    output.say(f"Rerun {folder.facts.run_id} is in {folder.root}")
    return follow(folder, output, since=began, detach=detach, flow=FlowProcess())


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
    from prefect_reprise.tasks.reruns.records import open_record
    from prefect_reprise.tasks.verify.compare import compare as compare_records
    from rank_runtime.errors import BadInput

    if tolerance is not None and not tolerance >= 0:
        raise BadInput(f"--tolerance {tolerance}: it must be 0 or more.")
    with tempfile.TemporaryDirectory(prefix="reprise-compare-") as scratch:
        before, after = (
            open_record(name, Path(scratch, side), credentials)
            for side, name in (("a", first), ("b", second))
        )
        if before.folder.facts.run_id == after.folder.facts.run_id:
            raise BadInput(f"Both are run {before.folder.facts.run_id}. To check it, use `reprise rerun`.")
        return _print_verdict(
            compare_records(before, after, tolerance, ignore or ()).as_json(), Output(as_json)
        )


def _print_verdict(verdict: dict[str, Any], output: Output) -> int:
    from prefect_reprise.tasks.verify.verdict import describe, exit_code_of

    output.say(describe(verdict))
    output.result(verdict)
    return exit_code_of(verdict)
