"""The ways into Reprise: the `train`, `reproduce` and `bisect` flows, `open_run`, and the `reprise` command.

The repository's `flows/` and `tasks/` are subpackages of this one, through two symbolic links. Many projects have
folders with those names, so Reprise never imports or installs them under their bare names.
"""

import gc
import importlib
import sys
from typing import Any


def __getattr__(name: str) -> Any:
    """Loads a flow on first use, since importing Prefect takes seconds."""
    if name in ("train", "reproduce", "bisect"):
        return getattr(importlib.import_module(f"prefect_reprise.flows.{name}"), name)
    if name == "open_run":
        return importlib.import_module("prefect_reprise.tasks.results.reader").open_run
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def main() -> None:
    """The `reprise` command."""
    gc.set_threshold(100_000)  # At the default of 700, a quarter of the import time goes to the collector.
    from prefect_reprise.cli.app import main as run_command

    sys.exit(run_command(sys.argv[1:]))
