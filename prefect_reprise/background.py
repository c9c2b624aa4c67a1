"""The process in which the command line runs a flow. It reads a run's or a bisection's folder from standard input.

It has a session of its own, so that closing the terminal costs the run nothing.
"""

import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.bisection.folder import BisectionFolder
from rank_runtime.config.elements import Stage
from rank_runtime.errors import RepriseError
from rank_runtime.record.entries import Allocation
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger
from rank_runtime.record.notes import add_note


def main() -> None:
    """Import what is needed first while the command prepares the run, and then call its flow."""
    gc.disable()  # Otherwise a quarter of the import time goes to the collector.
    # A wrong guess costs only a second, and asking Slurm could take a minute.
    is_on_a_cluster = os.path.exists(os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf"))
    first = "tasks.schedulers.dask_cluster" if is_on_a_cluster else "flows.train"
    importlib.import_module(f"prefect_reprise.{first}")
    if not (path := os.fsdecode(sys.stdin.buffer.read())):
        return
    if (bisection := BisectionFolder(Path(path))).plan_file.exists():
        from prefect_reprise.flows.bisect import bisect

        _send_output_to(bisection.flow_log)
        with _connected():
            bisect(
                bisection.plan["good"]["name"], bisection.plan["bad"]["name"], folder=path, return_state=True
            )
        return
    run = RunFolder(Path(path))
    _send_output_to(run.flow_log)
    try:
        with _first_job_queued(run):
            _call_flow(run)
    except RepriseError as error:
        add_note(run, "flow", f"The flow could not start. {error}")
        sys.exit(str(error))


@contextmanager
def _first_job_queued(run: RunFolder) -> Iterator[None]:
    """Its ranks then import torch while this process imports Prefect. The flow takes the cluster over."""
    if run.facts.launcher != "dask" or Ledger(run).count(Allocation):
        yield
        return
    from prefect_reprise.tasks.schedulers.dask_cluster import open_cluster
    from prefect_reprise.tasks.schedulers.dispatcher import Dispatcher

    with open_cluster(run) as scheduler:
        Dispatcher(scheduler, Stage.ARRAY).submit_one()
        yield


@contextmanager
def _connected() -> Iterator[str | None]:
    """Yields any notice about the server. The imports are over by now."""
    from prefect_reprise.services.connection import connected

    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()
    with connected(is_for_a_flow=True) as connection:
        yield connection.notice


def _call_flow(run: RunFolder) -> None:
    from prefect_reprise.flows.train import train

    launch, folder = read_yaml(run.launch_info_file), str(run.root)
    with _connected() as notice:
        if notice:
            add_note(run, "server", notice, is_warning=False)
        if run.facts.rerun:
            from prefect_reprise.flows.reproduce import reproduce

            reproduce(
                run=run.facts.rerun.original, **_options_of_rerun(run), run_folder=folder, return_state=True
            )
        else:
            train(
                config=launch["args_cfg_path"],
                overrides=launch["args_override"],
                project_dir=str(Path(run.facts.live_root, run.facts.start_folder)),
                tags=run.configs.shared_tags(),
                **launch.get("args_other") or {},
                run_folder=folder,
                return_state=True,
            )


def _options_of_rerun(run: RunFolder) -> dict[str, Any]:
    """The run exists, so the flow has these only to show them."""
    rerun, part = run.facts.rerun, run.facts.part
    assert rerun is not None
    return {
        "overrides": read_yaml(run.launch_info_file)["args_override"],
        "steps": part.end_step and part.end_step - part.first_step,
        "from_step": part.first_step or None,
        "interrupt_at": part.interrupt_at,
        "tolerance": rerun.tolerance,
        "locate": rerun.locate,
    }


def _send_output_to(path: Path) -> None:
    with path.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())


if __name__ == "__main__":
    main()
