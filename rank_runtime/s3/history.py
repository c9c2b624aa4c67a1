"""A job's history on S3, with one entry per run, and the run that was last accepted as its baseline.

Each run writes an object of its own, and the index, `job_history.yaml`, is rebuilt from those. That needs no
conditional write, which some stores accept and ignore.
"""

from contextlib import suppress
from typing import Any, Self

import yaml
from pydantic import ConfigDict, ValidationError

from rank_runtime.record.files import from_yaml, to_yaml, with_version
from rank_runtime.record.model import Model
from rank_runtime.s3.store import NoSuchObject, Store, job_url

_INDEX = "job_history.yaml"
_ENTRIES = "history"
_ACCEPTED = "accepted.yaml"


class Progress(Model):
    """How many elements have succeeded and, if there is only one, its step."""

    num_succeeded: int
    num_elements: int
    step: int | None = None
    num_steps: int | None = None


class HistoryEntry(Model):
    """One run of a job. The keys of `launch_info.yaml` come along, and another tool's entries may have any others."""

    model_config = ConfigDict(extra="allow")

    run_id: str = ""
    job_path: str = ""
    timestamp: str = ""
    reproduce_dir: str = ""
    state: str = ""
    cmd: str = ""
    deployment: str | None = None
    is_scheduled: bool = False
    is_experiment: bool = False
    parent: str | None = None
    rerun_of: str | None = None
    verdict: str | None = None
    project_dir: str | None = None
    tags: list[str] = []
    progress: Progress | None = None
    commit: str | None = None
    regression: str | None = None
    baseline: str | None = None
    metrics: dict[str, float | str] = {}
    became_baseline_at: float | None = None
    accepted_at: float | None = None
    warnings: list[str] = []

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)

    @classmethod
    def from_index(cls, stored: dict[Any, Any]) -> Self:
        """A value of another type than ours, as another tool may have written it, is left out."""
        stored = {str(key): value for key, value in stored.items()}
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            unfit = {each["loc"][0] for each in error.errors()}
            return cls.model_validate({key: value for key, value in stored.items() if key not in unfit})


def add_entry(store: Store, entry: HistoryEntry) -> None:
    """Add or replace a run's entry, and rebuild the index. Any number of runs may call it at once."""
    url = job_url(entry.reproduce_dir)
    store.put_bytes(f"{url}/{_ENTRIES}/{entry.run_id}.yaml", to_yaml(entry.as_json()).encode())
    # Each writer lists again after its write, so the last index to be written has every entry.
    listing = None
    while listing != (listing := store.list(f"{url}/{_ENTRIES}")):
        store.put_bytes(f"{url}/{_INDEX}", to_yaml(dict(enumerate(_entries(store, url, listing)))).encode())


def read_history(store: Store, url: str) -> list[HistoryEntry]:
    """Return the entries of the job at `url`, oldest first."""
    accepted: dict[str, Any] = {}
    with suppress(NoSuchObject):
        accepted = from_yaml(store.get_bytes(f"{url}/{_ACCEPTED}"))
    entries = list(map(HistoryEntry.from_index, _entries(store, url, store.list(f"{url}/{_ENTRIES}"))))
    for entry in (entry for entry in entries if entry.run_id == accepted.get("run_id")):
        entry.accepted_at = accepted["time"]
    return entries


def set_accepted(store: Store, url: str, acceptance: dict[str, Any]) -> None:
    """Name the baseline of the job at `url`. It is an object of its own, since a run's folder may be elsewhere."""
    store.put_bytes(f"{url}/{_ACCEPTED}", to_yaml(with_version(acceptance)).encode())


def baseline_among(entries: list[HistoryEntry]) -> HistoryEntry | None:
    """Return the entry of one job's baseline: the run that was last accepted, else the first that was judged."""
    if accepted := [entry for entry in entries if entry.accepted_at]:
        return max(accepted, key=lambda entry: entry.accepted_at or 0)
    firsts = [entry for entry in entries if entry.became_baseline_at]
    return min(firsts, key=lambda entry: entry.became_baseline_at or 0, default=None)


def _entries(store: Store, url: str, listing: dict[str, str]) -> list[dict[str, Any]]:
    indexed: list[dict[str, Any]] = []
    with suppress(NoSuchObject, yaml.YAMLError, AttributeError):
        indexed = [
            each for each in from_yaml(store.get_bytes(f"{url}/{_INDEX}")).values() if isinstance(each, dict)
        ]
    known = {each["etag"]: each for each in indexed if "etag" in each}
    ours = [
        known.get(etag) or {**from_yaml(store.get_bytes(f"{url}/{_ENTRIES}/{name}")), "etag": etag}
        for name, etag in listing.items()
    ]
    from_other_tools = [each for each in indexed if "etag" not in each]
    return [*from_other_tools, *sorted(ours, key=lambda each: (each["timestamp"], each["run_id"]))]
