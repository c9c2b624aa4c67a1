"""The way into Reprise, under a name that no user's project has.

Projects have `flows/` and `tasks/` folders of their own, and Prefect puts the project first on `sys.path`.
Importing this package binds both names to Reprise's, so commands and deployments start here.
"""

import gc
import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any


def _bind_to_ours(name: str) -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, [str(Path(__file__).parent.parent)])
    assert spec is not None, f"{name} is installed beside this package"
    loaded = sys.modules.get(name)
    if getattr(loaded, "__file__", None) != spec.origin:
        sys.modules[name] = importlib.util.module_from_spec(spec)


# At the default of 700, a quarter of the time that Prefect takes to load goes to the collector.
gc.set_threshold(100_000)
_bind_to_ours("flows")
_bind_to_ours("tasks")


def __getattr__(name: str) -> Any:
    if name in ("train", "reproduce"):
        return getattr(importlib.import_module(f"flows.{name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def main() -> None:
    from flows.cli.app import main as run_command

    sys.exit(run_command(sys.argv[1:]))
