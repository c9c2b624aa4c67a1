"""Reading back what the real `wandb` package has logged offline."""

import json
from types import SimpleNamespace

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _HEADER = 32768, 7
_ENDS_A_RECORD = (1, 4)


def _records(path):
    """The file is a LevelDB log, after a header of its own."""
    data, at, pieces = path.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces += data[at + _HEADER : at + _HEADER + length]
        at += _HEADER + length
        if kind in _ENDS_A_RECORD:
            yield Record.FromString(pieces)
            pieces = b""
        if (left := -at % _BLOCK) < _HEADER:
            at += left


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_offline_run(path):
    records = {}
    for record in _records(path):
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
