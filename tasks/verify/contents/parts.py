"""Taking a file apart, whatever its packaging, since equal runs differ in timestamps and archive order."""

import csv
import io
import json
import math
import re
import struct
import tarfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from prefect_reprise.tasks.verify.contents import pickles, trackers
from prefect_reprise.tasks.verify.contents.mapped import map_file, reader, unpacked
from prefect_reprise.tasks.verify.contents.pickles import LEGACY_TORCH_MAGIC, Parts, leaves
from rank_runtime.record.files import UNPACKERS, WEIGHT_SUFFIXES

_MAX_DEPTH = 5
# These can only be read whole, so larger ones are compared by their bytes.
_MAX_JSON_BYTES, _MAX_PICKLE_BYTES = 16 << 20, 128 << 20
_NUMPY_MAGIC = b"\x93NUMPY"
_ARRAY_MAGICS = (LEGACY_TORCH_MAGIC, _NUMPY_MAGIC, b"\x89HDF")


def holds_weights(path: Path) -> bool:
    """True if the file holds arrays, judging by its first bytes or, failing that, by its suffixes."""
    with suppress(OSError, zipfile.BadZipFile), path.open("rb") as file:
        start = file.read(32)
        if start.startswith(b"PK"):  # Hugging Face's `training_args.bin` is a torch file with no tensor.
            return any("/data/" in name or name.endswith(".npy") for name in zipfile.ZipFile(file).namelist())
        if start.startswith(_ARRAY_MAGICS):
            return True
    return not WEIGHT_SUFFIXES.isdisjoint(path.suffixes)


def parts_of(name: str, path: Path) -> Parts:
    """Arrays and unread bytes are views of the file. A file of unknown format is a single part."""
    with path.open("rb") as file:
        data = map_file(file)
    if bytes(data[:16]) == b"SQLite format 3\0":
        return _or_bytes(trackers.mlflow_database(name, path), name, data)
    return _parts(name, data, 0)


def _parts(name: str, data: memoryview, depth: int) -> Parts:
    read = _reader_for(name, data, depth + 1) if depth < _MAX_DEPTH else None
    return _or_bytes(read(name, data), name, data) if read else iter([(name, data)])


def _or_bytes(parts: Parts, name: str, data: memoryview) -> Parts:
    try:
        yield from parts
    except Exception:  # The file is not what it seems, or is damaged.
        yield name, data


def _reader_for(name: str, data: memoryview, depth: int) -> Callable[[str, memoryview], Parts] | None:
    start = bytes(data[:262])
    by_test: list[tuple[object, Callable[[str, memoryview], Parts]]] = [
        (start.startswith(tuple(UNPACKERS)), partial(_decompressed, depth=depth)),
        (start.startswith(b"PK"), partial(_zip, depth=depth)),
        (start[257:] == b"ustar", partial(_tar, depth=depth)),
        (start.startswith(LEGACY_TORCH_MAGIC), _legacy_torch),
        (
            re.match(rb"\x80[\x02-\x05]", start) and len(data) < _MAX_PICKLE_BYTES and start[8:9] != b"{",
            _pickle,
        ),
        (start.startswith(_NUMPY_MAGIC), _numpy),
        (start.startswith(b":W&B"), lambda name, data: trackers.wandb(name, reader(data))),
        (".tfevents." in name, lambda name, data: trackers.tensorboard(name, reader(data))),
        (trackers.MLFLOW_METRIC.search(name), lambda name, data: trackers.mlflow_metric(name, reader(data))),
        (name.endswith(".safetensors"), _safetensors),
        (name.endswith(".json") and len(data) < _MAX_JSON_BYTES, _json),
        (name.endswith(".jsonl"), _json_lines),
        (name.endswith(".csv"), _csv),
    ]
    return next((read for applies, read in by_test if applies), None)


def _decompressed(name: str, data: memoryview, depth: int) -> Parts:
    unpack = next(each for magic, each in UNPACKERS.items() if data[: len(magic)] == magic)
    yield from _parts(name, unpacked(unpack(reader(data))), depth)


def _zip(name: str, data: memoryview, depth: int) -> Parts:
    archive = zipfile.ZipFile(reader(data))

    def content(member: str) -> memoryview:
        if (info := archive.getinfo(member)).compress_type != zipfile.ZIP_STORED:
            return unpacked(archive.open(member))
        # The member's own header ends with the lengths of its name and its extra field.
        start = info.header_offset + 30 + sum(struct.unpack_from("<HH", data, info.header_offset + 26))
        return data[start : start + info.file_size]

    members = sorted(member for member in archive.namelist() if not member.endswith("/"))
    top = members[0].partition("/")[0]
    if f"{top}/data.pkl" in members and f"{top}/constants.pkl" not in members:  # The latter is TorchScript's.
        saved = pickles.load(reader(content(f"{top}/data.pkl")), lambda key, _: content(f"{top}/data/{key}"))
        yield from leaves(name, saved)
        return
    for member in (each for each in members if not each.endswith("/.data/serialization_id")):
        yield from _parts(f"{name}/{member}", content(member), depth)


def _tar(name: str, data: memoryview, depth: int) -> Parts:
    with tarfile.open(fileobj=reader(data), mode="r:") as archive:
        for member in sorted(archive, key=lambda each: each.name):
            if member.issym() or member.islnk():
                yield f"{name}/{member.name}", member.linkname
            elif member.isfile():
                content = data[member.offset_data : member.offset_data + member.size]
                yield from _parts(f"{name}/{member.name}", content, depth)


def _legacy_torch(name: str, data: memoryview) -> Parts:
    saved, end = pickles.load_legacy_torch(data)
    yield from leaves(name, saved)
    yield from _the_rest(name, data[end:])


def _pickle(name: str, data: memoryview) -> Parts:
    """Its bytes would not do: they include the length of each path, which differs between runs."""
    yield from leaves(name, pickles.load(file := reader(data)))
    yield from _the_rest(name, data[file.tell() :])


def _numpy(name: str, data: memoryview) -> Parts:
    formats, file = np.lib.format, reader(data)
    is_first_version = formats.read_magic(file) == (1, 0)
    read_header = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    array = np.frombuffer(data, dtype, math.prod(shape), file.tell())
    yield name, array.reshape(shape, order="F" if is_fortran else "C")
    yield from _the_rest(name, data[file.tell() + array.nbytes :])


def _the_rest(name: str, data: memoryview) -> Parts:
    """Yield what follows the first object, since several can be saved to one open file."""
    if data:
        yield f"{name}/(the rest)", data


def _safetensors(name: str, data: memoryview) -> Parts:
    """The library would copy each tensor whole."""
    start = 8 + min(int.from_bytes(data[:8], "little"), _MAX_JSON_BYTES)
    header = json.loads(bytes(data[8:start]))
    yield from leaves(f"{name}/__metadata__", header.pop("__metadata__", None))
    for key, entry in sorted(header.items()):
        known = re.fullmatch(r"([FIU])(8|16|32|64)", entry["dtype"])
        dtype = f"<{known[1].lower()}{int(known[2]) // 8}" if known else pickles.dtype_named(entry["dtype"])
        first, end = (start + offset for offset in entry["data_offsets"])
        yield f"{name}/{key}", np.frombuffer(data[first:end], dtype).reshape(entry["shape"])


def _json(name: str, data: memoryview) -> Parts:
    yield from leaves(name, json.loads(bytes(data)))


def _json_lines(name: str, data: memoryview) -> Parts:
    for number, line in enumerate(iter(partial(reader(data).readline, _MAX_JSON_BYTES), b"")):
        yield from leaves(f"{name}/{number}", json.loads(line))


def _csv(name: str, data: memoryview) -> Parts:
    rows = csv.reader(io.TextIOWrapper(reader(data), encoding="utf-8", errors="surrogateescape", newline=""))
    yield name, repr(columns := next(rows))
    for row in rows:
        yield f"{name}/(cells in a row)", len(row)
        for column, cell in zip([*columns, *map(str, range(len(columns), len(row)))], row, strict=False):
            is_float = (
                re.fullmatch(r"-?\d\d{0,16}\.\d{1,20}(e[+-]?\d\d?)?", cell) and repr(float(cell)) == cell
            )
            yield f"{name}/{column}", float(cell) if is_float else cell
