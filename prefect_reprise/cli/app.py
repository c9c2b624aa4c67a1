"""The `reprise` command. Each verb imports what it needs when it runs, so that the quick ones stay quick."""

import json
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Literal

from cyclopts import App, CycloptsError, Parameter

from prefect_reprise.cli.commands import browse, derive, inspect, regression, run, services, setup, verify
from prefect_reprise.cli.output import Output
from prefect_reprise.remote import SERVE_OPTION, hosts
from prefect_reprise.services.daemons import revive_killed_daemons
from rank_runtime.errors import BadInput, RepriseError

app = App(
    name="reprise",
    help="PyTorch training on Slurm that survives faults and can be played again, bit for bit.\n\n"
    "`reprise --host HOST COMMAND...` runs a command on a cluster, through your own ssh.",
    version=lambda: version("prefect-reprise"),
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    help_format="plaintext",
)


def completion(shell: Literal["bash", "zsh", "fish"], /) -> int:
    """Print a script that completes these commands. Save it where your shell looks for such scripts.

    Parameters
    ----------
    shell
        bash, zsh or fish.
    """
    print(app.generate_completion(shell=shell))
    return 0


COMMANDS: tuple[Callable[..., int], ...] = (
    *(run.run, run.stool, run.launch),
    *(inspect.status, inspect.logs, inspect.cancel, run.resume, run.add),
    *(derive.fork, derive.reduce, browse.results, browse.outputs, browse.history, browse.clean),
    *(verify.rerun, verify.compare, regression.bisect, regression.accept),
    *(inspect.sync, services.up, services.down, services.schedule),
    *(setup.init, setup.doctor, completion),
)
for _order, _command in enumerate(COMMANDS):
    app.command(_command, sort_key=_order)


def _with_script_args_as_option(arguments: list[str]) -> list[str]:
    """Pack what follows `--` in `run` or `fork` into one option, or the parser would take it for overrides."""
    end = arguments.index("--") if "--" in arguments else 0
    if arguments[:1] not in (["run"], ["fork"]) or all(word.startswith("-") for word in arguments[1:end]):
        return arguments
    return [*arguments[:end], f"--script-args={json.dumps(arguments[end + 1 :])}"]


def _run_elsewhere(arguments: list[str]) -> int | None:
    """Return the exit code, or None if the command is for this machine."""
    first, *rest = arguments or [""]
    if first == SERVE_OPTION:
        from prefect_reprise.remote.server import serve

        return serve(lambda words: main(words, is_for_here=True))
    if first.partition("=")[0] == "--host":
        from prefect_reprise.remote.client import run_on

        host, *words = [first.partition("=")[2], *rest] if "=" in first else rest or [""]
        return run_on(host, words)
    if (
        first in hosts.TAKE_A_RUN
        and rest
        and not rest[0].startswith("-")
        and (known := hosts.hosts_that_may_have(rest[0]))
    ):
        from prefect_reprise.remote.client import run_where_it_is

        return run_where_it_is(known, arguments, rest[0])
    return None


def main(arguments: list[str], *, is_for_here: bool = False) -> int:
    """Run the command, and return its exit code."""
    try:
        if not is_for_here and (code := _run_elsewhere(arguments)) is not None:
            return code
        if arguments[:1] not in (["up"], ["down"]):
            revive_killed_daemons()
        arguments = _with_script_args_as_option(arguments)
        return int(app(arguments, exit_on_error=False, print_error=False) or 0)
    except CycloptsError as error:
        return Output("--json" in arguments).refuse(BadInput(f"{error} See `reprise --help`."))
    except RepriseError as error:
        return Output("--json" in arguments).refuse(error)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `reprise logs RUN | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
