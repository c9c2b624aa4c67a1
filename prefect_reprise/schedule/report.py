"""Bringing the runs that Slurm has launched into Prefect's history."""

import subprocess
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from prefect import get_client
from prefect.states import Failed

from prefect_reprise.flows.reproduce import reproduce
from prefect_reprise.flows.train import train
from prefect_reprise.schedule.folder import Launch, ScheduleFolder
from prefect_reprise.services.connection import connected
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger


def report(folders: Iterable[ScheduleFolder]) -> list[str]:
    """Give a flow run to each launch that is over, and return their names. The flow finds every step done."""
    reported = []
    for path, launch in (each for folder in folders for each in folder.unreported()):
        run = RunFolder(Path(launch.run_folder)) if launch.run_folder else None
        if not run:
            _report_failure(launch)
        elif not run.is_gone:
            if not Ledger(run).run_state().is_final:
                continue
            flow = subprocess.run(
                [sys.executable, "-P", "-m", "prefect_reprise.background"], input=bytes(run.root)
            )
            if flow.returncode != 0:
                continue
        path.unlink(missing_ok=True)
        reported.append(f"{launch.name} of {_date_of(launch)}")
    return reported


def _date_of(launch: Launch) -> str:
    return f"{datetime.fromtimestamp(launch.due, UTC):%Y-%m-%d %H:%M} UTC"


def _report_failure(launch: Launch) -> None:
    with connected(), get_client(sync_client=True) as client:
        client.create_flow_run(
            train if launch.flow == "train" else reproduce,
            name=f"{launch.name} {_date_of(launch)}",
            state=Failed(message=launch.error),
        )
