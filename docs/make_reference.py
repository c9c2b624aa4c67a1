"""`make docs` writes the reference of the commands from their help."""

import inspect
from pathlib import Path

from prefect_reprise.cli.app import COMMANDS, app

TARGET = Path(__file__).parent / "reference/commands.md"
_INTRODUCTION = """\
# Commands

This page is generated from `reprise COMMAND --help`. All commands but `logs` and `completion` also take `--json`.
[Exit codes and JSON](output.md) describes what they return.

A run is named by its folder, its id, a unique part of the id, `last`, or the `s3://` address of its record.
Ids are looked up in `./runs` and in an index under `$REPRISE_HOME`, which is `~/.reprise` unless you set it.
For an address, pass `--credentials FILE` or set boto3's usual variables, with `AWS_ENDPOINT_URL` for a store of your
own. `logs`, `cancel`, `sync` and `clean` take an address only if the run's folder is on this machine.

Closing the terminal does not stop a run. Ctrl-C leaves a run's Slurm jobs to train, and makes any other run save
and stop. `status`, `logs` and `cancel` need no server. A dry run fills in a partition's defaults only where Slurm
answers.
"""


def command_reference() -> str:
    """Return the text of the page."""
    return "\n".join([_INTRODUCTION, *(_section(command.__name__) for command in COMMANDS)])


def _section(name: str) -> str:
    command = app[name]
    summary = (inspect.getdoc(command.default_command) or "").partition("\n")[0]
    rows = []
    for argument in command.assemble_argument_collection(parse_docstring=True):
        if argument.show and argument.name != "--json":
            names = ", ".join(f"`{each}`" for each in argument.names if each not in argument.negatives)
            rows.append(f"| {names} | {' '.join((argument.parameter.help or '').split())} |\n")
    table = f"\n| argument | meaning |\n| --- | --- |\n{''.join(rows)}" if rows else ""
    return f"## reprise {name}\n\n{summary}\n{table}"


if __name__ == "__main__":
    TARGET.write_text(command_reference())
