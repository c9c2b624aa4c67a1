"""Reading back what the real `wandb` package has logged offline."""

import io
import json
from types import SimpleNamespace

from prefect_reprise.tasks.verify.contents.trackers import wandb_records


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_offline_run(path):
    records = {}
    for record in wandb_records(io.BytesIO(path.read_bytes())):
        kind = record.WhichOneof("record_type")
        records.setdefault(kind, []).append(getattr(record, kind))
    return SimpleNamespace(
        run=records["run"][0],
        config=_values(records["run"][0].config.update),
        summary=_values(item for each in records.get("summary", []) for item in each.update),
        history=[_values(each.item) for each in records.get("history", [])],
        files=[file.path for each in records.get("files", []) for file in each.files],
        was_preempted="preempting" in records,
    )


def offline_run_of(run, element=0):
    (path,) = run.folder.wandb(element).glob("wandb/offline-run-*/*.wandb")
    return read_offline_run(path)
