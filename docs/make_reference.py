"""`make docs` writes the reference of the commands from their help."""

import inspect
from pathlib import Path

from prefect_reprise.cli.app import COMMANDS, app

TARGET = Path(__file__).parent / "reference/commands.md"
_INTRODUCTION = """\
# Commands

This page is generated from `reprise COMMAND --help`. These arguments mean the same wherever a command takes them:

| argument | meaning |
| --- | --- |
| `RUN` | A run's folder, its id, a unique part of that, or `last`. With `--credentials`, also its `s3://` address. |
| `--credentials` | A JSON file with the keys for that address, unless boto3's own variables have them. |
| `--detach` | Return once the work is queued. |
| `--dry-run` | Show the config and the batch scripts. It writes nothing, and needs no cluster. |
| `--json` | Print [one object](output.md). All but `logs` and `completion` take it. |

Ids are looked up in `./runs` and under `$REPRISE_HOME`, which is `~/.reprise` unless you set it.
Closing the terminal stops no run. Ctrl-C leaves Slurm jobs to train, and makes any other run save and stop.
"""
_COMMON = ("RUN", "--credentials", "--detach", "--dry-run")


def command_reference() -> str:
    """Return the text of the page."""
    return "\n".join([_INTRODUCTION, *(_section(command.__name__) for command in COMMANDS)])


def _section(name: str) -> str:
    command = app[name]
    summary = (inspect.getdoc(command.default_command) or "").partition("\n")[0]
    rows, common = [], []
    for argument in command.assemble_argument_collection(parse_docstring=True):
        names = ", ".join(f"`{each}`" for each in argument.names if each not in argument.negatives)
        if argument.name in _COMMON:
            common.append(names)
        elif argument.show and argument.name != "--json":
            rows.append(f"- {names}: {' '.join((argument.parameter.help or '').split())}\n")
    takes = f" It takes {', '.join(common)}." if common else ""
    listed = f"\n{''.join(rows)}" if rows else ""
    return f"## reprise {name}\n\n{summary}{takes}\n{listed}"


if __name__ == "__main__":
    TARGET.write_text(command_reference())
