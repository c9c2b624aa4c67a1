"""The files of TensorBoard, W&B and MLflow: the values that a program has logged there, without their times."""

import json
import re
import sqlite3
import struct
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import IO, Any

from prefect_reprise.tasks.verify.contents.pickles import Parts

_WANDB_RUN = r"(?:^|/)wandb/(?P<offline>offline-)?run-\d{8}_\d{6}-(?P<id>[^/]+)/"
_MLFLOW_RUN = r"(?:^|/)\d+/(?:[0-9a-f]{32}|models/m-[0-9a-f]{32})/"
MLFLOW_METRIC = re.compile(f"{_MLFLOW_RUN}metrics/")
_BOOKKEEPING = {
    "W&B": re.compile(
        rf"(^|/)wandb/(earlier/|debug[^/]*\.log$|settings$)|{_WANDB_RUN}(logs/|tmp/|[^/]*\.(synced|syncstate)$"
        r"|files/(wandb[-_][^/]*|config\.yaml|requirements\.txt|conda-environment\.yaml|output\.log|diff.*\.patch)$)"
    ),
    "MLflow": re.compile(
        rf"(^|/)mlruns/(\d+/(meta\.yaml$|tags/|datasets/)|\.trash/)"
        rf"|{_MLFLOW_RUN}(meta\.yaml$|(tags|inputs|outputs|metrics/system)/|artifacts/(.*/)?MLmodel$)"
    ),
}
_MAX_EVENT_BYTES = 256 << 20
_BLOCK_BYTES, _HEADER_BYTES, _ENDS_A_RECORD = 32768, 7, (1, 4)


def keeper_of(name: str) -> str | None:
    """Return the tracker whose own record of times, ids and the machine this file is, if it is one."""
    return next((tracker for tracker, pattern in _BOOKKEEPING.items() if pattern.search(name)), None)


def wandb_ids(names: Collection[str]) -> set[str]:
    return {match["id"] for name in names if (match := re.search(_WANDB_RUN, name))}


def split_by_a_resume(*sides: Collection[str]) -> set[str]:
    """Return W&B's files that lie in a folder for each attempt, if one of the runs has several such folders."""
    folders = [{match[0] for name in names if (match := re.search(_WANDB_RUN, name))} for names in sides]
    is_split = any(len(each) > len(wandb_ids(each)) for each in folders)
    if not is_split and not any("wandb/earlier/" in name for names in sides for name in names):
        return set()
    matches = ((name, re.search(_WANDB_RUN, name)) for names in sides for name in names)
    return {name for name, match in matches if match and not (match["offline"] and name.endswith(".wandb"))}


def joined_event_files(*sides: Mapping[str, Path]) -> list[dict[Path, list[Path]]]:
    """Return for each run the first event file of each folder, with the others, which TensorBoard reads as its sequel.

    A writer that opens during the training gets a new file after a resume. Runs with as many files need no joining.
    """
    events = [
        sorted(name for name, path in side.items() if ".tfevents." in name and path.is_file())
        for side in sides
    ]
    joined: list[dict[Path, list[Path]]] = [{} for _ in sides]
    for side, names, sequels in zip(sides, events, joined, strict=True):
        firsts: dict[str, Path] = {}
        for name in names if len(set(map(len, events))) > 1 else ():
            if (first := firsts.setdefault(name.rpartition("/")[0], side[name])) != side[name]:
                sequels.setdefault(first, []).append(side[name])
    return joined


def tensorboard(name: str, file: IO[bytes]) -> Parts:
    """Each record has its length, and a checksum before and after its event."""
    while header := file.read(12):
        length = struct.unpack("<QI", header)[0]
        event = _fields(struct.unpack(f"<{length}sI", file.read(min(length, _MAX_EVENT_BYTES) + 4))[0])
        for summary in event.get(5, ()):
            for value in map(_fields, _fields(summary).get(1, ())):
                tag = f"{name}/{value.pop(1)[0].decode()}"
                yield f"{tag}/step", event.get(2, [0])[0]
                # Field 2 is a scalar. The others hold an image, a histogram or a tensor.
                is_scalar = 2 in value
                yield (
                    tag,
                    struct.unpack("<f", struct.pack("<I", value[2][0]))[0] if is_scalar else _joined(value),
                )


def _fields(message: bytes) -> dict[int, list[Any]]:
    """Read a protocol buffer without its schema, which only TensorBoard has."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    fields: dict[int, list[Any]] = {}
    for each in UnknownFieldSet(Empty.FromString(message)):
        fields.setdefault(each.field_number, []).append(each.data)
    return fields


def _joined(fields: dict[int, list[Any]]) -> bytes:
    return b"".join(
        each if isinstance(each, bytes) else b"%d" % each for own in fields.values() for each in own
    )


def wandb_records(file: IO[bytes]) -> Iterator[Any]:
    """The file is a LevelDB log, after a header of its own."""
    from wandb.proto.wandb_internal_pb2 import Record

    file.seek(_HEADER_BYTES)
    pieces = b""
    while len(header := file.read(_HEADER_BYTES)) == _HEADER_BYTES:
        pieces += file.read(int.from_bytes(header[4:6], "little"))
        if header[6] in _ENDS_A_RECORD:
            yield Record.FromString(pieces)
            pieces = b""
        if (padding := -file.tell() % _BLOCK_BYTES) < _HEADER_BYTES:
            file.read(padding)


def wandb(name: str, file: IO[bytes]) -> Parts:
    """An image or a table only points to a file, which is compared by itself."""
    for record in wandb_records(file):
        items = {tuple(each.nested_key) or (each.key,): each.value_json for each in record.history.item}
        media = {key[:-1] for key in items if key[-1] == "_type"}
        for key, text in items.items():
            is_wandbs = key[0].startswith("_") and key != ("_step",)
            if not is_wandbs and not any(key[: len(each)] == each for each in media):
                yield f"{name}/{'/'.join(key)}", json.loads(text)


def mlflow_metric(name: str, file: IO[bytes]) -> Parts:
    for _time, value, step, *_ in map(bytes.split, file):
        yield from ((f"{name}/step", int(step)), (name, float(value)))


def mlflow_database(name: str, path: Path) -> Parts:
    """Any other database lacks these tables, and raises."""
    of_runs = "JOIN runs USING (run_uuid) WHERE key NOT LIKE 'system/%' ORDER BY runs.rowid, key"
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as database:
        for key, value in database.execute(f"SELECT key, value FROM params {of_runs}"):
            yield f"{name}/params/{key}", value
        query = f"SELECT key, step, value, is_nan FROM metrics {of_runs}, step, metrics.rowid"
        for key, step, value, is_nan in database.execute(query):
            yield from (
                (f"{name}/metrics/{key}/step", step),
                (f"{name}/metrics/{key}", "nan" if is_nan else value),
            )
