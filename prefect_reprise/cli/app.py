"""The `reprise` command. Each verb imports what it needs when it runs, so that the quick ones stay quick."""

import os
import sys
from collections.abc import Callable
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter

from prefect_reprise.cli import inspecting, launching, serving, setting_up, verifying
from prefect_reprise.cli.output import Output
from rank_runtime.errors import BadInput, RepriseError

app = App(
    name="reprise",
    help="PyTorch training on Slurm that survives faults and can be played again, bit for bit.",
    version=lambda: version("prefect-reprise"),
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    help_format="plaintext",
)
_COMMANDS: tuple[Callable[..., int], ...] = (
    *(launching.run, launching.stool, launching.launch),
    *(inspecting.status, inspecting.logs, inspecting.cancel, launching.resume),
    *(verifying.rerun, verifying.compare, verifying.history, inspecting.sync, serving.up, serving.down),
    *(setting_up.init, setting_up.doctor),
)
for _order, _command in enumerate(_COMMANDS):
    app.command(_command, sort_key=_order)


def main(arguments: list[str]) -> int:
    try:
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
