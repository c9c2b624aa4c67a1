"""The process in which the command line runs a flow. It reads a run's or a bisection's folder from standard input.

It has a session of its own, so that closing the terminal costs the run nothing.
"""

import gc
import os
import select
import sys
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.bisection.folder import BisectionFolder
from rank_runtime.errors import RepriseError
from rank_runtime.record.files import read_yaml
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.notes import add_note


def main() -> None:
    """Import Prefect, wait for the run, and call its flow."""
    gc.disable()  # Otherwise a quarter of the import time goes to the collector.
    from prefect_reprise.flows.train import train
    from prefect_reprise.services.connection import connected

    if not select.select([sys.stdin], [], [], 0)[0]:  # The run is not ready, as when Hydra composes a sweep.
        import prefect_reprise.tasks.schedulers.dask_cluster  # noqa: F401

    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()
    if not (path := os.fsdecode(sys.stdin.buffer.read())):
        return
    if (bisection := BisectionFolder(Path(path))).plan_file.exists():
        from prefect_reprise.flows.bisect import bisect

        _send_output_to(bisection.flow_log)
        with connected(is_for_a_flow=True):
            bisect(
                bisection.plan["good"]["name"], bisection.plan["bad"]["name"], folder=path, return_state=True
            )
        return
    run = RunFolder(Path(path))
    _send_output_to(run.flow_log)
    launch = read_yaml(run.launch_info_file)
    try:
        with connected(is_for_a_flow=True) as connection:
            if connection.notice:
                add_note(run, "server", connection.notice, is_warning=False)
            if run.facts.rerun:
                from prefect_reprise.flows.reproduce import reproduce

                reproduce(
                    run=run.facts.rerun.original, **_options_of_rerun(run), run_folder=path, return_state=True
                )
            else:
                train(
                    config=launch["args_cfg_path"],
                    overrides=launch["args_override"],
                    project_dir=str(Path(run.facts.live_root, run.facts.start_folder)),
                    tags=run.configs.shared_tags(),
                    **launch.get("args_other") or {},
                    run_folder=path,
                    return_state=True,
                )
    except RepriseError as error:
        add_note(run, "flow", f"The flow could not start. {error}")
        sys.exit(str(error))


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
