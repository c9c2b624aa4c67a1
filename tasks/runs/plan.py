"""`RunPlan`: all that a run is made of, decided and checked before its folder exists."""

import os
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.models.summary import ElementRow
from prefect_reprise.tasks.records import Record
from prefect_reprise.tasks.runs.code import ProjectCode, RecordedCode
from rank_runtime.config.elements import Configs
from rank_runtime.config.schema import Job, job_of
from rank_runtime.fence.earlier import Earlier
from rank_runtime.record.entries import Action, Cause, Claim, Ending, Entry, Note, Outcome
from rank_runtime.record.facts import Fork, Part, Rerun
from rank_runtime.record.files import FORMAT_VERSION
from rank_runtime.record.folder import RunFolder

_NO_ALLOCATION = -1


@dataclass
class Lineage:
    """Where a run comes from. These are fields of `RunFacts`, which describes them."""

    parent: str | None = None
    rerun: Rerun | None = None
    fork: Fork | None = None
    is_reduction: bool = False
    store_address: str | None = None
    runtime_version: int = FORMAT_VERSION
    has_journals: bool = True


@dataclass
class StartFrom:
    """What a run takes from earlier ones. Each pair is a file or a folder, and its place in the new run."""

    records: list[Record] = field(default_factory=list)
    """The new run is open to nobody to whom one of these is not."""
    links: list[tuple[Path, Path]] = field(default_factory=list)
    """What never changes, or was fetched only for this run, and so needs only a second name."""
    copies: list[tuple[Path, Path]] = field(default_factory=list)
    earlier: Earlier | None = None
    """What a fenced run finds outside its folder."""
    variables: Mapping[str, str] = field(default_factory=lambda: os.environ)


@dataclass(kw_only=True)
class RunPlan:
    """A run that is ready for `create_run`."""

    folder: RunFolder
    code: ProjectCode | RecordedCode
    configs: Configs
    launch_info: dict[str, Any]
    inputs: dict[str, Path] = field(default_factory=dict)
    start_from: StartFrom = field(default_factory=StartFrom)
    part: Part = field(default_factory=Part)
    lineage: Lineage = field(default_factory=Lineage)
    warnings: list[str] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    """What the ledger begins with: notes, and the attempts that ran in a parent."""
    is_external: bool = False

    @property
    def job(self) -> Job:
        """The first element's `job` section."""
        return job_of(self.configs.first)

    def note(self, topic: str, text: str, *, is_warning: bool = False) -> None:
        self.entries.append(Note(topic=topic, text=text, is_warning=is_warning))

    def add_past_attempts(self, parent: RunFolder, row: ElementRow, *, has_succeeded: bool) -> None:
        """Enter the attempts that ran in the parent, since metrics and saved states carry their attempt's number."""
        element, num_attempts = row.element, max(row.attempts, has_succeeded)
        for attempt in range(num_attempts):
            is_final = has_succeeded and attempt == num_attempts - 1
            self.entries += [
                Claim(element=element, attempt=attempt, allocation=_NO_ALLOCATION, restart=0),
                Outcome(
                    element=element,
                    attempt=attempt,
                    generation=0,
                    ending=Ending.SUCCEEDED if is_final else Ending.INTERRUPTED,
                    cause=Cause.NONE,
                    action=Action.FINISH if is_final else Action.STOP,
                    resume_point=parent.checkpoints(element).resume_point(),
                    made_progress=True,
                    failure=None,
                ),
            ]


def new_folder(configs: Configs) -> RunFolder:
    """Name the folder of a new run."""
    job = job_of(configs.first)
    run_id = job.timestamp_id or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    return RunFolder(Path(job.run_dir).resolve() / run_id)
