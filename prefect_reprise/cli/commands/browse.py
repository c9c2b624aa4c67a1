"""The commands that look across runs: list them and their files, rank their elements, and free their disk space."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from prefect_reprise.cli.output import CredentialsOption, ElementsOption, JsonFlag, Output
from rank_runtime.errors import BadInput

StateName = Literal["pending", "running", "succeeded", "failed", "cancelled"]


def history(
    job_path: str | None = None,
    /,
    *,
    state: list[StateName] | None = None,
    tag: list[str] | None = None,
    credentials: CredentialsOption = None,
    as_json: JsonFlag = False,
) -> int:
    """List runs with their progress, their verdicts and the metrics that have limits, oldest first.

    Parameters
    ----------
    job_path
        project/group/run_name or the start of it, for runs on this machine; or s3://.../project/group/run_name.
    state
        Only runs in this state. Repeat it for several.
    tag
        Only runs with this tag. Repeat it to ask for all of several.
    """
    from prefect_reprise.cli.tables import history_table
    from prefect_reprise.tasks.runs.history import baselines_among, local_history
    from rank_runtime.s3.history import read_history
    from rank_runtime.s3.store import Store

    output = Output(as_json)
    is_stored = job_path is not None and job_path.startswith("s3://")
    found = (
        read_history(Store(credentials), str(job_path).rstrip("/")) if is_stored else local_history(job_path)
    )
    entries = [
        each for each in found if (not state or each.state in state) and set(tag or ()) <= set(each.tags)
    ]
    baselines = baselines_among(found)
    output.result({"runs": [each.as_json() | {"is_baseline": each.run_id in baselines} for each in entries]})
    if not entries:
        which = f" of {job_path}" if job_path else ""
        output.say(
            f"None of the {len(found)} runs{which} matches." if found else f"There are no runs{which} yet."
        )
    elif not as_json:
        output.console.print(history_table(entries, baselines), soft_wrap=False)
        for entry in entries:
            for warning in entry.warnings:
                output.say(f"warning: {entry.run_id}: {warning}")
    return 0


def results(
    *runs: Annotated[str, Parameter(name="RUN")],
    sort: str | None = None,
    reverse: bool = False,
    csv: bool = False,
    credentials: CredentialsOption = None,
    as_json: JsonFlag = False,
) -> int:
    """Show a row for each element: the values that differ, and each metric's last and best, or least and most.

    Parameters
    ----------
    runs
        Run folders, run ids or records' s3:// addresses.
    sort
        A column, such as loss, loss_best or score_max. The best rows come first, or else the least.
    reverse
        The other way round.
    csv
        Print CSV, which is safe to open in a spreadsheet.
    """
    from prefect_reprise.cli.tables import results_table
    from prefect_reprise.tasks.results.reader import open_run
    from prefect_reprise.tasks.results.table import Results

    if not runs or (csv and as_json):
        raise BadInput(
            "Name one run or more, as in `reprise results last`, and at most one of --csv and --json."
        )
    output, table = Output(as_json), Results([open_run(name, credentials).record for name in runs])
    table.sort(sort, reverse=reverse)
    if csv:
        table.write_csv(sys.stdout)
    elif as_json:
        output.result({"rows": table.as_json()})
    else:
        output.console.print(
            results_table(table.flat_rows(), has_several_runs=len(runs) > 1), soft_wrap=False
        )
    return 0


def outputs(
    run: str,
    /,
    *,
    element: ElementsOption = None,
    best: str | None = None,
    to: Path | None = None,
    credentials: CredentialsOption = None,
    as_json: JsonFlag = False,
) -> int:
    """List the files that a run has written, wherever they lie, or copy them.

    Parameters
    ----------
    run
        A run folder or a run id, or with --to a record's s3:// address.
    element
        Only these elements' files, as in 2,5.
    best
        Only those of the element that is best by this metric, such as loss, loss_best or score_max.
    to
        Copy them into this folder.
    """
    from rich.filesize import decimal

    from prefect_reprise.cli.tables import table
    from prefect_reprise.tasks import control
    from prefect_reprise.tasks.results.outputs import copy_files, files_of, record_with_outputs
    from prefect_reprise.tasks.results.table import Results

    output = Output(as_json)
    if element and best:
        raise BadInput("Pass --element or --best, but not both.")
    record = record_with_outputs(run, credentials, to)
    control.check_elements(record.folder, element or ())
    found = files_of(record.folder, [Results([record]).best_element(best)] if best else element or ())
    files, gone = [file for file in found if file.path], [file for file in found if not file.path]
    files = copy_files(files, to.absolute()) if to else files
    listed = [file.as_json() for file in files]
    output.result({"files": listed, "gone": [file.as_json() for file in gone]})
    if files and not as_json:
        rows = (
            ["" if (e := each["element"]) is None else str(e), decimal(each["bytes"]), str(each["path"])]
            for each in listed
        )
        output.console.print(table(["element", "size", "file"], rows), soft_wrap=False)
    elif not found:
        output.say("It has written no file. Reprise's own checkpoints are not listed here.")
    for file in gone:
        cure = f" `reprise sync {run}` brings it back." if record.folder.facts.record else ""
        output.say(f"{file.name} has been changed or deleted since.{cure}")
    return 0


def clean(
    *runs: Annotated[str, Parameter(name="RUN")],
    all_projects: bool = False,
    yes: bool = False,
    as_json: JsonFlag = False,
) -> int:
    """Free disk space: old checkpoints, abandoned attempts and reruns' copies. It only lists them until --yes.

    Parameters
    ----------
    runs
        Delete these runs' folders instead, each named by its path or its whole id. Their records on S3 stay.
    all_projects
        Look at all your runs, and not only at this project's.
    yes
        Delete.
    """
    from rich.filesize import decimal

    from prefect_reprise.cli.tables import table
    from prefect_reprise.tasks import cleaning

    output = Output(as_json)
    if runs and all_projects:
        raise BadInput("Name runs, or pass --all-projects, but not both.")
    items = cleaning.whole_runs(runs) if runs else cleaning.leftovers(all_projects=all_projects)
    size = sum(item.size for item in items)
    if items:
        rows = ([item.run_id, decimal(item.size), item.what] for item in items)
        output.console.print(table(["run", "size", "what"], rows), soft_wrap=False)
    if yes:
        cleaning.delete(items)
    done = f"Freed {decimal(size)}." if yes else f"That would free {decimal(size)}. Add --yes to delete it."
    output.say(done if items else "There is nothing to free.")
    listed = [
        {"run_id": each.run_id, "what": each.what, "bytes": each.size, "paths": each.paths} for each in items
    ]
    output.result({"freed_bytes": size, "is_deleted": yes, "items": listed})
    return 0
