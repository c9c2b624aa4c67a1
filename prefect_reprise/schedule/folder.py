"""What is stored about a project's schedule, under `$REPRISE_HOME/schedules`."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from prefect_reprise.tasks.find import reprise_home
from rank_runtime.record.files import (
    check_version,
    digest_of,
    is_listed,
    names_in,
    read_json,
    with_version,
    write_json,
)
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger


@dataclass(frozen=True)
class Launch:
    """What came of one scheduled launch: a run folder, or the reason why there is none."""

    flow: str
    name: str
    due: float
    run_folder: str | None = None
    error: str | None = None


class ScheduleFolder:
    """The state of one project's schedule, and the launches that Prefect has not heard of yet."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.log = root / "jobs.log"
        self.script = root / "job.sbatch"
        self.job_name = f"reprise-schedule.{root.name}"
        self._state_file = root / "schedule.json"
        self._unreported = root / "unreported"

    @classmethod
    def of(cls, project: Path) -> Self:
        return cls(reprise_home() / "schedules" / digest_of(os.fsencode(project.resolve()))[:12])

    @classmethod
    def all(cls) -> list[Self]:
        return [cls(reprise_home() / "schedules" / name) for name in names_in(reprise_home() / "schedules")]

    @property
    def is_on(self) -> bool:
        return is_listed(self._state_file)

    def state(self) -> dict[str, Any]:
        """The `project`, the sbatch `options`, and the time up to which launches are `done_until`."""
        return check_version(read_json(self._state_file), self._state_file)

    def set_state(self, state: dict[str, Any]) -> None:
        write_json(self._state_file, with_version(state))

    def turn_off(self) -> None:
        self._state_file.unlink(missing_ok=True)

    def add_launch(self, launch: Launch) -> None:
        name = f"{launch.due:012.0f}-{digest_of(repr(launch).encode())[:8]}.json"
        write_json(self._unreported / name, with_version(asdict(launch)))

    def unfinished_runs(self) -> list[RunFolder]:
        runs = (RunFolder(Path(launch.run_folder)) for _, launch in self.unreported() if launch.run_folder)
        return [run for run in runs if not run.is_gone and not Ledger(run).run_state().is_final]

    def unreported(self) -> Iterator[tuple[Path, Launch]]:
        """Yield each launch with its file, the oldest first. Delete the file once Prefect has the launch."""
        for name in sorted(name for name in names_in(self._unreported) if name.endswith(".json")):
            yield self._unreported / name, Launch(**check_version(read_json(self._unreported / name), name))
