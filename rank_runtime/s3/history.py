"""A job's history on S3, with one entry per run, and the run that was last accepted as its baseline.

Each run writes an object of its own, and the index, `job_history.yaml`, is rebuilt from those. That needs no
conditional write, which some stores accept and ignore.
"""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import yaml

from rank_runtime.record.entries import Note
from rank_runtime.record.files import from_yaml, read_json, read_yaml, to_yaml, with_version
from rank_runtime.record.heartbeat import read_heartbeat
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.s3.store import NoSuchObject, Store, job_url

HistoryEntry = dict[str, Any]
_INDEX = "job_history.yaml"
_ENTRIES = "history"
_ACCEPTED = "accepted.yaml"
_MAX_WARNINGS = 3


def history_entry(ledger: Ledger) -> HistoryEntry:
    run = ledger.run
    check = read_json(run.regression_file) if run.regression_file.exists() else {}
    return {
        **read_yaml(run.launch_info_file),
        "run_id": run.facts.run_id,
        "job_path": run.facts.job_path,
        "timestamp": datetime.fromtimestamp(run.facts.created, UTC).isoformat(timespec="microseconds"),
        "reproduce_dir": run.facts.record or str(run.root),
        "state": str(ledger.run_state()),
        "parent": run.facts.parent,
        "rerun_of": run.facts.rerun and run.facts.rerun.original_id,
        "verdict": read_json(run.verdict_file)["verdict"] if run.verdict_file.exists() else None,
        "project_dir": run.facts.live_root,
        "tags": run.configs.all_tags(),
        "progress": _progress_of(ledger),
        "commit": run.facts.commit,
        "regression": check.get("verdict"),
        "baseline": check.get("baseline"),
        "metrics": check.get("means", {}),
        "became_baseline_at": check.get("became_baseline_at"),
        "accepted_at": read_json(run.accepted_file)["time"] if run.accepted_file.exists() else None,
        "warnings": [note.text for note in ledger.all(Note) if note.is_warning][-_MAX_WARNINGS:],
    }


def _progress_of(ledger: Ledger) -> dict[str, int | None]:
    """How many elements have succeeded and, if there is only one, its step."""
    elements, heartbeat = ledger.run.elements, None
    if len(elements) == 1 and (claim := ledger.last_claim(elements[0])):
        heartbeat = read_heartbeat(ledger.run.attempt(*claim.key).heartbeat(0))
    return {
        "num_succeeded": ledger.tally()[State.SUCCEEDED],
        "num_elements": len(elements),
        "step": heartbeat.step if heartbeat else None,
        "num_steps": heartbeat.num_steps if heartbeat else None,
    }


def add_entry(store: Store, entry: HistoryEntry) -> None:
    """Add or replace a run's entry, and rebuild the index. Any number of runs may call it at once."""
    url = job_url(entry["reproduce_dir"])
    store.put_bytes(f"{url}/{_ENTRIES}/{entry['run_id']}.yaml", to_yaml(entry).encode())
    # Each writer lists again after its write, so the last index to be written has every entry.
    listing = None
    while listing != (listing := store.list(f"{url}/{_ENTRIES}")):
        store.put_bytes(f"{url}/{_INDEX}", to_yaml(dict(enumerate(_entries(store, url, listing)))).encode())


def read_history(store: Store, url: str) -> list[HistoryEntry]:
    """Return the entries of the job at `url`, oldest first."""
    accepted: dict[str, Any] = {}
    with suppress(NoSuchObject):
        accepted = from_yaml(store.get_bytes(f"{url}/{_ACCEPTED}"))
    return [
        entry | {"accepted_at": accepted["time"]}
        if accepted and entry.get("run_id") == accepted["run_id"]
        else entry
        for entry in _entries(store, url, store.list(f"{url}/{_ENTRIES}"))
    ]


def set_accepted(store: Store, url: str, acceptance: dict[str, Any]) -> None:
    """Name the baseline of the job at `url`. It is an object of its own, since a run's folder may be elsewhere."""
    store.put_bytes(f"{url}/{_ACCEPTED}", to_yaml(with_version(acceptance)).encode())


def baseline_among(entries: list[HistoryEntry]) -> HistoryEntry | None:
    """Return the entry of one job's baseline: the run that was last accepted, else the first that was judged."""
    if accepted := [entry for entry in entries if entry.get("accepted_at")]:
        return max(accepted, key=lambda entry: entry["accepted_at"])
    firsts = [entry for entry in entries if entry.get("became_baseline_at")]
    return min(firsts, key=lambda entry: entry["became_baseline_at"], default=None)


def _entries(store: Store, url: str, listing: dict[str, str]) -> list[HistoryEntry]:
    indexed: list[HistoryEntry] = []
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
