"""The commands that set a project up: `init` and `doctor`."""

import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.text import Text

from prefect_reprise.cli.output import JsonFlag, Output

_STYLE = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": "dim"}


def init(*, as_json: JsonFlag = False) -> int:
    """Write a config, a runner and a prefect.yaml into this folder, and propose a site.yaml. Nothing is overwritten."""
    from prefect_reprise.starter import FOLDER, write_starter
    from prefect_reprise.starter.site import write_site_file

    output, done = Output(as_json), write_starter(Path.cwd())
    for name in done["written"]:
        output.say(f"Wrote {name}")
    for name in done["kept"]:
        output.say(f"Kept your {name}. To compare, Reprise's is {FOLDER / name}")
    if site := write_site_file():
        output.say(
            f"Wrote {site}, for all your projects:\n{textwrap.indent(Path(site).read_text().rstrip(), '  ')}"
        )
    output.say(
        "Next: `reprise doctor train.yaml`, `reprise run train.yaml`, and `reprise up` for the nightly runs."
    )
    output.result(done | {"site": site})
    return 0


def doctor(
    *arguments: Annotated[str, Parameter(name="CONFIG OVERRIDE")],
    wait: float = 120,
    as_json: JsonFlag = False,
) -> int:
    """Find what would fail after the wait in the queue, and say how to mend it.

    Parameters
    ----------
    arguments
        A config file and overrides, as for `run`. Without a file, the defaults are checked.
    wait
        Seconds for which the probe job may stay in the queue; 120 unless given.
    """
    from prefect_reprise.doctor.checks import examine

    output, overrides, findings = Output(as_json), list(arguments), []
    config = overrides.pop(0) if overrides and "=" not in overrides[0] else None
    for each in examine(config, overrides, wait):
        findings.append(each)
        output.console.print(
            Text.assemble((f"{each.state:8}", _STYLE[each.state]), f"{each.name}: {each.detail}")
        )
        if each.fix:
            output.say(f"{'':8}{each.fix}")
    output.result({"checks": list(map(asdict, findings))})
    return int(any(each.state == "failed" for each in findings))
