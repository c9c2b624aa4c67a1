"""`prefect_reprise.open_run`: a run's state, results and metrics as plain data."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from prefect_reprise.tasks.config.site_file import site_credentials
from prefect_reprise.tasks.find import find_run, look_up_run
from prefect_reprise.tasks.models.summary import Status
from prefect_reprise.tasks.records import Record, StoredRecord, is_address
from prefect_reprise.tasks.results.table import Results
from prefect_reprise.tasks.status.summary import status
from rank_runtime.outputs.contents import CONFIG_NAME
from rank_runtime.record.evaluations import all_rows
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.model import element_name
from rank_runtime.record.rows import as_number


class RunReader:
    """One run. A folder is read anew at each call, and a record on S3 only once."""

    def __init__(self, source: RunFolder | StoredRecord) -> None:
        self._source = source
        self.run_id = source.facts.run_id

    def __repr__(self) -> str:
        return f"<run {self.run_id} of {self._source.facts.job_path}>"

    @property
    def record(self) -> Record:
        """The files behind the other methods. It is no part of the public API."""
        return Record(self._source) if isinstance(self._source, RunFolder) else self._fetched

    @cached_property
    def _fetched(self) -> Record:
        assert isinstance(self._source, StoredRecord)
        self._scratch = tempfile.TemporaryDirectory(prefix="reprise-results-")

        def is_wanted(name: str) -> bool:
            is_metrics = name.startswith("metrics/") and name.endswith("/rank-000000.jsonl")
            return (
                is_metrics
                or name.startswith(("added/", "evaluated/"))
                or name in ("run.json", CONFIG_NAME, "sweep.yaml")
            )

        return self._source.fetch(Path(self._scratch.name), is_wanted)

    def status(self) -> dict[str, Any]:
        """Return what `reprise status --json` prints."""
        return self.summary().as_json()

    def summary(self) -> Status:
        """The typed form of `status`. It is no part of the public API."""
        source = self._source
        return status(source) if isinstance(source, RunFolder) else Status(**dict(source.summary()))

    def results(self) -> list[dict[str, Any]]:
        """Return a flat row for each element, with the columns of `reprise results`."""
        return Results([self.record]).flat_rows()

    def metrics(self) -> list[dict[str, Any]]:
        """Return a flat row for each element and step, with all that rank 0 has logged there."""
        run, rows = self.record.folder, dict[tuple[Any, ...], dict[str, Any]]()
        for element in run.elements_and_reducer:
            for row in all_rows(run, element):
                place = {
                    "run_id": self.run_id,
                    "element": element_name(element),
                    "step": row["step"],
                }
                values = row["values"].items()
                named = {
                    f"metrics.{name}" if name in place else name: as_number(value) for name, value in values
                }
                rows.setdefault((element, row["step"]), place).update(named)
        return list(rows.values())


def open_run(run: str | Path, credentials: str | None = None) -> RunReader:
    """Open a run by its folder, its id or a part of that, `last`, or its record's s3:// address."""
    if is_address(name := str(run)) and not look_up_run(name):
        return RunReader(StoredRecord(name, credentials or site_credentials()))
    return RunReader(find_run(name))
